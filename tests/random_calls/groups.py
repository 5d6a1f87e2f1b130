"""Random calls of safeops.torch_scatter, with their results, positions and gradients worked out in NumPy."""

import math
from functools import partial

import numpy as np
import torch

import safeops
from tests.random_calls.calls import Call, draw_table, draw_terms, read, reduced
from tests.random_calls.draw import given, rounded
from tests.random_calls.faults import fault, index_fault, overflow, value_fault
from tests.random_calls.walks import Walk, along
from tests.support import FLOATS, INF, NAN

_NUMBERS = [*FLOATS, torch.int32, torch.int64]
_ACTIONS = {"sum": "sum", "add": "sum", "mul": "prod", "mean": "mean", "min": "amin", "max": "amax"}


def _padded(array, rank):
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def _draw_groups(draw, is_coo=False):
    """The walk from `src` to its groups, the dimension, the index and its fault."""
    shape, dim, count = draw.geometry()
    src_shape = [*shape[:dim], count, *shape[dim + 1 :]]
    is_vector = not is_coo and draw.chance(0.7)
    index_shape = [count] if is_vector else src_shape[: dim + 1] if is_coo else src_shape
    index = draw.indices(index_shape, shape[dim])
    if draw.dtype.itemsize == 2 and not is_vector:  # `indices` took every row's groups for one
        draw.density = min(draw.density, 300 / max(count, 1))
    spread = along(dim, len(shape), index.array) if is_vector else _padded(index.array, len(shape))
    found = index_fault("index", index.array, range(shape[dim]), dim) if math.prod(src_shape) else None
    return Walk.along(shape, src_shape, dim, spread), dim, index, found


def _first_winners(walk, dim, src, result):
    """Along `dim`, or its length where there is none."""
    length = walk.shape[dim]
    places = np.where(walk.gather(result) == src, along(dim, src.ndim, np.arange(length)), length)
    return walk.scatter(np.full(walk.table_shape, length), places, np.minimum)


def _describe_reduction(call, draw, walk, dim, src, action):
    """Gives a call its positions and its gradient, where every term is finite."""
    call.has_stock, call.is_exact = False, action != "mean"
    if not np.isfinite(src).all():
        return call
    if action in ("amin", "amax"):
        call.positions = _first_winners(walk, dim, src, call.result)
        has_won = walk.gather(call.positions) == along(dim, src.ndim, np.arange(walk.shape[dim]))
        call.gradient = lambda grad: walk.gather(grad) * has_won
    elif action == "sum":
        call.gradient = walk.gather
    elif action == "mean":
        call.gradient, call.gradient_scale = lambda grad: walk.gather(grad / walk.counts().clip(min=1)), 0
    else:
        factors, zeros = np.where(src == 0, 1, src), walk.gather(walk.sums(1 * (src == 0))) - (src == 0)
        others = walk.gather(walk.scatter(np.ones(walk.table_shape), factors, np.multiply)) / factors * (zeros == 0)
        call.gradient = lambda grad: walk.gather(grad) * others
    return call


def reduce_groups(is_coo, draw):
    draw.restrict(_NUMBERS)
    reduce = draw.choice([name for name in _ACTIONS if not (is_coo and name == "mul")])
    action, is_named = _ACTIONS[reduce], draw.chance(0.7)
    op = (f"segment_{reduce}_coo" if is_named else "segment_coo") if is_coo else "scatter" + f"_{reduce}" * is_named
    walk, dim, index, bad_index = _draw_groups(draw, is_coo)
    out, src = draw_terms(draw, walk, action)
    has_out = draw.chance(0.2) and action != "mean"
    start = {"prod": 1, "amax": -INF, "amin": INF}.get(action, 0) if draw.dtype in FLOATS else int(action == "prod")
    table = out.array if has_out else np.full(walk.table_shape, start, src.stored.dtype)
    includes_start = has_out or action in ("sum", "prod") or math.isinf(start)
    result, overflowed = reduced(draw, walk, table, src.array, action, includes_start)
    if math.isinf(start) and not has_out:
        result = np.where(result == start, 0, result)
    found = bad_index or value_fault("src", src.array, walk.is_valid, draw.checked) or overflowed
    options = ({} if is_named else {"reduce": reduce}) | ({} if is_coo else {"dim": dim})

    if has_out:

        def into(m, out, s, i, **o):
            return getattr(m.torch_scatter, op)(s, i, out=out, **options, **o)

        return Call(op, into, [out, src, index], result, found, in_place=True, has_stock=False)

    def function(m, s, i, **o):
        return getattr(m.torch_scatter, op)(s, i, dim_size=walk.table_shape[dim], **options, **o)

    return _describe_reduction(Call(op, function, [src, index], result, found), draw, walk, dim, src.array, action)


def _normalized(op, walk, x):
    """The result, and a function from its gradient to that of `x`."""
    counts, is_used = walk.counts(), walk.is_valid
    if op == "scatter_std":
        offsets = (x - walk.gather(walk.sums(x) / counts.clip(min=1))) * is_used
        degrees = (counts - 1).clip(min=1) + 1e-6
        result = np.sqrt(walk.sums(offsets**2) / degrees)
        return result, lambda grad: offsets * walk.gather(np.where(result > 0, grad / (degrees * result), 0))
    sums = walk.sums(np.exp(x))
    logs = np.where(counts > 0, np.log(sums), 0)
    shares = np.exp(x - walk.gather(logs)) * is_used
    if op == "scatter_logsumexp":
        return logs, lambda grad: shares * walk.gather(grad)
    if op == "scatter_softmax":
        return shares, lambda grad: shares * (grad - walk.gather(walk.sums(grad * shares)))
    return (x - walk.gather(logs)) * is_used, lambda grad: (grad - shares * walk.gather(walk.sums(grad))) * is_used


def normalize_groups(op, draw):
    """Where `src` is not finite, only the fault is specified."""
    draw.restrict(FLOATS)
    walk, dim, index, bad_index = _draw_groups(draw)
    src = draw.values(walk.shape, "any", [NAN] if draw.finite == "nan" else [NAN, INF, -INF])
    options = {"eps": 0.0} if "log" in op else {}

    def function(m, s, i, **o):
        return getattr(m.torch_scatter, op)(s, i, dim, dim_size=walk.table_shape[dim], **options, **o)

    found = bad_index or value_fault("src", src.array, walk.is_valid, draw.checked)
    call = Call(op, function, [src, index], None, found, is_exact=False, has_stock=False)
    if np.isfinite(src.stored).all():
        call.result, call.gradient = _normalized(op, walk, src.array)
        most = walk.counts().max(initial=0)
        call.error_scale = 1 if draw.dtype.itemsize == 2 else 1 + most / 16  # float32 sums drift
        call.gradient_scale = 8 * call.error_scale
    return call


def gather_coo(draw):
    walk, _, index, bad_index = _draw_groups(draw, is_coo=True)
    if not math.prod(walk.shape):
        return gather_coo(draw)

    def function(m, s, i, **o):
        return m.torch_scatter.gather_coo(s, i, **o)

    table = draw_table(draw, walk.table_shape)
    return read(draw, "gather_coo", function, table, index, walk, bad_index, "src", has_stock=False)


def _draw_segments(draw, is_whole=False):
    """The walk from `src` to its segments, their dimension, the pointer and its fault."""
    width = draw.choice([1, 2, 3, 4, 8, 16, 25, 64, 100] if draw.scale == "small" else [1, 8, 37, 256, 1030])
    batch = [draw.choice([1, 2, 3])] if draw.chance(0.2) else []
    length = draw.count(width * math.prod(batch))
    entries = draw.randint(1 + is_whole, 4 + length // draw.choice([2, 50]))
    indptr = np.sort(draw.numpy.integers(0, length + 1, [*batch, entries]))
    if is_whole:
        indptr[..., -1] = length
    if draw.spoils_indices and draw.chance(0.5):
        offenders = [-1, 1, length, length + 1, 2**31 - 1, -(2**31)]
        # The last entry of a gather's pointer is the size of its result.
        draw.plant(indptr, offenders[:3] if is_whole and batch else offenders, [1, 2])
        indptr[..., -1] = length if is_whole else indptr[..., -1]
        indptr = np.minimum(indptr, length) if is_whole and batch else indptr
    is_bad = (indptr < 0) | (indptr > length) | (np.diff(indptr, prepend=indptr[..., :1]) < 0)
    numbers = np.array([np.searchsorted(row, np.arange(length), "right") - 1 for row in indptr.reshape(-1, entries)])
    shape = [*batch, length, width]
    walk = Walk.along([*batch, entries - 1, width], shape, len(batch), numbers.reshape([*shape[:-1], 1]))
    pointer = given(indptr, draw.choice([torch.int64, torch.int32]))
    return walk, len(batch), pointer, fault(safeops.InvalidValueError, "indptr", indptr, is_bad)


def segment_csr(draw):
    draw.restrict(_NUMBERS)
    reduce, is_named = draw.choice([name for name in _ACTIONS if name != "mul"]), draw.chance(0.7)
    op, action = f"segment_{reduce}_csr" if is_named else "segment_csr", _ACTIONS[reduce]
    walk, dim, indptr, found = _draw_segments(draw)
    draw.density = 300 / max(walk.shape[dim], 1) if dim else 1  # these are summed by a scatter
    kind = "huge" if action == "sum" and draw.dtype in FLOATS and draw.chance(0.1) else "terms"
    src = draw.values(walk.shape, kind, [NAN, INF, -INF][: 3 - (kind == "huge")], draw.expandable(walk.shape, 0.05))
    options = {} if is_named else {"reduce": reduce}

    def function(m, s, pointer, **o):
        return getattr(m.torch_scatter, op)(s, pointer, **options, **o)

    if found:
        return Call(op, function, [src, indptr], None, found, has_stock=False)
    zeros = np.zeros(walk.table_shape, src.stored.dtype)
    result = reduced(draw, walk, zeros, src.array, action, include_self=False)[0]
    found = value_fault("src", src.array, walk.is_valid, draw.checked)
    found = found or overflow(zeros, rounded(result, draw.dtype), draw.checked)
    call = Call(op, function, [src, indptr], result, found, takes_out=True)
    return _describe_reduction(call, draw, walk, dim, src.array, action)


def gather_csr(draw):
    draw.restrict(_NUMBERS)
    walk, dim, indptr, found = _draw_segments(draw, is_whole=True)
    src = draw_table(draw, walk.table_shape)

    def function(m, s, pointer, **o):
        return m.torch_scatter.gather_csr(s, pointer, **o)

    call = read(draw, "gather_csr", function, src, indptr, walk, found, "src", has_stock=False, takes_out=False)
    draw.density = 300 / max(walk.shape[dim], 1)
    if found:
        call.result = call.gradient = None
    return call


CALLS = {
    "torch_scatter": partial(reduce_groups, False),
    "segment_csr": segment_csr,
    "segment_coo": partial(reduce_groups, True),
    "gather_coo": gather_coo,
    "gather_csr": gather_csr,
    **{
        op: partial(normalize_groups, op)
        for op in ("scatter_softmax", "scatter_log_softmax", "scatter_logsumexp", "scatter_std")
    },
}
