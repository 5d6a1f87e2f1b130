"""For each of safeops' drop-in ops, a random call and what NumPy says that it must give: its result, and its fault."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

import safeops
from tests.random_calls.draw import Argument, rounded
from tests.random_calls.faults import fault, index_fault, overflow, value_fault
from tests.random_calls.walks import Walk, along, as_passed, wrapped
from tests.support import COMPLEX, DTYPES, FLOATS, INF, NAN

LONG = (torch.int64,)
_OLD_NAMES = {"sum": "add", "prod": "multiply"}


@dataclass
class Call:
    op: str  # as a fault names it
    function: Callable  # (safeops or stock, *tensors, **options)
    arguments: list
    result: np.ndarray | None  # past the fault, if there is one. None if it is unspecified
    fault: dict | None
    in_place: bool = False
    takes_out: bool = False
    is_exact: bool = True
    has_stock: bool = True
    has_derivative: bool = True  # in stock
    error_scale: float = 0  # if roundings add up to more than the result's own
    gradient: Callable | None = None  # of the first argument, from that of the result. Else stock's is used
    gradient_scale: float | None = None  # None if `gradient` is exact
    # Stands in for stock's, which adds thousands of rounded terms in another order, and so drifts another way.
    summed_gradient: Callable | None = None
    faults_of_indices: Sequence[dict] = ()  # if each has a check of its own, which Inductor may put in any order
    positions: np.ndarray | None = None  # the second result of a minimum or a maximum


def draw_walk(draw, by_slice, dtypes=(torch.int64, torch.int32), wraps=False):
    """The walk of a gather or scatter along one dimension, that dimension, its index, and the index's fault."""
    shape, dim, count = draw.geometry()
    is_whole = by_slice or draw.chance(0.7)
    dense_shape = [size if is_whole else draw.randint(min(size, 1), size) for size in shape]
    dense_shape[dim] = count
    if by_slice:
        index = draw.indices([count], shape[dim], dtypes, wraps)
    else:
        rows = [count if axis == dim else min(size, 1) for axis, size in enumerate(dense_shape)]
        stored_shape = rows if draw.chance(0.4) else draw.expandable(dense_shape, 0.2)
        index = draw.indices(dense_shape, shape[dim], dtypes, wraps, stored_shape)
    walk = Walk.along(shape, dense_shape, dim, along(dim, len(shape), index.array) if by_slice else index.array, wraps)
    bad_index = index_fault("index", index.array, range(-wraps * shape[dim], shape[dim]), dim)
    return walk, dim - len(shape) * draw.chance(0.3), index, bad_index


def draw_table(draw, shape):
    return draw.values(shape, "any", stored_shape=draw.expandable(shape, 0.05))


def read(draw, op, function, table, index, walk, bad_index, name="input", locate=None, **more):
    result = walk.gather(table.array)
    found = bad_index or value_fault(name, result, walk.is_valid, draw.checked, locate or walk.in_table)
    return Call(op, function, [table, index], result, found, **{"gradient": walk.sums, "takes_out": True, **more})


def gather(op, draw):
    walk, dim, index, bad_index = draw_walk(draw, by_slice=op == "index_select")

    def function(m, x, i, **o):
        return getattr(m, op)(x, dim, i, **o)

    return read(draw, op, function, draw_table(draw, walk.table_shape), index, walk, bad_index)


def take_along_dim(draw):
    shape, dim, count = draw.geometry()
    if draw.chance(0.2):
        index, dim = draw.indices([count], math.prod(shape), LONG), None
        table, walk = draw_table(draw, shape), Walk.flat(shape, index.array)
        bad_index = index_fault("indices", index.array, range(math.prod(shape)), 0)
    else:
        dense_shape = [count if axis == dim else size for axis, size in enumerate(shape)]
        index_shape, table_shape = list(dense_shape), list(shape)
        for axis in range(len(shape)):
            if axis != dim and shape[axis] and draw.chance(0.3):
                draw.choice([index_shape, table_shape])[axis] = 1
        stored = draw.indices(dense_shape, shape[dim], LONG, True, index_shape).stored
        index, table = Argument(stored, torch.int64, stored.shape), draw_table(draw, table_shape)
        positions = np.indices(dense_shape, sparse=True)
        coordinates = [at % max(size, 1) for at, size in zip(positions, table_shape, strict=True)]
        coordinates[dim] = wrapped(stored, shape[dim])
        walk = Walk(table_shape, dense_shape, coordinates)
        bad_index = index_fault("indices", stored, range(-shape[dim], shape[dim]), dim)

    def function(m, x, i, **o):
        return m.take_along_dim(x, i, dim, **o)

    return read(draw, "take_along_dim", function, table, index, walk, bad_index)


def embedding(draw):
    *ids_shape, width = draw.shape()
    rows, draw.is_lookup = draw.rows(width), True
    ids = draw.indices(ids_shape, rows, stored_shape=draw.expandable(ids_shape, 0.1))
    walk, padding = Walk.of_rows([rows, width], ids.array), draw.randrange(rows) if rows and draw.chance(0.3) else None
    sparse = draw.chance(0.15) and bool(ids_shape)  # stock fails on a lone id

    def function(m, w, i, **o):
        return m.embedding(i, w, padding, sparse=sparse, **o)

    def gradient(grad):
        return walk.sums(grad) * (np.arange(rows) != padding)[:, None]

    table, bad_index = draw_table(draw, [rows, width]), index_fault("input", ids.array, range(rows), 0)
    return read(draw, "embedding", function, table, ids, walk, bad_index, "weight", gradient=gradient, takes_out=False)


def draw_terms(draw, walk, reduce, is_scaled=False, stored_shape=None):
    """A table and a source whose result is the same in any order."""
    is_float = draw.dtype in FLOATS + COMPLEX
    kind = "factors" if reduce == "prod" else "terms" if reduce in ("sum", "mean") else "any"
    if reduce == "sum" and is_float and not is_scaled and draw.chance(0.15):
        kind = "huge"
    # A complex infinity times anything may or may not be NaN.
    offenders = [NAN] if draw.dtype in COMPLEX and (is_scaled or reduce in ("prod", "mean")) else [NAN, INF, -INF]
    offenders = offenders[: 2 if kind == "huge" else 3]
    table = draw.values(walk.table_shape, kind, offenders if draw.chance(0.3) else [])
    if stored_shape is None:
        stored_shape = draw.expandable(walk.shape, 0.1 * (kind != "factors" and draw.density == 1))
    return table, draw.values(walk.shape, kind, offenders, stored_shape)


def reduced(draw, walk, table, terms, reduce, include_self=True):
    """The result, and the fault if it overflowed."""
    combine = {"sum": np.add, "mean": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}.get(reduce)
    if not include_self:
        start = walk.scatter(table, terms) if reduce in ("amax", "amin") else int(reduce == "prod")
        table = np.where(walk.counts() > 0, start, table)
    result = rounded(walk.scatter(table, terms, combine), draw.dtype)
    found = overflow(table, result, draw.checked)
    if reduce == "mean":
        counts = (walk.counts() + include_self).clip(min=1)
        result = result // counts if result.dtype == np.int64 else result / counts
    return result, found


def without_conflicts(draw, walk, source):
    """Outside deterministic mode, any one of several duplicates may win. This makes them agree."""
    if draw.is_deterministic:
        return source
    agreed = walk.gather(walk.scatter(np.zeros(walk.table_shape, source.stored.dtype), source.array))
    return Argument(np.where(walk.is_valid, agreed, source.array), source.dtype, source.shape)


def scatter(op, reduce, draw):
    if op in ("scatter_reduce", "index_reduce"):
        unsuited = COMPLEX if reduce in ("amax", "amin") else []
        if reduce == "mean":  # stock counts in the same dtype
            unsuited = [torch.bool, torch.uint8, torch.int8, torch.int16]
        unsuited = [*unsuited, *COMPLEX, torch.bool] if op == "index_reduce" else unsuited
        draw.restrict([dtype for dtype in DTYPES if dtype not in unsuited])
    by_slice = op.startswith("index")
    walk, dim, index, bad_index = draw_walk(draw, by_slice, LONG if op == "index_copy" else (torch.int64, torch.int32))
    options = {}
    if op in ("scatter_reduce", "index_reduce"):
        options = {"reduce": reduce, "include_self": draw.chance(0.6)}
    elif op == "scatter" and reduce:
        options = {"reduce": _OLD_NAMES[reduce]}
    elif op == "index_add" and draw.dtype.is_signed and draw.chance(0.3):
        options = {"alpha": -2}
    table, source = draw_terms(draw, walk, reduce, "alpha" in options)
    source = source if reduce else without_conflicts(draw, walk, source)
    terms, include_self = source.array, options.get("include_self", True)
    result, overflowed = reduced(
        draw, walk, table.array, terms * -2 if "alpha" in options else terms, reduce, include_self
    )
    found = bad_index or value_fault("source" if by_slice else "src", terms, walk.is_valid, draw.checked) or overflowed
    in_place = draw.chance(0.4)

    def function(m, x, i, s, **o):
        return getattr(m, op + "_" * in_place)(x, dim, i, s, **options, **o)

    has_stock = bool(reduce) or not draw.is_deterministic
    call = Call(op, function, [table, index, source], result, found, in_place, not in_place, reduce != "mean")
    call.has_stock, call.has_derivative = has_stock, not (op == "scatter" and reduce)
    call.has_derivative &= op != "index_reduce" or index.dtype == torch.int64
    return call


def fill(op, draw):
    is_by_slice = op == "index_fill"
    walk, dim, index, bad_index = draw_walk(draw, is_by_slice, LONG, wraps=is_by_slice)
    table, in_place = draw.values(walk.table_shape, "any"), draw.chance(0.5)
    value = draw.choice([1, -INF]) if draw.dtype in FLOATS else 1

    def function(m, x, i, **o):
        return getattr(m, op + "_" * in_place)(x, dim, i, value, **o)

    return Call(
        op, function, [table, index], walk.scatter(table.array, np.full(walk.shape, value)), bad_index, in_place
    )


def fill_with_a_tensor(draw):
    walk, dim, index, bad_index = draw_walk(draw, True, LONG, wraps=True)
    table, value, in_place = draw.values(walk.table_shape, "any"), draw.values([], "any"), draw.chance(0.5)
    result = walk.scatter(table.array, np.broadcast_to(value.array, walk.shape))
    found = bad_index or value_fault("value", value.array, walk.is_valid.any(), draw.checked)

    def function(m, x, i, v, **o):
        return getattr(m, "index_fill" + "_" * in_place)(x, dim, i, v, **o)

    has_derivative = bool((index.stored >= 0).all())  # stock's takes no negative index
    return Call("index_fill", function, [table, index, value], result, found, in_place, has_derivative=has_derivative)


def scatter_a_number(draw):
    walk, dim, index, bad_index = draw_walk(draw, False)
    table, in_place = draw.values(walk.table_shape, "any", offenders=()), draw.chance(0.5)
    reduce = draw.choice([None, "prod"] + ["sum"] * bool(draw.density == 1))
    value = -1 if reduce == "prod" and draw.dtype.is_signed else 1
    result, _ = reduced(draw, walk, table.array, np.full(walk.shape, value), reduce)
    options = {"reduce": _OLD_NAMES[reduce]} if reduce else {}

    def function(m, x, i, **o):
        return getattr(m, "scatter" + "_" * in_place)(x, dim, i, value, **options, **o)

    call = Call("scatter", function, [table, index], result, bad_index, in_place, not in_place)
    call.has_derivative = not reduce
    return call


def index_put(draw):
    shape = draw.shape()
    indexed = draw.randint(1, min(len(shape), 3))
    index_shape = [draw.count(math.prod(shape[indexed:])), *([draw.choice([1, 2])] if draw.chance(0.3) else [])]
    indices = [
        draw.indices(index_shape, size, wraps=True, stored_shape=draw.expandable(index_shape, 0.1))
        for size in shape[:indexed]
    ]
    dense_shape, slices = index_shape + shape[indexed:], len(shape) - indexed
    coordinates = [wrapped(i.array, size)[(..., *[None] * slices)] for i, size in zip(indices, shape, strict=False)]
    walk = Walk(shape, dense_shape, [*coordinates, *np.indices(dense_shape, sparse=True)[len(index_shape) :]])
    reduce, in_place = draw.choice(["sum", None]), draw.chance(0.5)
    table, values = draw_terms(draw, walk, reduce)
    values = values if reduce else without_conflicts(draw, walk, values)
    terms, values = values.array, values._replace(shape=values.stored.shape)  # the op broadcasts them
    result, overflowed = reduced(draw, walk, table.array, terms, reduce)
    found = [index_fault(f"indices[{d}]", i.array, range(-shape[d], shape[d]), d) for d, i in enumerate(indices)]
    found += [value_fault("values", terms, walk.is_valid, draw.checked, partial(as_passed, values.shape)), overflowed]

    def function(m, x, v, *i, **o):
        return getattr(m, "index_put" + "_" * in_place)(x, i, v, bool(reduce), **o)

    first, has_stock = next(filter(None, found), None), bool(reduce) or not draw.is_deterministic
    call = Call("index_put", function, [table, values, *indices], result, first, in_place, has_stock=has_stock)
    call.faults_of_indices = list(filter(None, found[:indexed]))
    return call


def embedding_bag(mode, draw):
    draw.restrict(FLOATS)
    width = draw.choice([1, 2, 3, 8, 16, 24, 40, 64, 120] if draw.scale == "small" else [8, 37, 64, 256, 272, 1030])
    rows, count, draw.is_lookup = draw.rows(width), draw.count(width), True
    ids = draw.indices([count], rows)
    kind = "huge" if mode == "sum" and draw.chance(0.1) else "any"
    offenders = [NAN, INF] if kind == "huge" else [NAN, INF, -INF]
    table = draw.values([rows, width], kind, offenders, draw.expandable([rows, width], 0.05))
    scales = [draw.values([count], "any")] if mode == "sum" and kind == "any" and draw.chance(0.5) else []
    padding, has_last = draw.randrange(rows) if rows and draw.chance(0.3) else None, draw.chance(0.5)
    starts = np.sort([0, *draw.numpy.integers(0, count + 1, draw.randint(0, 4 + count // draw.choice([2, 50])))])
    offsets = np.array([*starts, count] if has_last else starts)
    if draw.spoils_indices and draw.chance(0.3):
        draw.plant(offsets, [-1, 1, count, count + 1, 2**31 - 1, -(2**31)], [1, 2])

    lookup = Walk.of_rows([rows, width], np.where(ids.array == padding, -1, ids.array))
    is_member, looked_up = lookup.is_valid[:, 0], lookup.gather(table.array)
    numbers = np.where(is_member, np.searchsorted(starts, np.arange(count), "right") - 1, -1)
    bags = Walk.of_rows([len(starts), width], numbers)
    terms = looked_up * scales[0].array[:, None] if scales else looked_up
    zeros = np.zeros(bags.table_shape)
    if mode == "max":
        result, overflowed = reduced(draw, bags, zeros, terms, "amax", include_self=False)
    else:
        result = rounded(bags.sums(terms) / (bags.counts().clip(min=1) if mode == "mean" else 1), draw.dtype)
        overflowed = overflow(zeros, result, draw.checked)
    is_bad = (offsets < 0) | (offsets > count) | np.append(offsets[0] != 0, offsets[1:] < offsets[:-1])
    found = (
        fault(safeops.InvalidValueError, "offsets", offsets, is_bad)
        or index_fault("input", ids.array, range(rows), 0)
        or value_fault("weight", looked_up, lookup.is_valid, draw.checked, lookup.in_table)
        or (scales and value_fault("per_sample_weights", scales[0].array, is_member, draw.checked))
        or overflowed
    )
    if not np.array_equal(offsets, [*starts, count] if has_last else starts) and not is_bad.any():
        return embedding_bag(mode, draw)  # the planted offsets are valid too

    def function(m, w, i, starts, weights=None, **o):
        options = {"mode": mode, "per_sample_weights": weights, "include_last_offset": has_last, "padding_idx": padding}
        return m.embedding_bag(i, w, starts, **options, **o)

    arguments = [table, ids, Argument(offsets, draw.choice([torch.int64, torch.int32]), offsets.shape), *scales]
    call = Call("embedding_bag", function, arguments, None if is_bad.any() else result, found, is_exact=mode != "mean")
    if mode == "sum" and not is_bad.any() and all(np.isfinite(each.stored).all() for each in [table, *scales]):
        weights = scales[0].array[:, None] if scales else 1
        call.gradient = None if kind == "huge" else lambda grad: lookup.sums(bags.gather(grad) * weights)
    if mode == "mean":
        call.summed_gradient = lambda grad: lookup.sums(bags.gather(grad / bags.counts().clip(min=1)))
    return call


def loss(op, draw):
    # The arithmetic is stock's, whose float32 drifts over thousands of classes.
    draw.restrict([torch.float32, torch.float64] if draw.scale == "small" else [torch.float64])
    shape, ignored = [max(size, 1) for size in draw.shape(least_rank=2)], draw.choice([-100, 255, 0])
    scores = draw.values(shape, "any", [NAN, -INF] if op == "nll_loss" else [])
    target = draw.indices([shape[0], *shape[2:]], shape[1], LONG)
    logs, labels = scores.array, np.where(target.array == ignored, -1, target.array)[:, None]
    if op == "cross_entropy":
        logs = logs - np.log(np.exp(logs).sum(1, keepdims=True))
    result = -Walk.along(shape, labels.shape, 1, labels).gather(logs)[:, 0]
    found = index_fault("target", target.array, range(shape[1]), 1, ignored)

    def function(m, x, t, **o):
        x = x.contiguous() if x.requires_grad else x  # stock's backward refuses some layouts
        return getattr(m, op)(x, t, ignore_index=ignored, reduction="none", **o)

    found = found or value_fault("output", result, True, draw.checked)
    return Call(op, function, [scores, target], result, found, is_exact=False, error_scale=shape[1] / 32 + 1)


def one_hot(draw):
    *shape, classes = draw.shape()
    draw.dtype, classes = torch.int64, max(classes, 1)
    index = draw.indices(shape, classes, LONG, stored_shape=draw.expandable(shape, 0.2))
    result = (index.array[..., None] == np.arange(classes)).astype(np.int64)
    found = index_fault("input", index.array, range(classes), len(shape))
    return Call("one_hot", lambda m, i, **o: m.one_hot(i, classes, **o), [index], result, found)


def check_range(draw):
    shape, size = draw.shape(least_rank=0), draw.count(1)
    ids = draw.indices(shape, size, stored_shape=draw.expandable(shape, 0.2))
    low, high = draw.choice([(0, size), (0, size), (1, size + 1), (-100, size), (-(2**62), 2**62 - 1)])

    def function(m, i, **o):
        return m.check_range(i, low, high, "ids", **o)

    found = index_fault("ids", ids.array, range(low, high), None)
    return Call("check_range", function, [ids], ids.array, found, has_stock=False)


def check_finite(draw):
    shape = draw.shape(least_rank=0)
    x = draw.values(shape, "any", stored_shape=draw.expandable(shape, 0.2))
    found = value_fault("x", x.array, True, draw.checked)
    return Call("check_finite", lambda m, x, **o: m.check_finite(x, "x", **o), [x], x.array, found, has_stock=False)


CALLS = {
    "embedding": embedding,
    "gather": partial(gather, "gather"),
    "index_select": partial(gather, "index_select"),
    "take_along_dim": take_along_dim,
    "scatter": partial(scatter, "scatter", None),
    "scatter_value": partial(fill, "scatter"),
    "scatter_add": partial(scatter, "scatter_add", "sum"),
    **{f"scatter_reduce_{r}": partial(scatter, "scatter_reduce", r) for r in ("sum", "prod", "mean", "amax", "amin")},
    "index_add": partial(scatter, "index_add", "sum"),
    "index_copy": partial(scatter, "index_copy", None),
    "index_fill": partial(fill, "index_fill"),
    "index_put": index_put,
    **{f"embedding_bag_{mode}": partial(embedding_bag, mode) for mode in ("sum", "mean", "max")},
    "nll_loss": partial(loss, "nll_loss"),
    "cross_entropy": partial(loss, "cross_entropy"),
    "one_hot": one_hot,
    "check_range": check_range,
    "check_finite": check_finite,
    "scatter_a_number": scatter_a_number,
    "scatter_with_reduce": lambda draw: scatter("scatter", draw.choice(["sum", "prod"]), draw),
    "index_fill_tensor": fill_with_a_tensor,
}
