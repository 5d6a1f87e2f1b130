"""Reductions along the last dimension of an index. torch-scatter needs it sorted, and these do not."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces the slices of `src` that share an index, along the last dimension of `index`.

    Args:
        src: The values.
        index: The segment of each slice. It need not be sorted.
        out: A tensor to reduce into, in place. Its values take part, as in `scatter`.
        dim_size: The number of segments. Without it or `out`, the call waits for the device to find the largest index.
        reduce: `"sum"` or `"add"`, `"mean"`, `"min"` or `"max"`.

    Raises:
        OutOfBoundsError: An index is negative, or not less than the number of segments.
        NonFiniteError: A value of `src` or a result is not finite.

    Examples:
        >>> from safeops.torch_scatter import segment_coo
        >>> segment_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]), reduce="mean")
        tensor([2., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_coo(src, index, dim_size, reduce, on_fault, finite, out)


def segment_sum_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Returns the sum of each segment. It has the arguments and faults of `segment_coo`.

    Examples:
        >>> from safeops.torch_scatter import segment_sum_coo
        >>> segment_sum_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([4., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_sum_coo(src, index, dim_size, on_fault, finite, out)


def segment_add_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Another name for `segment_sum_coo`.

    Examples:
        >>> from safeops.torch_scatter import segment_add_coo
        >>> segment_add_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([4., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_add_coo(src, index, dim_size, on_fault, finite, out)


def segment_mean_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Returns the mean of each segment, rounded down for integers.

    An empty segment gives 0. It has the arguments and faults of `segment_coo`.

    Examples:
        >>> from safeops.torch_scatter import segment_mean_coo
        >>> segment_mean_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([2., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_mean_coo(src, index, dim_size, on_fault, finite, out)


def segment_min_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the minimum of each segment, and its position in `src`.

    An empty segment gives 0, and the length of `src` as its position. It has the arguments and faults of `segment_coo`.

    Examples:
        >>> from safeops.torch_scatter import segment_min_coo
        >>> segment_min_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        (tensor([1., 5.]), tensor([0, 2]))
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_min_coo(src, index, dim_size, on_fault, finite, out)  # type: ignore[return-value]


def segment_max_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the maximum of each segment, and its position in `src`.

    An empty segment gives 0, and the length of `src` as its position. It has the arguments and faults of `segment_coo`.

    Examples:
        >>> from safeops.torch_scatter import segment_max_coo
        >>> segment_max_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        (tensor([3., 5.]), tensor([1, 2]))
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_max_coo(src, index, dim_size, on_fault, finite, out)  # type: ignore[return-value]


def gather_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Returns the slice of `src` that each index names, along the last dimension of `index`.

    Args:
        src: One slice for each segment.
        index: The segment of each slice of the result.
        out: A tensor to write the result to.

    Raises:
        OutOfBoundsError: An index is outside `src`.
        NonFiniteError: A value that is read is a NaN or an infinity.

    Examples:
        >>> from safeops.torch_scatter import gather_coo
        >>> gather_coo(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 0, 1]))
        tensor([1., 1., 3.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.gather_coo(src, index, on_fault, finite, out)
