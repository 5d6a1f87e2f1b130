"""index_put, out of place and in place."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced

_NO_SLICES = 0  # only a subscript can have any


def index_put(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.index_put`, checking each index of each index tensor, and each value that it writes."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_put(input, indices, _NO_SLICES, values, accumulate, on_fault, finite)


def index_put_(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`input.index_put_`. A fault that is raised on the spot leaves `input` unchanged, an overflow aside."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_put_(input, indices, _NO_SLICES, values, accumulate, on_fault, finite)
