"""Reductions along the last dimension of an index. torch-scatter needs it sorted, and these do not."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces each segment of `src`: "sum" or "add", "mean", "min" or "max". `out` takes part, as in `scatter`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_coo(src, index, dim_size, reduce, on_fault, finite, out)


def segment_sum_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The sum of each segment."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_sum_coo(src, index, dim_size, on_fault, finite, out)


def segment_add_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The same as `segment_sum_coo`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_add_coo(src, index, dim_size, on_fault, finite, out)


def segment_mean_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The mean of each segment, rounded down for integers. An empty segment gives 0."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_mean_coo(src, index, dim_size, on_fault, finite, out)


def segment_min_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The least of each segment and its place. An empty segment gives 0, and the length of `src`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_min_coo(src, index, dim_size, on_fault, finite, out)  # type: ignore[return-value]


def segment_max_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The greatest of each segment and its place. An empty segment gives 0, and the length of `src`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_max_coo(src, index, dim_size, on_fault, finite, out)  # type: ignore[return-value]


def gather_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The slice of `src` that each index names."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.gather_coo(src, index, on_fault, finite, out)
