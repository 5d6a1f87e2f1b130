"""The functions that torch-scatter composes from its others."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def scatter_softmax(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The softmax of each group."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_softmax(src, index, dim, dim_size, on_fault, finite)


def scatter_log_softmax(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    eps: float = 1e-12,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The logarithm of the softmax of each group."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_log_softmax(src, index, dim, dim_size, eps, on_fault, finite)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The logarithm of the sum of each group's exponentials, and of `out`'s. An empty group keeps `out`, or gives 0."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_logsumexp(src, index, dim, dim_size, eps, on_fault, finite, out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The standard deviation of each group. `out` is added to the sums of squares, and is left holding them."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_std(src, index, dim, dim_size, unbiased, on_fault, finite, out)
