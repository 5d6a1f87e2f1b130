"""The stock ops that assert on something other than an index: probabilities, and the size of a mask."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._faults.errors import InvalidValueError
from safeops._faults.explain import Shape, as_passed, dtype_name, unravel
from safeops._faults.finding import Finding
from safeops._faults.indexing import ADDED, BROADCAST, OWN
from safeops._faults.reports import RawFault, as_operands, explainer
from safeops._guard.rule import Call, Rule, no_uses
from safeops._native import library


@explainer
class _Probabilities(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    complaint: str

    def explain(self, raw: RawFault) -> Finding:
        integer, real = "qd" if self.dtype == "float64" else "if"
        (value,), total = struct.unpack(real, struct.pack(integer, raw.index)), math.prod(self.shape)
        note = f"{raw.count:,} of {total:,} values {'is' if raw.count == 1 else 'are'} invalid"
        position = unravel(raw.position, self.shape)
        return Finding(
            InvalidValueError,
            self.name,
            position,
            value,
            raw.count,
            total,
            self.complaint,
            (note,),
            dtype=getattr(torch, self.dtype),
        )


def _scan_probabilities(call: Call, name: str, values: Tensor, at_most_one: bool) -> None:
    """Floats that are not negative order as their bits do, so the index scan can do this. It excuses -0.0."""
    if not values.is_floating_point():
        raise TypeError(f"{call.op}(): {name} must be floating point")
    is_double = values.dtype == torch.float64
    integer, real = "qd" if is_double else "if"
    bits = values.detach().view(torch.int64) if is_double else values.detach().float().view(torch.int32)
    (limit,) = struct.unpack(integer, struct.pack(real, 1.0 if at_most_one else math.inf))
    complaint = "outside [0, 1]" if at_most_one else "but a probability must be finite and not negative"
    operands = as_operands(_Probabilities(name, dtype_name(values.dtype), values.shape, complaint))
    library.scan_codes(bits, limit + at_most_one, torch.iinfo(bits.dtype).min, call.check(name), operands)


@explainer
class _EmptyRows(NamedTuple):
    shape: Shape

    def explain(self, raw: RawFault) -> Finding:
        rows, position = math.prod(self.shape[:-1]), (*unravel(raw.position, self.shape[:-1]), 0)
        note = f"{raw.count:,} of {rows:,} rows {'has' if raw.count == 1 else 'have'} nothing to draw"
        return Finding(InvalidValueError, "input", position, 0.0, raw.count, rows, "as is the rest of its row", (note,))


def _inspect_multinomial(call: Call, input: Tensor, *_: object, **__: object) -> None:
    if input.dim() not in (1, 2) or not input.numel():
        raise RuntimeError("multinomial(): input must have one or two dimensions, and not be empty")
    _scan_probabilities(call, "input", input, at_most_one=False)
    is_empty = (input == 0).all(-1).int()
    library.scan_codes(is_empty, 1, 0, call.check("input rows"), as_operands(_EmptyRows(input.shape)))


def _multinomial(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Past a fault, an invalid entry is never drawn, and a row with nothing left is uniform."""
    _inspect_multinomial(call, input)
    weights = torch.where((input >= 0) & (input < math.inf), input.detach(), 0)
    return call.stock(weights.masked_fill_((weights == 0).all(-1, keepdim=True), 1), *args, **kwargs)


def _inspect_binary_cross_entropy(call: Call, input: Tensor, target: Tensor, *_: object) -> None:
    _scan_probabilities(call, "input", input, at_most_one=True)
    _scan_probabilities(call, "target", target, at_most_one=True)


def _binary_cross_entropy(call: Call, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Past a fault, an invalid pair adds no loss and gets no gradient."""
    if input.shape != target.shape:
        raise RuntimeError("binary_cross_entropy(): input and target differ in shape")
    _inspect_binary_cross_entropy(call, input, target)
    return call.stock(*_valid_pairs(input, target), *args, **kwargs)


def _binary_cross_entropy_backward(
    call: Call, grad: Tensor, input: Tensor, target: Tensor, *args: Any, **out: Any
) -> Any:
    return call.stock(grad, *_valid_pairs(input, target), *args, **out)


def _valid_pairs(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    is_valid = (input >= 0) & (input <= 1) & (target >= 0) & (target <= 1)
    return torch.where(is_valid, input, 0), torch.where(is_valid, target, 0)


@explainer
class _MaskTooLarge(NamedTuple):
    shape: Shape
    axes: str
    available: int

    def explain(self, raw: RawFault) -> Finding:
        position, selected = as_passed(unravel(raw.position, self.shape), self.axes), self.available + raw.count
        note = f"the mask selects {selected:,} elements, and source has {self.available:,}"
        return Finding(
            InvalidValueError, "mask", position, True, raw.count, selected, "but source has run out by then", (note,)
        )


def _past_the_first(count: int, mask: Tensor) -> Tensor:
    return mask & (mask.reshape(-1).cumsum(0) > count).view(mask.shape)


def _fitting_mask(call: Call, input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The mask, without the elements that `source` has nothing left for. Those are reported."""
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_scatter(): the mask must be boolean")
    shape = torch.broadcast_shapes(input.shape, mask.shape)
    sizes = zip(mask.shape, shape[len(shape) - mask.dim() :], strict=True)
    axes = "".join(OWN if size == full else BROADCAST for size, full in sizes).rjust(len(shape), ADDED)
    mask = mask.expand(shape)
    is_late = _past_the_first(source.numel(), mask)
    operands = as_operands(_MaskTooLarge(shape, axes, source.numel()))
    library.scan_codes(is_late.int(), 1, 0, call.check("mask"), operands)
    return mask & ~is_late


def _inspect_masked_scatter(call: Call, input: Tensor, mask: Tensor, source: Tensor) -> None:
    if mask.expand(torch.broadcast_shapes(input.shape, mask.shape)).count_nonzero() > source.numel():
        _fitting_mask(call, input, mask, source)


def _masked_scatter(call: Call, input: Tensor, mask: Tensor, source: Tensor, **out: Tensor) -> Any:
    return call.stock(input, _fitting_mask(call, input, mask, source), source, **out)


def _masked_scatter_backward(call: Call, grad: Tensor, mask: Tensor, shape: list[int]) -> Any:
    mask = mask.expand(grad.shape)
    return call.stock(grad, mask & ~_past_the_first(math.prod(shape), mask), shape)


def _rule(name: str, stand_in: Callable[..., Any], inspect: Callable[..., None] = lambda *_, **__: None) -> Rule:
    """A backward op has nothing of its own to report."""
    names = (name, name + "_") if name == "masked_scatter" else (name,)
    return Rule(name.removesuffix("_backward"), names, no_uses, stand_in, inspect, calls_stock=True)


RULES = (
    _rule("multinomial", _multinomial, _inspect_multinomial),
    _rule("binary_cross_entropy", _binary_cross_entropy, _inspect_binary_cross_entropy),
    _rule("binary_cross_entropy_backward", _binary_cross_entropy_backward),
    _rule("masked_scatter", _masked_scatter, _inspect_masked_scatter),
    _rule("masked_scatter_backward", _masked_scatter_backward),
)
