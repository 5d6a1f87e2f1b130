"""gather, index_select and take_along_dim."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops import _torch_internals
from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._faults.tracebacks import short_traceback
from safeops._ops import arguments, destination, kernels, linear, subscripts
from safeops._ops.indexing import ADDED, Indexing, at_least_1d, broadcast

_GATHER = Checks("gather", "index", "input")
_INDEX_SELECT = Checks("index_select", "index", "input")
_TAKE_ALONG_DIM = Checks("take_along_dim", "indices", "input")
INDEX = Checks("index", None, "input")
_NAMES = ("input", "index")


@short_traceback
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
    return select(input, index, Indexing(dim), shape, sparse_grad, out, check)


@short_traceback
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
    return select(input, index, Indexing(dim, 0), shape, False, out, check)


@short_traceback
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
    check = _TAKE_ALONG_DIM.under(on_fault, finite)
    arguments.require_tensors(check.op, ("input", "indices"), input, indices)
    if indices.dtype != torch.int64:
        raise RuntimeError(f"take_along_dim(): dtype of indices should be Long but got {indices.dtype}")
    if dim is None:
        return select(input, indices, Indexing(0, 0, span=input.dim() or 1), (indices.numel(),), False, out, check)
    if input.dim() != indices.dim():
        raise RuntimeError(
            "take_along_dim(): input and indices should have the same number of dimensions, but their shapes are "
            f"{list(input.shape)} and {list(indices.shape)}"
        )
    if not input.dim():
        raise IndexError(f"take_along_dim(): Dimension specified as {dim} but tensor has no dimensions")
    dim = arguments.wrap_dim(check.op, dim, input.dim())

    def broadcast_beside(tensor: Tensor, other: Tensor) -> tuple[Tensor, str]:
        sizes = enumerate(tensor.shape)
        return broadcast(tensor, [other.shape[axis] if size == 1 and axis != dim else size for axis, size in sizes])

    (table, table_axes), (index, index_axes) = broadcast_beside(input, indices), broadcast_beside(indices, input)
    if any(axis != dim and size != index.shape[axis] for axis, size in enumerate(table.shape)):
        raise RuntimeError(
            f"take_along_dim(): input {list(input.shape)} and indices {list(indices.shape)} do not broadcast "
            f"apart from dimension {dim}"
        )
    indexing = Indexing(dim, index_axes=index_axes, table_axes=table_axes, wraps=True)
    return select(table, index, indexing, index.shape, False, out, check)


def index(input: Tensor, indices: subscripts.Indices, check: Check) -> Tensor:
    """`input[i, :, j]`, for the guard and for converted modules."""
    flat, indexing, check = subscripts.as_one_index(input, subscripts.validated(check.op, input, indices), check)
    return linear.gather(input, flat, False, indexing, check)


def select(
    table: Tensor,
    index: Tensor,
    indexing: Indexing,
    shape: Sequence[int],
    sparse_grad: bool,
    out: Tensor | None,
    check: Check,
) -> Tensor:
    may_overlap = out is not None and destination.prepare_out(check.op, out, shape, table, table, index)
    if not (table.dim() and index.dim()):
        sparse_grad = sparse_grad and table.dim() > 0  # it could not flow through the view, and would gain nothing
        (table, table_axes), (index, index_axes) = at_least_1d(table), at_least_1d(index)
        indexing = indexing._replace(
            index_axes=index_axes, table_axes=table_axes, dense_axes="" if len(shape) else ADDED
        )

    if out is not None and not may_overlap and destination.is_writable_by_kernel(out, table, index):
        torch.autograd.graph.increment_version(out)
        kernels.gather_into(out.view(indexing.dense_shape(table.shape, index.shape)), table, index, indexing, check)
        return out
    result = linear.gather(table, index, sparse_grad, indexing, check)
    if result.dim() != len(shape) or result.shape != tuple(shape):
        result = _torch_internals.reshape_temporary(result, shape)
    return result if out is None else out.copy_(result)
