"""index_add, index_copy and index_fill, each out of place and in place."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.arguments import TENSOR_LIKE
from safeops._ops.dispatch import eager, traced


def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Tensor | complex = 1,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Adds one slice for each index, as `torch.index_add` does.

    Args:
        input: The tensor to start from. It is not changed.
        dim: The dimension that `index` selects in.
        index: A vector of the slices to add to.
        source: The slices to add.
        alpha: A factor for `source`.

    Raises:
        OutOfBoundsError: An index is outside `[0, input.size(dim))`.
        NonFiniteError: An addend or a sum is not finite.

    Examples:
        >>> safeops.index_add(torch.zeros(3), 0, torch.tensor([2, 2]), torch.ones(2), alpha=3).tolist()
        [0.0, 0.0, 6.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_add(input, dim, index, source, alpha, on_fault, finite, out)


def index_add_(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: Tensor | complex = 1,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The in-place form of `index_add`, with the same arguments and faults. It writes to `input` and returns it.

    A fault that this call raises leaves `input` unchanged, unless a result overflowed.

    Examples:
        >>> x = torch.zeros(3)
        >>> _ = safeops.index_add_(x, 0, torch.tensor([2, 2]), torch.ones(2), alpha=3)
        >>> x.tolist()
        [0.0, 0.0, 6.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_add_(input, dim, index, source, alpha, on_fault, finite)


def index_copy(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Writes one slice for each index, as `torch.index_copy` does.

    Args:
        input: The tensor to start from. It is not changed.
        dim: The dimension that `index` selects in.
        index: A vector of the slices to replace.
        source: The new slices.

    Raises:
        OutOfBoundsError: An index is outside `[0, input.size(dim))`.
        NonFiniteError: An element of `source` is not finite.

    Examples:
        >>> safeops.index_copy(torch.zeros(3), 0, torch.tensor([1]), torch.tensor([5.0])).tolist()
        [0.0, 5.0, 0.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_copy(input, dim, index, source, on_fault, finite, out)


def index_copy_(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The in-place form of `index_copy`, with the same arguments and faults. It writes to `input` and returns it.

    A fault that this call raises leaves `input` unchanged.

    Examples:
        >>> x = torch.zeros(3)
        >>> _ = safeops.index_copy_(x, 0, torch.tensor([1]), torch.tensor([5.0]))
        >>> x.tolist()
        [0.0, 5.0, 0.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_copy_(input, dim, index, source, on_fault, finite)


def index_fill(
    input: Tensor,
    dim: int,
    index: Tensor,
    value: Tensor | complex,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Fills one slice for each index, as `torch.index_fill` does.

    Args:
        input: The tensor to start from. It is not changed.
        dim: The dimension that `index` selects in.
        index: A vector of the slices to fill. Negative indices count from the end.
        value: A number, or a tensor with no dimensions.

    Raises:
        OutOfBoundsError: An index is outside `[-input.size(dim), input.size(dim))`.
        NonFiniteError: `value` is a tensor, and is not finite.

    Examples:
        >>> safeops.index_fill(torch.zeros(3), 0, torch.tensor([-1]), 5.0).tolist()
        [0.0, 0.0, 5.0]
    """
    tensor, number = (value, None) if isinstance(value, TENSOR_LIKE) else (None, value)
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_fill(input, dim, index, tensor, number, on_fault, finite)


def index_fill_(
    input: Tensor,
    dim: int,
    index: Tensor,
    value: Tensor | complex,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The in-place form of `index_fill`, with the same arguments and faults. It writes to `input` and returns it.

    A fault that this call raises leaves `input` unchanged.

    Examples:
        >>> x = torch.zeros(3)
        >>> _ = safeops.index_fill_(x, 0, torch.tensor([-1]), 5.0)
        >>> x.tolist()
        [0.0, 0.0, 5.0]
    """
    tensor, number = (value, None) if isinstance(value, TENSOR_LIKE) else (None, value)
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_fill_(input, dim, index, tensor, number, on_fault, finite)
