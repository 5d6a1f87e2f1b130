"""Reductions over an index in any order."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces `src` by group: "sum" or "add", "mul", "mean", "min" or "max"."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter(src, index, dim, dim_size, reduce, on_fault, finite, out)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The sum of each group."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_sum(src, index, dim, dim_size, on_fault, finite, out)


def scatter_add(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The same as `scatter_sum`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_add(src, index, dim, dim_size, on_fault, finite, out)


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The product of each group. An empty group gives 1."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_mul(src, index, dim, dim_size, on_fault, finite, out)


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The mean of each group, rounded down for integers. An empty group gives 0."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_mean(src, index, dim, dim_size, on_fault, finite, out)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The least of each group and its place. An empty group gives 0, and `src.size(dim)`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_min(src, index, dim, dim_size, on_fault, finite, out)  # type: ignore[return-value]


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """The greatest of each group and its place. An empty group gives 0, and `src.size(dim)`."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_max(src, index, dim, dim_size, on_fault, finite, out)  # type: ignore[return-value]
