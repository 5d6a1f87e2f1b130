"""Reductions along the last dimension of a CSR pointer: segment `i` is `indptr[i]:indptr[i + 1]`."""

from __future__ import annotations

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced


def segment_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    reduce: str = "sum",
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Reduces consecutive slices of `src`, along the last dimension of `indptr`.

    Args:
        src: The values.
        indptr: The boundaries: segment `i` is `indptr[i]:indptr[i + 1]`.
        out: A tensor to overwrite with the result.
        reduce: `"sum"` or `"add"`, `"mean"`, `"min"` or `"max"`.

    Raises:
        InvalidValueError: `indptr` decreases, or points outside `src`.
        NonFiniteError: A value of `src` or a result is not finite.

    Examples:
        >>> from safeops.torch_scatter import segment_csr
        >>> segment_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3]), reduce="mean")
        tensor([2., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_csr(src, indptr, reduce, on_fault, finite, out)


def segment_sum_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Returns the sum of each segment. It has the arguments and faults of `segment_csr`.

    Examples:
        >>> from safeops.torch_scatter import segment_sum_csr
        >>> segment_sum_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3]))
        tensor([4., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_sum_csr(src, indptr, on_fault, finite, out)


def segment_add_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Another name for `segment_sum_csr`.

    Examples:
        >>> from safeops.torch_scatter import segment_add_csr
        >>> segment_add_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3]))
        tensor([4., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_add_csr(src, indptr, on_fault, finite, out)


def segment_mean_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Returns the mean of each segment, rounded down for integers.

    An empty segment gives 0. It has the arguments and faults of `segment_csr`.

    Examples:
        >>> from safeops.torch_scatter import segment_mean_csr
        >>> segment_mean_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3]))
        tensor([2., 5.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_mean_csr(src, indptr, on_fault, finite, out)


def segment_min_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the minimum of each segment, and its position in `src`.

    An empty segment gives 0, and the length of `src` as its position. It has the arguments and faults of `segment_csr`.

    Examples:
        >>> from safeops.torch_scatter import segment_min_csr
        >>> segment_min_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3]))
        (tensor([1., 5.]), tensor([0, 2]))
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_min_csr(src, indptr, on_fault, finite, out)  # type: ignore[return-value]


def segment_max_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the maximum of each segment, and its position in `src`.

    An empty segment gives 0, and the length of `src` as its position. It has the arguments and faults of `segment_csr`.

    Examples:
        >>> from safeops.torch_scatter import segment_max_csr
        >>> segment_max_csr(torch.tensor([1.0, 3.0, 5.0]), torch.tensor([0, 2, 3]))
        (tensor([3., 5.]), tensor([1, 2]))
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.segment_max_csr(src, indptr, on_fault, finite, out)  # type: ignore[return-value]


def gather_csr(
    src: Tensor,
    indptr: Tensor,
    out: Tensor | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """Repeats each slice of `src` through its segment.

    Args:
        src: One slice for each segment.
        indptr: The boundaries: segment `i` is `indptr[i]:indptr[i + 1]` of the result.
        out: A tensor to write the result to. Without it, the call waits for the device to learn the length.

    Raises:
        InvalidValueError: `indptr` decreases, or points outside the result.
        NonFiniteError: A value that is read is a NaN or an infinity.

    Examples:
        >>> from safeops.torch_scatter import gather_csr
        >>> gather_csr(torch.tensor([1.0, 3.0]), torch.tensor([0, 2, 3]))
        tensor([1., 1., 3.])
    """
    ops = traced if is_dynamo_compiling() else eager
    return ops.gather_csr(src, indptr, None, on_fault, finite, out)
