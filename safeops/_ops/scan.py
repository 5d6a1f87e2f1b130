"""The checks alone: check_finite and check_range."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def check_finite(
    t: Tensor, name: str = "input", *, on_fault: OnFault | None = None, finite: Finite | None = None
) -> Tensor:
    """Returns `t`. A NaN or an infinity in it is a fault, whose `argument` is `name`."""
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
    """Returns `t`, a tensor of integers. One outside `range(low, high)` is a fault, whose `argument` is `name`."""
    ops = traced if is_dynamo_compiling() else eager
    ops.check_range(t, low, high, name or "input", on_fault, finite)
    return t
