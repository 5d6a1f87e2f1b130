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
    """Computes the negative log-likelihood, as `torch.nn.functional.nll_loss` does.

    If the call continues after a fault, a bad label is ignored. The other arguments are torch's.

    Args:
        input: The log-probabilities.
        target: The labels.
        ignore_index: The label that marks a sample to leave out.

    Raises:
        OutOfBoundsError: A label is neither a class nor `ignore_index`.
        NonFiniteError: The loss is not finite. `input` itself is not checked.

    Examples:
        >>> safeops.nll_loss(torch.tensor([[-0.5, -1.0]]), torch.tensor([1])).item()
        1.0
    """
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
    """Computes the cross-entropy, as `torch.nn.functional.cross_entropy` does.

    If the call continues after a fault, a bad label is ignored. The other arguments are torch's.

    Args:
        input: The logits.
        target: The labels, or a probability for each class.
        ignore_index: The label that marks a sample to leave out.

    Raises:
        OutOfBoundsError: A label is neither a class nor `ignore_index`.
        NonFiniteError: The loss is not finite. `input` itself is not checked.

    Examples:
        >>> safeops.cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]))
        tensor(1.3863)
    """
    if size_average is not None or reduce is not None:
        reduction = _legacy_reduction(size_average, reduce)
    ops = traced if is_dynamo_compiling() else eager
    return ops.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing, on_fault, finite)
