"""Reductions along the last dimension of a CSR pointer: segment `i` is `indptr[i]:indptr[i + 1]`."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def segment_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    reduce: str = "sum",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces each segment of `src`: "sum" or "add", "mean", "min" or "max". `out` is overwritten."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_csr(src, indptr, reduce, on_fault, finite, out)


def segment_sum_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The sum of each segment."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_sum_csr(src, indptr, on_fault, finite, out)


def segment_add_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The same as `segment_sum_csr`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_add_csr(src, indptr, on_fault, finite, out)


def segment_mean_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The mean of each segment, rounded down for integers. An empty segment gives 0."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_mean_csr(src, indptr, on_fault, finite, out)


def segment_min_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The least of each segment and its place. An empty segment gives 0, and the length of `src`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_min_csr(src, indptr, on_fault, finite, out)  # type: ignore[return-value]


def segment_max_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The greatest of each segment and its place. An empty segment gives 0, and the length of `src`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_max_csr(src, indptr, on_fault, finite, out)  # type: ignore[return-value]


def gather_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Repeats each slice of `src` through its segment. Without `out`, it waits for the device to learn the length."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.gather_csr(src, indptr, None, on_fault, finite, out)
