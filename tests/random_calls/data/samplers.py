"""The random ops, which get the same seed with the guard and without it, and `_assert_async`."""

import numpy as np
import torch

import safeops
from tests.random_calls.data.call import WIDE_FLOATS, DataCall, aten, constant, packed, sizes, some_overload
from tests.random_calls.draw import given
from tests.random_calls.faults import fault
from tests.support import FLOATS, INF, NAN

_OFFENDERS = [-0.0, -0.5, -(2.0**-14), NAN, -INF]


def _sampled(op, name, function, values, is_bad):
    """A bad parameter counts as 0. A seed gives its numbers in the order of memory, which a clone keeps."""
    found, mask = fault(safeops.InvalidValueError, name, values.array, is_bad), constant(is_bad)
    return DataCall(op, function, [values], found, past=lambda x: function(x.clone().masked_fill_(mask(x), 0)))


def bernoulli(draw):
    draw.restrict(FLOATS)
    p = draw.reals(sizes(draw, draw.randint(0, 3)), 0, 1, [*_OFFENDERS, 1, 1.5, INF])
    is_bad = ~((p.array >= 0) & (p.array <= 1))
    if draw.chance(0.6):
        return _sampled("bernoulli", "input", some_overload(draw, aten.bernoulli)[0], p, is_bad)
    op = draw.choice([aten.bernoulli.Tensor, aten.bernoulli_.Tensor])
    return _sampled("bernoulli", "p", lambda p: op(p.new_zeros(p.shape), p), p, is_bad)


def poisson(draw):
    draw.restrict(FLOATS)
    rates = draw.reals(sizes(draw, draw.randint(0, 3)), 0, 20, _OFFENDERS)
    return _sampled("poisson", "input", lambda x: torch.poisson(x), rates, ~(rates.array >= 0))


def normal(draw):
    draw.restrict(FLOATS)
    std, kind = draw.reals(sizes(draw, draw.randint(0, 3)), 0, 3, _OFFENDERS), draw.choice(["float", "Tensor"])
    op = some_overload(draw, aten.normal, f"{kind}_Tensor", f"{kind}_Tensor_out")[0]

    def function(std):
        return op(3.0 if kind == "float" else std.new_ones(std.shape), std)

    return _sampled("normal", "std", function, std, ~(std.array >= 0))


def multinomial(draw):
    draw.restrict(FLOATS if draw.scale == "small" else WIDE_FLOATS)
    weights = draw.reals(sizes(draw, draw.randint(1, 2)), 0.25, 3, [*_OFFENDERS, INF])
    if draw.spoils_indices and draw.chance(0.3):
        rows = weights.stored.reshape(-1, weights.shape[-1])
        rows[draw.randrange(len(rows))] = 0
    is_bad, is_empty = ~((weights.array >= 0) & (weights.array < INF)), ~weights.array.any(-1, keepdims=True)
    found = fault(safeops.InvalidValueError, "input", weights.array, is_bad)
    found = found or fault(safeops.InvalidValueError, "input", np.zeros(is_empty.shape), is_empty)
    safe = np.where(is_bad, 0, weights.array)
    safe = np.where(safe.any(-1, keepdims=True), safe, 1)
    op, options = some_overload(draw, aten.multinomial)[0], draw.choice([(1, False), (1, True), (7, True)])
    # The order of the random numbers follows the strides, which a compiler is free to change.
    laid_out = packed if draw.is_compiled else lambda x: x
    return DataCall("multinomial", lambda x: op(laid_out(x), *options), [weights], found, {0: safe})


def assert_async(draw):
    dtype = draw.choice([torch.bool, torch.int64, torch.float32])
    condition = np.full([1] * draw.randint(0, 2), int(not draw.spoils_indices))
    message = draw.choice([[], ["it holds"]])

    def function(condition):
        torch._assert_async(condition, *message)
        return condition.new_ones(2)

    found = fault(safeops.InvalidValueError, "input", condition != 0, condition == 0)
    return DataCall("_assert_async", function, [given(condition, dtype)], found, {0: np.ones_like(condition)})


CALLS = {each.__name__: each for each in (bernoulli, poisson, normal, multinomial, assert_async)}
