"""gather, index_select and take_along_dim."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def gather(
    input: Tensor,
    dim: int,
    index: Tensor,
    *,
    sparse_grad: bool = False,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reads one element for each index, as `torch.gather` does.

    The other arguments are torch's.

    Args:
        input: The tensor to read from.
        dim: The dimension that `index` selects in.
        index: The positions to read. The result has its shape.

    Raises:
        OutOfBoundsError: An index is outside `[0, input.size(dim))`.
        NonFiniteError: A value that is read is a NaN or an infinity.

    Examples:
        >>> safeops.gather(torch.tensor([[1, 2], [3, 4]]), 1, torch.tensor([[1], [0]])).tolist()
        [[2], [3]]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.gather(input, dim, index, sparse_grad, on_fault, finite, out)


def index_select(
    input: Tensor,
    dim: int,
    index: Tensor,
    *,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reads one slice for each index, as `torch.index_select` does.

    Args:
        input: The tensor to read from.
        dim: The dimension that `index` selects in.
        index: A vector of the slices to read.

    Raises:
        OutOfBoundsError: An index is outside `[0, input.size(dim))`.
        NonFiniteError: A value that is read is a NaN or an infinity.

    Examples:
        >>> safeops.index_select(torch.tensor([[1, 2], [3, 4]]), 0, torch.tensor([1])).tolist()
        [[3, 4]]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_select(input, dim, index, on_fault, finite, out)


def take_along_dim(
    input: Tensor,
    indices: Tensor,
    dim: int | None = None,
    *,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Gathers with indices that broadcast, as `torch.take_along_dim` does.

    Args:
        input: The tensor to read from.
        indices: The positions to read. With a `dim`, negative ones count from the end.
        dim: The dimension that `indices` selects in, or None to flatten both tensors.

    Raises:
        OutOfBoundsError: An index is out of range. Torch would wrap one that is too large.
        NonFiniteError: A value that is read is a NaN or an infinity.

    Examples:
        >>> safeops.take_along_dim(torch.tensor([[1, 2], [3, 4]]), torch.tensor([[-1]]), 1).tolist()
        [[2], [4]]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.take_along_dim(input, indices, dim, on_fault, finite, out)
