"""What a generator in this folder returns, and how that is checked."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from tests.random_calls.compare import (
    assert_identical,
    assert_unwritten,
    compare_faults,
    gradients,
    is_miscompiled_by_stock,
    is_stocks_own,
    is_stocks_refusal,
)

aten = torch.ops.aten
WIDE_FLOATS = [torch.float32, torch.float64]


@dataclass
class DataCall:
    op: str  # as a fault names it
    function: Callable  # of the tensors. It returns one tensor or a tuple
    arguments: list
    fault: dict | None
    safe: dict = field(default_factory=dict)  # by position, the arrays that stock gets in place of the bad ones
    past: Callable | None = None  # what stock runs on them, if not `function`
    has_gradient: bool = False  # for the first argument
    own: Callable | None = None  # safeops' function, for a call with no guard


def sizes(draw, count, most=5):
    """The first one grows with the scale."""
    first = draw.randint(1, most if draw.scale == "small" else 40 * most)
    return [first, *(draw.randint(1, most) for _ in range(count - 1))][:count]


def is_outside(index, size, low=0):
    return (index.array < low) | (index.array >= size)


def packed(tensor):
    """Some of stock's kernels misread any other strides, even along a dimension of size 1."""
    return tensor.clone(memory_format=torch.contiguous_format)


def constant(array):
    """A function that gives the array as a tensor beside another."""
    tensor = torch.from_numpy(np.array(array))
    return lambda like: tensor.to(like.device)


def some_overload(draw, packet, functional="default", with_out="out"):
    """A function that calls one of the two, and whether it can be differentiated."""
    if draw.chance(0.7):
        return getattr(packet, functional), True
    overload = getattr(packet, with_out)
    names = [argument.name for argument in overload._schema.arguments if argument.is_out]
    holds_positions = [name == "indices" or packet is aten.multinomial for name in names]

    def call(*arguments, **options):
        like = next(each for each in arguments if isinstance(each, torch.Tensor))
        for name, is_long in zip(names, holds_positions, strict=True):
            options[name] = torch.empty(0, dtype=torch.int64 if is_long else like.dtype, device=like.device)
        return overload(*arguments, **options)

    return call, False


def compare_with_stock(call, attempt, device):
    draw = attempt.draw
    layouts, differentiates = [draw.layout(each) for each in call.arguments], call.has_gradient and draw.chance(0.4)

    def fresh(safe):
        arguments = [a._replace(stored=np.array(safe[n])) if n in safe else a for n, a in enumerate(call.arguments)]
        pairs = [layout.tensor(argument, device) for layout, argument in zip(layouts, arguments, strict=True)]
        tensors = [tensor for tensor, _ in pairs]
        if differentiates:
            tensors[0] = tensors[0].detach().requires_grad_()

        def backward(results):
            result = _as_tuple(results)[0]
            weights = torch.arange(result.numel(), device=device).view(result.shape) % 3 - 1
            return gradients(result, tensors, weights.to(result.dtype))

        return {"tensors": tensors, "backward": backward if differentiates else None}, [memory for _, memory in pairs]

    reference, safe = (call.past or call.function, call.safe) if call.fault else (call.function, {})
    try:
        expected, refusal = attempt.run_stock(reference, **fresh(safe)[0]), None
    except (RuntimeError, NotImplementedError) as error:
        expected, refusal = None, error
    if attempt.way == "watched" and differentiates and expected:
        differentiates = all(each.isfinite().all() for each in (_as_tuple(expected[0])[0], *expected[1]))
        expected = expected if differentiates else (expected[0], None)

    taken, memories = fresh({})
    befores = [memory.clone() for memory in memories]
    try:
        attempt.make(call.function if draw.is_guarded else call.own, **taken)
    except Exception as error:
        if is_stocks_refusal(error, attempt, reference, lambda: fresh(safe)[0]):
            return ["refused"]
        raise

    compare_faults(attempt.fault, call, memories[0].device)
    assert_unwritten(memories, befores)
    if attempt.result is None:
        return attempt.words
    if refusal:
        assert not is_stocks_own(attempt), f"the guard took a call that stock refuses: {refusal}"
        return ["refused"]
    actual = _as_tuple(attempt.result), attempt.grads
    expected = _as_tuple(expected[0]), expected[1]
    if is_stocks_own(attempt):
        assert_identical(actual, expected)
    else:
        try:
            _assert_close(actual[0][0], expected[0][0])
        except AssertionError:
            if is_miscompiled_by_stock(attempt, reference, fresh(safe)[0]):
                return ["miscompiled"]
            raise
        for pair in zip((*actual[0][1:], *(actual[1] or ())), (*expected[0][1:], *(expected[1] or ())), strict=True):
            _assert_close(*pair)
    return [*attempt.words, "stock"]


def _as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _assert_close(actual, expected):
    """Within some roundings of the largest value, since a sum may be made in another order."""
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return
    actual, expected = (each.detach().as_subclass(torch.Tensor) for each in (actual, expected))
    tolerance = 0
    if expected.is_floating_point() and expected.numel():
        roundings = 8 if expected.dtype.itemsize == 2 else 64
        tolerance = (
            roundings * torch.finfo(expected.dtype).eps * max(expected.nan_to_num(0, 0, 0).abs().max().item(), 1)
        )
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
