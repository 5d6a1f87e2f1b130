"""The ops that take class labels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from safeops._guard.rule import Call, Rule, Use, no_uses, table_of
from safeops._ops import losses, scatter

_IGNORED_BY_DEFAULT = -100


def _ignore_index(after_target: tuple[Any, ...]) -> int:
    """Every one of these ops goes on with weight, reduction, ignore_index."""
    return after_target[2] if len(after_target) > 2 else _IGNORED_BY_DEFAULT


def _labels(input: Tensor, target: Tensor, *rest: Any, **_: object) -> Iterable[Use]:
    if not losses.are_labels(input, target):
        return ()
    return [Use("target", target, input, min(1, input.dim() - 1), ignored=_ignore_index(rest))]


def _loss(call: Call, input: Tensor, target: Tensor, *rest: Any, **outputs: Tensor) -> Tensor:
    def compute(labels: Tensor) -> Tensor:
        return call.stock(input, labels, *rest, **outputs)  # type: ignore[no-any-return]

    return losses.checked_loss(compute, input, target, _ignore_index(rest), call.check("target"))


def _forward(call: Call, input: Tensor, target: Tensor, *rest: Any, **outputs: Tensor) -> Any:
    target = losses.harmless_labels(input, target, _ignore_index(rest), call.check("target"))
    return call.stock(input, target, *rest, **outputs)


def _backward(call: Call, grad: Tensor, input: Tensor, target: Tensor, *rest: Any, **outputs: Tensor) -> Any:
    target = losses.harmless_labels(input, target, _ignore_index(rest), call.check("target"))
    return call.stock(grad, input, target, *rest, **outputs)


def _classes(input: Tensor, num_classes: int = -1) -> Iterable[Use]:
    return [Use("input", input, table_of(num_classes), 0)] if num_classes > 0 else []


def _one_hot(call: Call, input: Tensor, num_classes: int = -1) -> Tensor:
    return scatter.one_hot(input, num_classes)


RULES = (
    Rule("cross_entropy", ("cross_entropy_loss",), _labels, _loss, always_stands_in=True),
    Rule("nll_loss", ("nll_loss_nd",), _labels, _loss, always_stands_in=True),
    Rule("nll_loss", ("nll_loss_forward", "nll_loss2d_forward"), no_uses, _forward, always_stands_in=True),
    Rule("nll_loss", ("nll_loss_backward", "nll_loss2d_backward"), no_uses, _backward, always_stands_in=True),
    Rule("one_hot", ("one_hot",), _classes, _one_hot, always_stands_in=True),
)
