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
    """Reduces the values of `src` that share an index.

    Args:
        src: The values.
        index: The group of each value. It is broadcast to the shape of `src`.
        dim: The dimension to reduce along.
        out: A tensor to reduce into, in place.
        dim_size: The number of groups. Without it or `out`, the call waits for the device to find the largest index.
        reduce: `"sum"` or `"add"`, `"mul"`, `"mean"`, `"min"` or `"max"`.

    Raises:
        OutOfBoundsError: An index is negative, or not less than the number of groups.
        NonFiniteError: A value of `src` or a result is not finite.

    Examples:
        >>> from safeops.torch_scatter import scatter
        >>> scatter(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]), reduce="mean")
        tensor([2., 5.])
    """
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
    """Returns the sum of each group. It has the arguments and faults of `scatter`.

    Examples:
        >>> from safeops.torch_scatter import scatter_sum
        >>> scatter_sum(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([4., 5.])
    """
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
    """Another name for `scatter_sum`.

    Examples:
        >>> from safeops.torch_scatter import scatter_add
        >>> scatter_add(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([4., 5.])
    """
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
    """Returns the product of each group.

    An empty group gives 1. It has the arguments and faults of `scatter`.

    Examples:
        >>> from safeops.torch_scatter import scatter_mul
        >>> scatter_mul(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([3., 5.])
    """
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
    """Returns the mean of each group, rounded down for integers.

    An empty group gives 0. It has the arguments and faults of `scatter`.

    Examples:
        >>> from safeops.torch_scatter import scatter_mean
        >>> scatter_mean(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([2., 5.])
    """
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
    """Returns the minimum of each group, and its position in `src`.

    An empty group gives 0, and `src.size(dim)` as its position. It has the arguments and faults of `scatter`.

    Examples:
        >>> from safeops.torch_scatter import scatter_min
        >>> scatter_min(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        (tensor([1., 5.]), tensor([0, 2]))
    """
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
    """Returns the maximum of each group, and its position in `src`.

    An empty group gives 0, and `src.size(dim)` as its position. It has the arguments and faults of `scatter`.

    Examples:
        >>> from safeops.torch_scatter import scatter_max
        >>> scatter_max(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        (tensor([3., 5.]), tensor([1, 2]))
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_max(src, index, dim, dim_size, on_fault, finite, out)  # type: ignore[return-value]
