"""How an index addresses a tensor, in the terms of Note [One problem for every op] (csrc/core/problem.h)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from safeops import _native

BY_ELEMENT: int = _native.library.BY_ELEMENT

# How an op got each axis of a tensor from the one that its caller passed. A report undoes that.
# Strings of these are aligned with the last axis, so vmap does not shift them.
OWN, ADDED, BROADCAST = ".", "+", "1"


class Indexing(NamedTuple):
    dim: int
    # BY_ELEMENT, as in gather. Or else the index picks whole slices, as in index_select, and has
    # this many leading dimensions in common with the table: vmap adds them.
    batch_dims: int = BY_ELEMENT
    skipped: int = -1  # an index that moves nothing
    index_axes: str = ""
    table_axes: str = ""
    dense_axes: str = ""
    wraps: bool = False  # negative indices count from the end
    span: int = 1  # by slice only: the index counts through this many dimensions, as if they were flattened

    def dense_shape(self, table_shape: Sequence[int], index_shape: Sequence[int]) -> Sequence[int]:
        if self.batch_dims == BY_ELEMENT:
            return index_shape
        shape = list(table_shape)  # slicing a torch.Size is slow
        shape[self.dim : self.dim + self.span] = index_shape[self.batch_dims :] if self.batch_dims else index_shape
        return shape

    def batched(self) -> Indexing:
        """The same, after every tensor gains a leading dimension."""
        batch_dims = self.batch_dims if self.batch_dims == BY_ELEMENT else self.batch_dims + 1
        return self._replace(dim=self.dim + 1, batch_dims=batch_dims)


ROWS = Indexing(dim=0, batch_dims=0)


def is_outside(index: Tensor, size: int) -> Tensor:
    """Where an index is not in [0, size)."""
    index = index.long()  # beside int32, a size of 2^31 or more would wrap
    return (index < 0) | (index >= size)


def at_least_1d(tensor: Tensor) -> tuple[Tensor, str]:
    return (tensor, "") if tensor.dim() else (tensor.unsqueeze(0), ADDED)


def broadcast(tensor: Tensor, shape: Sequence[int]) -> tuple[Tensor, str]:
    expanded, added = tensor.expand(shape), len(shape) - tensor.dim()
    axes = [OWN if size == shape[added + axis] else BROADCAST for axis, size in enumerate(tensor.shape)]
    return expanded, ADDED * added + "".join(axes)
