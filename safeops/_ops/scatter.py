"""scatter, scatter_add and index_add, each out of place, in place and with `out=`."""

from __future__ import annotations

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._ops import arguments, kernels
from safeops._ops.indexing import BY_ELEMENT, Indexing
from safeops._ops.update import Update, apply, apply_in_place

_SCATTER = Checks("scatter", "index", "src")
_SCATTER_ADD = Checks("scatter_add", "index", "src")
_INDEX_ADD = Checks("index_add", "index", "source")
_LEGACY_REDUCTIONS = {None: "assign", "add": "sum", "multiply": "product"}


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
    return apply(input, _scatter(input, dim, index, src, value, reduce, _SCATTER.under(on_fault, finite)), out)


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
    return apply_in_place(input, _scatter(input, dim, index, src, value, reduce, _SCATTER.under(on_fault, finite)))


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
    check = _SCATTER_ADD.under(on_fault, finite)
    arguments.require_tensors("scatter_add", ("input", "index", "src"), input, index, src)
    if input.dtype != src.dtype and out is None:
        input, src = arguments.promote_under_autocast(input, src)
    return apply(input, _by_element(input, dim, index, src, "sum", check), out)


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
    check = _SCATTER_ADD.under(on_fault, finite)
    arguments.require_tensors("scatter_add", ("input", "index", "src"), input, index, src)
    return apply_in_place(input, _by_element(input, dim, index, src, "sum", check))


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
    return apply(input, _by_slice(input, dim, index, source, alpha, _INDEX_ADD.under(on_fault, finite)), out)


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
    return apply_in_place(input, _by_slice(input, dim, index, source, alpha, _INDEX_ADD.under(on_fault, finite)))


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: object, value: object, reduce: str | None, check: Check
) -> Update:
    if (src is None) == (value is None):
        raise TypeError("scatter() takes exactly one of 'src' and 'value'")
    if reduce not in _LEGACY_REDUCTIONS:
        raise RuntimeError(f"scatter(): reduce argument must be either add or multiply, but got {reduce!r}")
    if isinstance(src, Tensor):
        arguments.require_tensors("scatter", ("input", "index", "src"), input, index, src)
        return _by_element(input, dim, index, src, _LEGACY_REDUCTIONS[reduce], check)
    arguments.require_tensors("scatter", ("input", "index"), input, index)
    scalar = arguments.as_scalar("scatter", "value", value if src is None else src)
    filled = kernels.scalar_tensor(scalar, input.dtype, input.device).expand(index.shape)
    return _by_element(input, dim, index, filled, _LEGACY_REDUCTIONS[reduce], check.without_values())


def _by_element(input: Tensor, dim: int, index: Tensor, src: Tensor, action: str, check: Check) -> Update:
    op = check.op
    dim = arguments.wrap_dim(op, dim, input.dim())
    if src.dtype != input.dtype:
        raise RuntimeError(
            f"{op}(): Expected self.dtype to be equal to src.dtype, but got {input.dtype} and {src.dtype}"
        )
    error = arguments.element_index_error(op, index, "self", input, dim)
    if error is None:
        error = arguments.element_index_error(op, index, "src", src, None)
    if error is not None:
        if index.numel():
            raise error
        index = index.new_empty([0] * (input.dim() or 1), dtype=torch.int64)
        src = src.reshape(-1)[:0].view(index.shape)
    index, added_to_index = arguments.at_least_1d(index)
    src, added_to_src = arguments.at_least_1d(src)
    indexing = Indexing(dim, BY_ELEMENT, -1, added_to_index, 0 if input.dim() else 1, added_to_src)
    return Update(index, src, action, 1, indexing, check)


def _by_slice(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: object, check: Check) -> Update:
    op = check.op
    arguments.require_tensors(op, ("input", "index", "source"), input, index, source)
    dim = arguments.wrap_dim(op, dim, input.dim())
    arguments.require_vector_index(op, index)
    if source.dtype != input.dtype:
        raise RuntimeError(f"{op}(): self ({input.dtype}) and source ({source.dtype}) must have the same scalar type")
    shape, source_shape = input.shape, source.shape
    if not source_shape and index.numel() != 1:
        raise IndexError(f"{op}(): a source with no dimensions takes one index, but got {index.numel()}")
    if len(shape) != len(source_shape) or (shape[:dim], shape[dim + 1 :]) != (
        source_shape[:dim],
        source_shape[dim + 1 :],
    ):
        raise RuntimeError(
            f"{op}(): source tensor shape must match self tensor shape, excluding the specified dimension. "
            f"Got self.shape = {list(shape)} source.shape = {list(source_shape)}"
        )
    if source_shape and source_shape[dim] != index.numel():
        raise RuntimeError(
            f"{op}(): Number of indices ({index.numel()}) should be equal to source.size(dim): ({source_shape[dim]}), "
            f"for dim: {dim}"
        )
    index, added_to_index = arguments.at_least_1d(index)
    source, added = arguments.at_least_1d(source)
    indexing = Indexing(dim, 0, -1, added_to_index, added, added)
    return Update(index, source, "sum", arguments.as_scalar(op, "alpha", alpha), indexing, check)
