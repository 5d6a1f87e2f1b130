"""The ops that take class labels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from safeops._guard.rule import Call, IndexArg, Rule, no_uses, table_of
from safeops._native import library
from safeops._ops.dispatch import eager

_IGNORED_BY_DEFAULT = -100
_REDUCTIONS = ("none", "mean", "sum")


def _ignore_index(after_target: tuple[Any, ...]) -> int:
    """Every one of these ops goes on with weight, reduction, ignore_index."""
    return after_target[2] if len(after_target) > 2 else _IGNORED_BY_DEFAULT


def _labels(input: Tensor, target: Tensor, *rest: Any, **_: object) -> Iterable[IndexArg]:
    if not library.are_labels(input, target):
        return ()
    return [IndexArg("target", target, input, min(1, input.dim() - 1), ignored=_ignore_index(rest))]


def _nll_loss(
    call: Call,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = _IGNORED_BY_DEFAULT,
) -> Tensor:
    return eager.nll_loss(input, target, weight, ignore_index, _REDUCTIONS[reduction], call.on_fault, call.finite)


def _cross_entropy(
    call: Call,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = _IGNORED_BY_DEFAULT,
    label_smoothing: float = 0.0,
) -> Tensor:
    options = (ignore_index, _REDUCTIONS[reduction], label_smoothing, call.on_fault, call.finite)
    return eager.cross_entropy(input, target, weight, *options)


def _forward(call: Call, input: Tensor, target: Tensor, *rest: Any, **outputs: Tensor) -> Any:
    target = library.sanitized_labels(input, target, _ignore_index(rest), call.check("target"))
    return call.stock(input, target, *rest, **outputs)


def _backward(call: Call, grad: Tensor, input: Tensor, target: Tensor, *rest: Any, **outputs: Tensor) -> Any:
    target = library.sanitized_labels(input, target, _ignore_index(rest), call.check("target"))
    return call.stock(grad, input, target, *rest, **outputs)


def _classes(input: Tensor, num_classes: int = -1) -> Iterable[IndexArg]:
    return [IndexArg("input", input, table_of(num_classes), 0)] if num_classes > 0 else []


def _one_hot(call: Call, input: Tensor, num_classes: int = -1) -> Tensor:
    return eager.one_hot(input, num_classes, call.on_fault, call.finite)


RULES = (
    Rule("cross_entropy", ("cross_entropy_loss",), _labels, _cross_entropy, always_stands_in=True),
    Rule("nll_loss", ("nll_loss_nd",), _labels, _nll_loss, always_stands_in=True),
    Rule("nll_loss", ("nll_loss_forward", "nll_loss2d_forward"), no_uses, _forward, always_stands_in=True),
    Rule("nll_loss", ("nll_loss_backward", "nll_loss2d_backward"), no_uses, _backward, always_stands_in=True),
    Rule("one_hot", ("one_hot",), _classes, _one_hot, always_stands_in=True),
)
