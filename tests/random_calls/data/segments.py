"""The ops that divide a dimension by counts or offsets, or fill a mask from a source."""

import math
from functools import partial

import numpy as np
import torch

import safeops
from tests.random_calls.data.call import WIDE_FLOATS, DataCall, aten, constant, packed, sizes
from tests.random_calls.draw import given
from tests.random_calls.faults import fault
from tests.random_calls.walks import as_passed
from tests.support import FLOATS


def spoil_offsets(draw, name, offsets, size, others=()):
    """Plants offenders, and returns the fault and the safe offsets."""
    if draw.spoils_indices:
        draw.plant(offsets, [-1, 0, size, size + 1, 2**31 - 1, -(2**31), *others], [1, 2])
    is_beyond = (offsets < 0) | (offsets > size)
    is_bad = is_beyond | (offsets < np.insert(offsets * ~is_beyond, 0, 0, -1)[..., :-1])
    return fault(safeops.InvalidValueError, name, offsets, is_bad), np.maximum.accumulate(offsets.clip(0, size), -1)


def _spoil_lengths(draw, name, lengths, size, may_fall_short=False):
    """The same for lengths that must add up to `size`, if there is one. It returns where each safe segment ends."""
    if draw.spoils_indices:
        draw.plant(lengths, [-1, 0, 7, -(2**31), *([2**31 - 1] if size is not None else [])], [1, 2])
    found, sums = fault(safeops.InvalidValueError, name, lengths, lengths < 0), np.asarray(lengths.sum(-1))
    ends = lengths.clip(min=0).cumsum(-1)
    if size is None:
        return found, ends
    is_wrong = sums > size if may_fall_short else sums != size
    return found or fault(safeops.InvalidValueError, name, sums, is_wrong), ends.clip(max=size)


def repeat_interleave(draw):
    draw.restrict(FLOATS)
    shape = sizes(draw, 2)
    shape[0] += 1  # one count would be broadcast
    repeats = draw.numpy.integers(0, 4, shape[0])
    size = int(repeats.sum()) if draw.chance(0.7) else None
    found, ends = _spoil_lengths(draw, "repeats", repeats, size)
    ends[-1] = ends[-1] if size is None else size

    def function(x, repeats):
        return x.repeat_interleave(repeats, 0, output_size=size)

    arguments = [draw.reals(shape), given(repeats, draw.choice([torch.int64, torch.int32]))]
    return DataCall("repeat_interleave", function, arguments, found, {1: np.diff(ends, prepend=0)}, has_gradient=True)


def segment_reduce(draw):
    draw.restrict(FLOATS if draw.scale == "small" else WIDE_FLOATS)
    length, count, width, rows = sizes(draw, 4, 6)
    batch, name = [rows] * draw.chance(0.3), draw.choice(["lengths", "offsets"])
    reduce, is_backward = draw.choice(["sum", "mean", "max", "min"]), draw.chance(0.3)
    is_unsafe, bounds = (
        is_backward or draw.chance(0.5),
        np.sort(draw.numpy.integers(0, length + 1, [*batch, count + 1])),
    )
    if name == "offsets":
        found, safe = spoil_offsets(draw, name, bounds, length, [1])
    else:
        bounds[..., 0], bounds[..., -1] = 0, length
        bounds = np.diff(bounds)
        found, ends = _spoil_lengths(draw, name, bounds, length, is_unsafe)
        safe = np.diff(ends, prepend=0)

    def function(x, bounds, is_unsafe=is_unsafe):
        options = {name: packed(bounds), "axis": len(batch), "initial": 0.5}
        x = packed(x)
        if not is_backward:
            return torch.segment_reduce(x, reduce, unsafe=is_unsafe, **options)
        grad = x.new_ones(*batch, count, width)
        return aten._segment_reduce_backward(grad, grad, x, reduce, **options)

    arguments = [draw.reals([*batch, length, width]), given(bounds, draw.choice([torch.int64, torch.int32]))]
    past = partial(function, is_unsafe=True)
    return DataCall("segment_reduce", function, arguments, found, {1: safe}, past, not is_backward)


def grouped_mm(draw):
    """Every size is a multiple of 16, so no GPU finds a group that is not aligned."""
    draw.restrict([torch.float32, torch.bfloat16])
    groups, (rows, inner, columns) = draw.randint(1, 4), (16 * draw.randint(1, 2) for _ in range(3))
    divided, name = (
        draw.randrange(3),
        draw.choice(["_grouped_mm"] * 4 + ["_scaled_grouped_mm", "_scaled_grouped_mm_v2"]),
    )
    size = (rows, inner, columns)[divided]
    offsets = np.sort(draw.numpy.integers(0, size // 16 + 1, groups)) * 16
    found, safe = spoil_offsets(draw, "offs", offsets, size)
    end = int(safe[-1])

    def function(first, second, offsets):
        first, second, scales = first.contiguous(), second.contiguous(), first.new_ones(rows, dtype=torch.float32)
        if name == "_scaled_grouped_mm":  # only a fault can come of these two on the CPU
            return aten._scaled_grouped_mm(first, second, scales, scales, offsets)
        if name == "_scaled_grouped_mm_v2":
            return aten._scaled_grouped_mm_v2(first, second, [scales], [1], [0], [scales], [1], [0], offsets)
        result = torch._grouped_mm(first, second, offsets)
        return (result[:end], result, result[:, :end])[divided]  # stock writes nothing past the last group

    shapes = [groups] * (divided == 2) + [rows, inner], [groups] * (divided == 0) + [inner, columns]
    arguments = [*map(draw.reals, shapes), given(offsets, torch.int32)]
    return DataCall(name.removesuffix("_v2"), function, arguments, found, {2: safe})


def masked_scatter(draw):
    draw.restrict(FLOATS)
    shape = sizes(draw, draw.randint(1, 3))
    mask = draw.numpy.random(draw.expandable(shape, 0.3)[draw.randrange(len(shape)) * draw.chance(0.2) :]) < 0.5
    whole, kind = np.broadcast_to(mask, shape), draw.choice(["new", "new", "in place", "backward"])
    selected = int(whole.sum())
    available = (
        draw.randint(0, selected) if draw.spoils_indices else selected + draw.choice([0, 0, 1, math.prod(shape)])
    )
    is_past = whole & (whole.cumsum().reshape(shape) > available)
    found = fault(safeops.InvalidValueError, "mask", whole, is_past, partial(as_passed, mask.shape), total=selected)
    fitted = constant(whole & ~is_past)

    def function(source, x, mask):
        if kind == "backward":
            return aten.masked_scatter_backward(x, mask, [available])
        return x.masked_scatter(mask, source) if kind == "new" else x.clone().masked_scatter_(mask, source)

    def past(source, x, _):
        return function(source, x, fitted(x))

    arguments = [draw.reals([available]), draw.reals(shape), given(mask, torch.bool)]
    return DataCall("masked_scatter", function, arguments, found, {}, past, kind != "backward")


CALLS = {each.__name__: each for each in (repeat_interleave, segment_reduce, grouped_mm, masked_scatter)}
