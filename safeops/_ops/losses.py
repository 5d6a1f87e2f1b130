"""nll_loss and cross_entropy."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import NLLLoss

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def _legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """With torch's warning that both are deprecated."""
    return NLLLoss(size_average=size_average, reduce=reduce).reduction


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.nn.functional.nll_loss`, checking each label and the loss. Past a fault, a bad label is ignored."""
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    ops = traced if is_dynamo_compiling() else eager
    return ops.nll_loss(input, target, weight, ignore_index, reduction, on_fault, finite)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, checking each label and the loss. Past a fault, a bad label is ignored."""
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    ops = traced if is_dynamo_compiling() else eager
    return ops.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing, on_fault, finite)
