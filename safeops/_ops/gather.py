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
    """`torch.gather`, checking each index and each value that it reads."""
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
    """`torch.index_select`, checking each index and each value that it reads."""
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
    """`torch.take_along_dim`, checking each index and each value that it reads."""
    ops = traced if is_dynamo_compiling() else eager
    return ops.take_along_dim(input, indices, dim, on_fault, finite, out)
