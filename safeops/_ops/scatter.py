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
    """`torch.scatter`, checking each index and each element of `src` that it writes."""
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
    """`input.scatter_`. A fault that is raised on the spot leaves `input` unchanged."""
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
    """`torch.scatter_add`, checking each index, each addend and each sum."""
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
    """`input.scatter_add_`. A fault that is raised on the spot leaves `input` unchanged, an overflow aside."""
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
    """`torch.scatter_reduce`, checking each index, each term and each result."""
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
    """`input.scatter_reduce_`. A fault that is raised on the spot leaves `input` unchanged, an overflow aside."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.scatter_reduce_(input, dim, index, src, reduce, include_self, on_fault, finite)


def one_hot(
    input: Tensor, num_classes: int = -1, *, on_fault: OnFault | None = None, finite: Finite | None = None
) -> Tensor:
    """`torch.nn.functional.one_hot`, checking each class. Past a fault, a bad one gives a row of zeros."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.one_hot(input, num_classes, on_fault, finite)
