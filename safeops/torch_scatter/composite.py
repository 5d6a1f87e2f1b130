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
    """Returns the softmax of each group, in the shape of `src`.

    It has the arguments and faults of `scatter`. For scores that are masked with `-inf`, pass `finite="nan"`.

    Examples:
        >>> from safeops.torch_scatter import scatter_softmax
        >>> scatter_softmax(torch.zeros(3), torch.tensor([0, 0, 1]))
        tensor([0.5000, 0.5000, 1.0000])
    """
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
    """Returns the logarithm of the softmax of each group, in the shape of `src`.

    Its other arguments and its faults are those of `scatter`.

    Args:
        eps: A number that is added to each sum before its logarithm is taken.

    Examples:
        >>> from safeops.torch_scatter import scatter_log_softmax
        >>> scatter_log_softmax(torch.zeros(3), torch.tensor([0, 0, 1]))
        tensor([-0.6931, -0.6931,  0.0000])
    """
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
    """Returns the logarithm of the sum of each group's exponentials.

    An empty group gives 0, or keeps its value in `out`. Its other arguments and its faults are those of `scatter`.

    Args:
        out: A tensor to write the result to. Its own exponentials are added to the sums.
        eps: A number that is added to each sum before its logarithm is taken.

    Examples:
        >>> from safeops.torch_scatter import scatter_logsumexp
        >>> scatter_logsumexp(torch.zeros(3), torch.tensor([0, 0, 1]))
        tensor([0.6931, 0.0000])
    """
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
    """Returns the standard deviation of each group.

    Its other arguments and its faults are those of `scatter`.

    Args:
        out: A tensor that is added to the sums of squares, and is left holding them.
        unbiased: Whether to divide by one less than the size of the group.

    Examples:
        >>> from safeops.torch_scatter import scatter_std
        >>> scatter_std(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([1.4142, 0.0000])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.grouped_scatter_std(src, index, dim, dim_size, unbiased, on_fault, finite, out)
