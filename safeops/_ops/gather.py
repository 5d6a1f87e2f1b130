"""gather and index_select."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._ops import arguments, destination, kernels, linear
from safeops._ops.indexing import BY_ELEMENT, Indexing

_GATHER = Checks("gather", "index", "input")
_INDEX_SELECT = Checks("index_select", "index", "input")
_NAMES = ("input", "index")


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
    check = _GATHER.under(on_fault, finite)
    arguments.require_tensors("gather", _NAMES, input, index)
    dim = arguments.wrap_dim("gather", dim, input.dim())
    shape = index.shape
    if (error := arguments.element_index_error("gather", index, "input", input, dim)) is not None:
        if index.numel():
            raise error
        index = index.new_empty([0] * (input.dim() or 1), dtype=torch.int64)
    return _select(input, dim, BY_ELEMENT, index, shape, sparse_grad, out, check)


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
    check = _INDEX_SELECT.under(on_fault, finite)
    arguments.require_tensors("index_select", _NAMES, input, index)
    dim = arguments.wrap_dim("index_select", dim, input.dim())
    arguments.require_vector_index("index_select", index)
    shape = list(input.shape)
    if shape:
        shape[dim] = index.numel()
    elif index.numel() != 1:
        raise RuntimeError(f"index_select(): Index to scalar can have only 1 value, got {index.numel()} value(s)")
    return _select(input, dim, 0, index, shape, False, out, check)


def _select(
    input: Tensor,
    dim: int,
    batch_dims: int,
    index: Tensor,
    shape: Sequence[int],
    sparse_grad: bool,
    out: Tensor | None,
    check: Check,
) -> Tensor:
    if out is not None:
        destination.prepare_out(check.op, out, shape, input, input, index)
    table, added_to_table = arguments.at_least_1d(input)
    index, added_to_index = arguments.at_least_1d(index)
    indexing = Indexing(dim, batch_dims, -1, added_to_index, added_to_table, 0 if len(shape) else 1)
    if sparse_grad and added_to_table:
        sparse_grad = False  # a scalar's gradient gains nothing, and could not flow through the view

    if out is not None and destination.is_writable_by_kernel(out, table, index):
        torch.autograd.graph.increment_version(out)
        kernels.gather_into(out.view(indexing.dense_shape(table.shape, index.shape)), table, index, indexing, check)
        return out
    result = linear.gather(table, index, sparse_grad, indexing, check)
    if result.dim() != len(shape) or result.shape != tuple(shape):
        result = result.view(shape)
    return result if out is None else out.copy_(result)
