"""index_put, out of place and in place."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced

_NO_SLICES = 0  # only a subscript can have any


def index_put(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Writes at the positions that several index tensors name, as `torch.index_put` does.

    Args:
        input: The tensor to start from. It is not changed.
        indices: One index tensor for each leading dimension, or masks. Negative indices count from the end.
        values: The values to write, which are broadcast.
        accumulate: Whether to add the values to what is there.

    Raises:
        OutOfBoundsError: An index is outside its dimension. The fault calls the tensor for dimension `d` `indices[d]`.
        NonFiniteError: A value that is written, or a sum, is not finite.

    Examples:
        >>> safeops.index_put(torch.zeros(3), (torch.tensor([0, -1]),), torch.tensor(5.0)).tolist()
        [5.0, 0.0, 5.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_put(input, indices, _NO_SLICES, values, accumulate, on_fault, finite)


def index_put_(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """The in-place form of `index_put`, with the same arguments and faults. It writes to `input` and returns it.

    A fault that this call raises leaves `input` unchanged, unless a result overflowed.

    Examples:
        >>> x = torch.zeros(3)
        >>> _ = safeops.index_put_(x, (torch.tensor([0, -1]),), torch.tensor(5.0))
        >>> x.tolist()
        [5.0, 0.0, 5.0]
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_put_(input, indices, _NO_SLICES, values, accumulate, on_fault, finite)
