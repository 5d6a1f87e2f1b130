"""The ops that take the positions of maxima, or where their windows lie."""

import math

import numpy as np

import safeops
from tests.random_calls.calls import LONG
from tests.random_calls.data.call import WIDE_FLOATS, DataCall, aten, constant, is_outside, packed, sizes, some_overload
from tests.random_calls.faults import fault, index_fault
from tests.support import FLOATS, INF, NAN


def _draw_shapes(draw):
    """The number of pooled dimensions, the pooled shape, and the shape that is twice as large along those."""
    dims = draw.choice([2, 3])
    shape = sizes(draw, draw.randint(1, 2) + dims, 3)
    return dims, shape, shape[:-dims] + [2 * size for size in shape[-dims:]]


def max_unpool(draw):
    draw.restrict(FLOATS)
    draw.is_deterministic = False  # in which stock warns on every call
    dims, shape, whole = _draw_shapes(draw)
    plane, count = math.prod(whole[-dims:]), math.prod(shape[-dims:])
    places = draw.indices(shape, plane, LONG)
    is_bad = is_outside(places, plane)
    distinct = draw.numpy.random([*shape[:-dims], plane]).argsort()[..., :count].reshape(shape)  # or any might win
    places = places._replace(stored=np.where(is_bad, places.array, distinct))
    op, has_gradient = some_overload(draw, getattr(aten, f"max_unpool{dims}d"))
    targets = constant(np.where(is_bad, plane, distinct).reshape(*shape[:-dims], count))

    def function(x, places):
        places = packed(places) if x.requires_grad else places  # stock's backward refuses some layouts
        return op(x, places, whole[-dims:], *([[2] * 3, [0] * 3] if dims == 3 else []))

    def past(x, _):
        spread = x.new_zeros(*shape[:-dims], plane + 1).scatter(-1, targets(x), x.flatten(-dims))
        return spread[..., :plane].reshape(whole)

    found = index_fault("indices", places.array, range(plane), None)
    return DataCall(f"max_unpool{dims}d", function, [draw.reals(shape), places], found, {}, past, has_gradient)


def pool_backward(draw):
    draw.restrict(WIDE_FLOATS)
    (dims, shape, whole), kind = _draw_shapes(draw), draw.choice(["", "adaptive_", "fractional_"])
    name, plane = f"{kind}max_pool{dims}d", math.prod(whole[-dims:])
    packet = getattr(aten, f"{name}_backward" if kind else f"{name}_with_indices_backward")
    op, twos = some_overload(draw, packet, with_out="grad_input")[0], [2] * dims
    options = {"": [twos, twos, [0] * dims, [1] * dims, False], "fractional_": [twos, shape[-dims:]]}.get(kind, [])
    grad, places = draw.reals(shape), draw.indices(shape, plane, LONG)
    is_good = ~is_outside(places, plane)

    def function(grad, x, places):
        return op(grad, x, *options, places.contiguous())  # or some of stock's kernels read the gaps

    found = index_fault("indices", places.array, range(0 if kind else -1, plane), None)  # -1 is a window of no maximum
    safe = {0: grad.array * is_good, 2: places.array * is_good}
    return DataCall(name, function, [grad, draw.reals(whole), places], found, safe)


def fractional_max_pool(draw):
    draw.restrict(WIDE_FLOATS)
    dims, shape, whole = _draw_shapes(draw)
    whole[-dims:] = [size + 1 for size in whole[-dims:]]
    samples = draw.reals([*([1, *shape[:-dims]][-2:]), dims], 0, 1, [1, 7.25, 1025, -1e30, NAN, INF])
    is_bad, name = ~(np.abs(samples.array) <= 1024), f"fractional_max_pool{dims}d"
    op, has_gradient = some_overload(draw, getattr(aten, name), with_out="output")

    def function(x, samples):
        return op(x, [2] * dims, shape[-dims:], samples)

    found = fault(safeops.InvalidValueError, "_random_samples", samples.array, is_bad)
    safe = {1: np.where(is_bad, 0, samples.array)}
    return DataCall(name, function, [draw.reals(whole), samples], found, safe, has_gradient=has_gradient)


CALLS = {"max_unpool": max_unpool, "pool_backward": pool_backward, "fractional_max_pool": fractional_max_pool}
