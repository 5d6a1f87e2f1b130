"""Random calls of the indexing ops that safeops offers only through the guard."""

import math

import numpy as np
import torch

from tests.random_calls.calls import LONG, Call, draw_table, draw_terms, read, reduced, scatter, without_conflicts
from tests.random_calls.draw import given
from tests.random_calls.faults import index_fault, value_fault
from tests.random_calls.walks import Walk, wrapped


def _draw_flat(draw):
    shape = draw.shape()
    size, width = math.prod(shape), draw.choice([1, 1, 2, 3])
    index = draw.indices([draw.count(width), width], size, LONG, wraps=True)
    return Walk.flat(shape, wrapped(index.array, size)), index, index_fault("index", index.array, range(-size, size), 0)


def take(draw):
    walk, index, bad_index = _draw_flat(draw)
    table = draw_table(draw, walk.table_shape)
    return read(draw, "take", lambda m, x, i, **o: torch.take(x, i, **o), table, index, walk, bad_index)


def _write(draw, walk, name):
    """A table, a source, what they give, the faults of their values, and whether the call sums."""
    reduce = draw.choice(["sum", None])
    table, source = draw_terms(draw, walk, reduce, stored_shape=walk.shape)
    draw.is_deterministic = False  # in which stock refuses `put`
    source = source if reduce else without_conflicts(draw, walk, source)
    result, overflowed = reduced(draw, walk, table.array, source.array, reduce)
    found = value_fault(name, source.array, walk.is_valid, draw.checked) or overflowed
    return table, source, result, found, bool(reduce)


def put(draw):
    (walk, index, bad_index), in_place = _draw_flat(draw), draw.chance(0.5)
    table, source, result, found, sums = _write(draw, walk, "source")

    def function(m, x, i, s):
        return x.put_(i, s, sums) if in_place else x.put(i, s, sums)

    return Call("put", function, [table, index, source], result, bad_index or found, in_place)


def _draw_subscripts(draw):
    """The walk of `x[i, :, mask, j]`, the tensors, a function that puts them in their places, and their fault."""
    shape = [max(size, 1) for size in draw.shape()][:5]
    dims = sorted(draw.sample(range(len(shape)), draw.randint(1, min(len(shape), 3))))
    index_shape = [draw.count(math.prod(size for dim, size in enumerate(shape) if dim not in dims))]
    mask_dim = draw.choice(dims) if len(dims) > 1 and draw.chance(0.3) else None
    if mask_dim is not None:
        mask = draw.plant(np.zeros(shape[mask_dim], np.int64), [1], [1, 3, 9])
        index_shape = [int(mask.sum())]
    elif draw.chance(0.3):
        index_shape.append(draw.choice([1, 2]))

    arguments, key, is_valid, found = [], [slice(None)] * len(shape), np.ones(index_shape, bool), None
    for dim in dims:
        if dim == mask_dim:
            arguments.append(given(mask, torch.bool))
            key[dim] = mask.nonzero()[0]
            continue
        index = draw.indices(index_shape, shape[dim], wraps=True, stored_shape=draw.expandable(index_shape, 0.1))
        is_inside = (index.array >= -shape[dim]) & (index.array < shape[dim])
        arguments.append(index)
        key[dim], is_valid = index.array * is_inside, is_valid & is_inside
        found = found or index_fault(f"indices[{dim}]", index.array, range(-shape[dim], shape[dim]), dim)
    positions = np.arange(math.prod(shape)).reshape(shape)[tuple(key)]
    before = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    is_valid = is_valid[(..., *[None] * (positions.ndim - before - len(index_shape)))]

    def placed(tensors):
        return [tensors[dims.index(dim)] if dim in dims else None for dim in range(dims[-1] + 1)]

    return Walk.flat(shape, np.where(is_valid, positions, -1)), arguments, placed, found


def index(draw):
    walk, indices, placed, bad_index = _draw_subscripts(draw)

    def function(m, x, *i, **o):
        if o:
            return torch.ops.aten.index.Tensor_out(x, placed(i), **o)
        return x[tuple(slice(None) if each is None else each for each in placed(i))]

    call = read(draw, "index", function, draw_table(draw, walk.table_shape), None, walk, bad_index)
    call.arguments[1:] = indices
    return call


def assign(draw):
    walk, indices, placed, bad_index = _draw_subscripts(draw)
    table, values, result, found, sums = _write(draw, walk, "values")
    op = draw.choice(["index_put", "index_put_", "_index_put_impl_"])

    def function(m, x, v, *i):
        return getattr(torch.ops.aten, op).default(x, placed(i), v, sums)

    return Call("index_put", function, [table, values, *indices], result, bad_index or found, op.endswith("_"))


def index_reduce(draw):
    return scatter("index_reduce", draw.choice(["prod", "mean", "amax", "amin"]), draw)


CALLS = {"take": take, "put": put, "index": index, "assign": assign, "index_reduce": index_reduce}
