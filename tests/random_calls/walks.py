"""Gathers and scatters in NumPy."""

import math

import numpy as np


class Walk:
    """Which element of a table each dense position pairs with, given a coordinate array for each dimension."""

    def __init__(self, table_shape, dense_shape, coordinates):
        self.table_shape, self.shape = tuple(table_shape), tuple(dense_shape)
        targets, is_valid = 0, True
        for size, coordinate in zip(table_shape, coordinates, strict=True):
            is_inside = (coordinate >= 0) & (coordinate < size)
            targets, is_valid = targets * size + coordinate * is_inside, is_valid & is_inside
        self.targets, self.is_valid = np.broadcast_to(targets, self.shape), np.broadcast_to(is_valid, self.shape)
        self.reached = self.targets[self.is_valid]

    @classmethod
    def along(cls, table_shape, dense_shape, dim, index, wraps=False):
        coordinates = list(np.indices(dense_shape, sparse=True))
        coordinates[dim] = wrapped(index, table_shape[dim]) if wraps else index
        return cls(table_shape, dense_shape, coordinates)

    @classmethod
    def of_rows(cls, table_shape, ids):
        return cls(table_shape, (*ids.shape, table_shape[1]), [ids[..., None], np.arange(table_shape[1])])

    @classmethod
    def flat(cls, table_shape, positions):
        walk = cls([math.prod(table_shape)], positions.shape, [positions])
        walk.table_shape = tuple(table_shape)
        return walk

    def gather(self, table):
        dense = np.zeros(self.shape, table.dtype)
        dense[self.is_valid] = table.reshape(-1)[self.reached]
        return dense

    def scatter(self, table, dense, combine=None):
        result = table.flatten()
        if combine:
            combine.at(result, self.reached, dense[self.is_valid])
        else:
            result[self.reached] = dense[self.is_valid]  # the last one wins
        return result.reshape(table.shape)

    def sums(self, dense):
        return self.scatter(np.zeros(self.table_shape, dense.dtype), dense, np.add)

    def counts(self):
        return np.bincount(self.reached, minlength=math.prod(self.table_shape)).reshape(self.table_shape)

    def in_table(self, position):
        return tuple(map(int, np.unravel_index(self.targets[position], self.table_shape)))


def wrapped(index, size):
    return index + (index < 0) * size


def along(dim, rank, vector):
    return vector.reshape([len(vector) if axis == dim else 1 for axis in range(rank)])


def as_passed(shape, position):
    """The position in a tensor of this shape, from one in what it was broadcast to."""
    return tuple(min(at, size - 1) for at, size in zip(position[len(position) - len(shape) :], shape, strict=True))
