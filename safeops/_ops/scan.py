"""The checks alone: check_finite and check_range."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def check_finite(
    t: Tensor, name: str = "input", *, on_fault: OnFault | None = None, finite: Finite | None = None
) -> Tensor:
    """Checks that a tensor holds no NaN and no infinity, and returns it.

    Args:
        t: The tensor. Of a sparse or jagged one, the values are checked.
        name: What the fault calls the tensor, in its text and as its `argument`.

    Raises:
        NonFiniteError: An element is a NaN or an infinity.

    Examples:
        >>> safeops.check_finite(torch.tensor([1.0, float("nan")]), "rewards")
        Traceback (most recent call last):
        safeops.NonFiniteError: check_finite: rewards[1] is nan, on cpu...
    """
    ops = traced if is_dynamo_compiling() else eager
    ops.check_finite(t, name or "input", on_fault, finite)
    return t


def check_range(
    t: Tensor,
    low: int,
    high: int,
    name: str = "input",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Checks that a tensor of integers lies in `range(low, high)`, and returns it.

    Args:
        t: The tensor.
        low: The lowest valid value.
        high: One more than the highest valid value.
        name: What the fault calls the tensor, in its text and as its `argument`.

    Raises:
        OutOfBoundsError: An element is outside the range.

    Examples:
        >>> safeops.check_range(torch.tensor([1, 13]), 1, 13, "months")
        Traceback (most recent call last):
        safeops.OutOfBoundsError: check_range: months[1] is 13, outside [1, 13), on cpu...
    """
    ops = traced if is_dynamo_compiling() else eager
    ops.check_range(t, low, high, name or "input", on_fault, finite)
    return t
