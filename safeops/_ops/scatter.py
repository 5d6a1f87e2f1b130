"""scatter, scatter_add and scatter_reduce, each out of place, in place and with `out=`; and one_hot."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.arguments import TENSOR_LIKE
from safeops._ops.dispatch import eager, traced


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | complex | None = None,
    *,
    value: Tensor | complex | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Writes one element for each index, as `torch.scatter` does.

    Args:
        input: The tensor to start from. It is not changed.
        dim: The dimension that `index` selects in.
        index: The positions to write.
        src: The values to write, or one number.
        value: One number to write, in the place of `src`.
        reduce: `"add"` or `"multiply"` to combine with what is there.

    Raises:
        OutOfBoundsError: An index is outside `[0, input.size(dim))`.
        NonFiniteError: An element of `src` that is written, or a result of `reduce`, is not finite.

    Examples:
        >>> safeops.scatter(torch.zeros(3), 0, torch.tensor([2]), torch.tensor([5.0])).tolist()
        [0.0, 0.0, 5.0]
    """
    if value is None and not isinstance(src, TENSOR_LIKE):
        src, value = None, src
    ops = traced if is_dynamo_compiling() else eager
    return ops.scatter(input, dim, index, src, value, reduce, on_fault, finite, out)


def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | complex | None = None,
    *,
    value: Tensor | complex | None = None,
    reduce: str | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The in-place form of `scatter`, with the same arguments and faults. It writes to `input` and returns it.

    A fault that this call raises leaves `input` unchanged, unless a result overflowed.

    Examples:
        >>> x = torch.zeros(3)
        >>> _ = safeops.scatter_(x, 0, torch.tensor([2]), torch.tensor([5.0]))
        >>> x.tolist()
        [0.0, 0.0, 5.0]
    """
    if value is None and not isinstance(src, TENSOR_LIKE):
        src, value = None, src
    ops = traced if is_dynamo_compiling() else eager
    return ops.scatter_(input, dim, index, src, value, reduce, on_fault, finite)


def scatter_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    *,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Adds one element for each index, as `torch.scatter_add` does.

    Args:
        input: The tensor to start from. It is not changed.
        dim: The dimension that `index` selects in.
        index: The positions to add to.
        src: The values to add.

    Raises:
        OutOfBoundsError: An index is outside `[0, input.size(dim))`.
        NonFiniteError: An addend or a sum is not finite.

    Examples:
        >>> safeops.scatter_add(torch.zeros(3), 0, torch.tensor([2, 2]), torch.ones(2)).tolist()
        [0.0, 0.0, 2.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.scatter_add(input, dim, index, src, on_fault, finite, out)


def scatter_add_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The in-place form of `scatter_add`, with the same arguments and faults. It writes to `input` and returns it.

    A fault that this call raises leaves `input` unchanged, unless a result overflowed.

    Examples:
        >>> x = torch.zeros(3)
        >>> _ = safeops.scatter_add_(x, 0, torch.tensor([2, 2]), torch.ones(2))
        >>> x.tolist()
        [0.0, 0.0, 2.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.scatter_add_(input, dim, index, src, on_fault, finite)


def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces the elements that share an index, as `torch.scatter_reduce` does.

    Args:
        input: The tensor to start from. It is not changed.
        dim: The dimension that `index` selects in.
        index: The position that each element of `src` goes to.
        src: The values to reduce.
        reduce: `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"`.
        include_self: Whether the values of `input` take part.

    Raises:
        OutOfBoundsError: An index is outside `[0, input.size(dim))`.
        NonFiniteError: A term or a result is not finite.

    Examples:
        >>> safeops.scatter_reduce(torch.zeros(3), 0, torch.tensor([2, 2]), torch.tensor([4.0, 7.0]), "amax").tolist()
        [0.0, 0.0, 7.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.scatter_reduce(input, dim, index, src, reduce, include_self, on_fault, finite, out)


def scatter_reduce_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The in-place form of `scatter_reduce`, with the same arguments and faults. It writes to `input` and returns it.

    A fault that this call raises leaves `input` unchanged, unless a result overflowed.

    Examples:
        >>> x = torch.zeros(3)
        >>> _ = safeops.scatter_reduce_(x, 0, torch.tensor([2, 2]), torch.tensor([4.0, 7.0]), "amax")
        >>> x.tolist()
        [0.0, 0.0, 7.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.scatter_reduce_(input, dim, index, src, reduce, include_self, on_fault, finite)


def one_hot(
    input: Tensor, num_classes: int = -1, *, on_fault: OnFault | None = None, finite: Finite | None = None
) -> Tensor:
    """Encodes classes as rows of zeros and a one, as `torch.nn.functional.one_hot` does.

    If the call continues after a fault, a bad class gives a row of zeros.

    Args:
        input: The classes.
        num_classes: How many classes there are. With -1 the call waits for the device to find the largest.

    Raises:
        OutOfBoundsError: A class is outside `[0, num_classes)`.

    Examples:
        >>> safeops.one_hot(torch.tensor([2, 0]), 3).tolist()
        [[0, 0, 1], [1, 0, 0]]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.one_hot(input, num_classes, on_fault, finite)
