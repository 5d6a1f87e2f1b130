"""index_add, index_copy and index_fill, each out of place and in place."""

from __future__ import annotations

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._faults.tracebacks import short_traceback
from safeops._ops import arguments, destination, kernels, linear, scan
from safeops._ops.indexing import Indexing, at_least_1d
from safeops._ops.update import Update, apply, apply_in_place

_INDEX_ADD = Checks("index_add", "index", "source")
_INDEX_COPY = Checks("index_copy", "index", "source")
_INDEX_FILL = Checks("index_fill", "index", None)
_NAMES = ("input", "index", "source")


@short_traceback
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
    return apply(input, _add(input, dim, index, source, alpha, _INDEX_ADD.under(on_fault, finite)), out)


@short_traceback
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
    return apply_in_place(input, _add(input, dim, index, source, alpha, _INDEX_ADD.under(on_fault, finite)))


@short_traceback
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
    arguments.require_tensors("index_copy", _NAMES, input, index, source)
    if input.dtype != source.dtype and out is None:
        input, source = arguments.promote_under_autocast("cpu", input, source)
    return apply(input, _copy(input, dim, index, source, _INDEX_COPY.under(on_fault, finite)), out)


@short_traceback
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
    return apply_in_place(input, _copy(input, dim, index, source, _INDEX_COPY.under(on_fault, finite)))


@short_traceback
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
    check = _INDEX_FILL.under(on_fault, finite)
    if isinstance(value, Tensor):
        return _filled_with_tensor(input, dim, index, value, check)
    return apply(input, _fill(input, dim, index, value, check), None)


@short_traceback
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
    check = _INDEX_FILL.under(on_fault, finite)
    if isinstance(value, Tensor):
        return destination.overwrite(check.op, input, _filled_with_tensor(input, dim, index, value, check), index)
    return apply_in_place(input, _fill(input, dim, index, value, check))


def _add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: object, check: Check) -> Update:
    dim = _common_rules(check.op, input, dim, index, source)
    if not source.dim() and index.numel() != 1:
        raise IndexError(f"index_add(): a source with no dimensions takes one index, but got {index.numel()}")
    if input.dim() != source.dim() or _slice_shape(input, dim) != _slice_shape(source, dim):
        raise RuntimeError(
            "index_add(): source tensor shape must match self tensor shape, excluding the specified dimension. "
            f"Got self.shape = {list(input.shape)} source.shape = {list(source.shape)}"
        )
    if source.dim() and source.shape[dim] != index.numel():
        raise RuntimeError(_count_mismatch(check.op, index, source, dim))
    return _update(input, dim, index, source, "sum", arguments.as_scalar(check.op, "alpha", alpha), check)


def _copy(input: Tensor, dim: int, index: Tensor, source: Tensor, check: Check) -> Update:
    dim = _common_rules(check.op, input, dim, index, source)
    if index.dtype != torch.int64:
        raise RuntimeError(f"index_copy(): Expected a long tensor for index, but got {index.dtype}")
    shapes = f"self has shape {list(input.shape)} and source {list(source.shape)}"
    if input.dim() and source.dim() and input.dim() != source.dim():
        raise IndexError(
            f"index_copy(): When source and destination are not scalars, their dimensionality must match; {shapes}"
        )
    if _slice_shape(input, dim) != _slice_shape(source, dim):
        raise RuntimeError(f"index_copy(): Source/destination tensor must have same slice shapes; {shapes}")
    if (source.shape or (1,))[dim] != index.numel():
        raise IndexError(_count_mismatch(check.op, index, source, dim))
    return _update(input, dim, index, source, "assign", 1, check)


def _fill(input: Tensor, dim: int, index: Tensor, value: object, check: Check) -> Update:
    dim = _fill_rules(input, dim, index)
    shape = list(input.shape or (1,))
    shape[dim] = index.numel()
    source = kernels.scalar_tensor(arguments.as_scalar(check.op, "value", value), input.dtype, input.device)
    return _update(input, dim, index, source.expand(shape), "assign", 1, check, wraps=True)


def _filled_with_tensor(input: Tensor, dim: int, index: Tensor, value: Tensor, check: Check) -> Tensor:
    """Through a mask, so that a repeated index does not count twice in the gradient of `value`."""
    dim = _fill_rules(input, dim, index)
    if value.dim():
        raise RuntimeError(
            f"index_fill(): only supports a 0-dimensional value tensor, but got shape {list(value.shape)}"
        )
    if value.is_complex() and not input.is_complex():
        raise RuntimeError("index_fill(): Converting complex Scalar to non-complex type is not supported")
    mask_shape = [size if axis == dim else 1 for axis, size in enumerate(input.shape or (1,))]
    blank = torch.zeros(mask_shape, dtype=torch.bool, device=input.device)
    is_filled = linear.scatter(blank, *_fill(blank, dim, index, True, check))
    value = value.to(input.device, input.dtype)
    if index.numel():
        scan.scan_values(value, check.named(None, "value"))
    return torch.where(is_filled if input.dim() else is_filled[0], scan.with_checked_gradient(value, check), input)


def _common_rules(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> int:
    arguments.require_tensors(op, _NAMES, input, index, source)
    dim = arguments.wrap_dim(op, dim, input.dim())
    arguments.require_vector_index(op, index)
    if source.dtype != input.dtype:
        raise RuntimeError(f"{op}(): self ({input.dtype}) and source ({source.dtype}) must have the same scalar type")
    return dim


def _fill_rules(input: Tensor, dim: int, index: Tensor) -> int:
    arguments.require_tensors("index_fill", _NAMES[:2], input, index)
    if index.dtype != torch.int64:
        raise IndexError(f"index_fill(): Expected dtype int64 for index, but got {index.dtype}")
    if index.dim() > 1:
        raise RuntimeError(f"index_fill(): Index has to be a vector/scalar, but has shape {list(index.shape)}")
    return arguments.wrap_dim("index_fill", dim, input.dim())


def _slice_shape(tensor: Tensor, dim: int) -> list[int]:
    return [size for axis, size in enumerate(tensor.shape) if axis != dim]


def _count_mismatch(op: str, index: Tensor, source: Tensor, dim: int) -> str:
    return (
        f"{op}(): Number of indices ({index.numel()}) should be equal to source.size(dim), but source has shape "
        f"{list(source.shape)} and dim is {dim}"
    )


def _update(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    action: str,
    alpha: complex,
    check: Check,
    wraps: bool = False,
) -> Update:
    (index, index_axes), (source, source_axes) = at_least_1d(index), at_least_1d(source)
    indexing = Indexing(dim, 0, -1, index_axes, at_least_1d(input)[1], source_axes, wraps)
    return Update(index, source, action, alpha, indexing, check)
