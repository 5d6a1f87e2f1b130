"""The `scatter*` functions of the torch-scatter package, checked: `from safeops.torch_scatter import scatter`.

Signatures, broadcasting and the values of empty groups are that package's. With neither `out` nor
`dim_size`, the result's size depends on the index, so the call waits for the device.
"""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
]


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
    """The logarithm of the sum of each group's exponentials, and of `out`'s. An empty group gives 0."""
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
