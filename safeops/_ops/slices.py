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
    """`torch.index_add`, checking each index, each addend and each sum."""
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
    """`input.index_add_`. A fault that is raised on the spot leaves `input` unchanged, an overflow aside."""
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
    """`torch.index_copy`, checking each index and each element of `source`."""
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
    """`input.index_copy_`. A fault that is raised on the spot leaves `input` unchanged."""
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
    """`torch.index_fill`, checking each index, and `value` if it is a tensor."""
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
    """`input.index_fill_`. A fault that is raised on the spot leaves `input` unchanged."""
    tensor, number = (value, None) if isinstance(value, TENSOR_LIKE) else (None, value)
    ops = traced if is_dynamo_compiling() else eager
    return ops.index_fill_(input, dim, index, tensor, number, on_fault, finite)
