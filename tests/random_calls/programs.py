"""Random programs under watch. One op may make a NaN or an infinity, and stock says whether it reaches the loss."""

import math

import numpy as np
import torch

import safeops
from tests.support import FLOATS, INF

# Each op, and an operand that it turns into a NaN or an infinity. It takes anything in (0, 1) well.
_MAKERS = [("log", -1.0), ("sqrt", -3.0), ("acos", 1.5), ("exp", 1000.0), ("reciprocal", 0.0), ("rsqrt", 0.0)]


def _through_a_buffer(x):
    buffer = x.new_zeros(2, *x.shape)
    buffer[1].copy_(x)
    return buffer


def _rows(x):
    return torch.arange(0, len(x), 2, device=x.device)


def _beside_a_harmless_nan(x):
    return torch.where(torch.ones_like(x, dtype=torch.bool), x, torch.zeros_like(x) / 0)


# None of these makes a value that is not finite, or changes its kind. Some drop elements.
_CARRIERS = [
    lambda x: x + 1,
    lambda x: x.clone().mul_(0.5),
    lambda x: x.transpose(0, -1),
    lambda x: x.flatten(),
    lambda x: x.flip(0),
    lambda x: x[: len(x) // 2 + 1],
    lambda x: x[..., ::2],
    lambda x: x[_rows(x)],
    lambda x: x.double(),
    lambda x: x.double().mean(0, keepdim=True),
    lambda x: x.expand(2, *x.shape),
    lambda x: x.unbind(0)[-1][None],
    lambda x: x.nan_to_num(0, 0, 0),
    lambda x: x.clone().index_fill_(0, _rows(x), 0),
    lambda x: torch.cat([torch.ones_like(x), x]),
    lambda x: safeops.index_select(x, 0, _rows(x), finite="off"),
    lambda x: safeops.index_add_(x.new_zeros(x.shape), 0, _rows(x), x[::2], finite="off"),
    _through_a_buffer,
    _beside_a_harmless_nan,
]


def watch_a_program(draw, device):
    draw.restrict(FLOATS)
    draw.spoils_indices = draw.chance(0.7)
    (op, offender), shape = draw.choice(_MAKERS), [max(size, 1) for size in draw.shape()]
    argument = draw.reals(shape, 0.125, 0.875, [offender])
    x, carriers = draw.tensor(argument, device)[0], draw.choices(_CARRIERS, k=draw.randint(0, 5))

    def step():
        weight = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
        made = value = getattr(x, op)()
        for carrier in carriers:
            value = carrier(value)
        loss = (value.double() * weight).sum()
        loss.backward()
        return made, loss.item()

    made, loss = step()
    with safeops.collect() as faults, safeops.watch():
        watched_loss = step()[1]
    assert repr(watched_loss) == repr(loss), f"the loss is {watched_loss} under watch, and {loss} without it"
    assert len(faults) == (not math.isfinite(loss)), f"the loss is {loss}, and the faults are {faults!r}"
    if not faults:
        return ["clean"]
    is_bad, (fault,) = argument.array == offender, faults
    first = tuple(map(int, np.unravel_index(is_bad.argmax(), shape)))
    actual = fault.origin.op, fault.origin.operands, fault.position, fault.count, fault.total, fault.value == INF
    expected = op, None if x.is_neg() else (offender,), first, is_bad.sum(), is_bad.size, made[first].item() == INF
    assert actual == expected, f"the fault has {actual}, not {expected}"
    return ["faulted"]
