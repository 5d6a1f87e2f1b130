"""index_put. It runs on our scatter kernels: stock's has no index that writes nothing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._faults.tracebacks import short_traceback
from safeops._ops import arguments, destination, scan, subscripts
from safeops._ops.indexing import broadcast
from safeops._ops.update import Update, apply, apply_in_place

_INDEX_PUT = Checks("index_put", "indices[0]", "values")


@short_traceback
def index_put(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.index_put`, checking each index of each index tensor, and each value that it writes."""
    return put(input, _without_none(indices), values, accumulate, False, _INDEX_PUT.under(on_fault, finite))


@short_traceback
def index_put_(
    input: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`input.index_put_`. A fault that is raised on the spot leaves `input` unchanged, an overflow aside."""
    return put(input, _without_none(indices), values, accumulate, True, _INDEX_PUT.under(on_fault, finite))


def _without_none(indices: Sequence[Tensor]) -> Sequence[Tensor]:
    """Stock takes None only from a subscript."""
    if not isinstance(indices, (tuple, list)) or any(index is None for index in indices):
        raise TypeError(f"index_put(): argument 'indices' must be tuple of Tensors, not {type(indices).__name__}")
    return indices


def put(
    input: Tensor, indices: subscripts.Indices, values: Tensor, accumulate: bool, in_place: bool, check: Check
) -> Tensor:
    indices = subscripts.validated(check.op, input, indices)
    values = subscripts.beside(check.op, input, "values", values, may_move=getattr(values, "ndim", None) == 0)
    tensors = [index for index in indices if index is not None]
    if values.dtype != input.dtype and not in_place:
        input, values = arguments.promote_under_autocast("cuda", input, values)
    is_one_value = values.dim() <= 1 and values.numel() == 1
    if len(indices) == len(tensors) == 1 and subscripts.is_mask(tensors[0]) and is_one_value and not accumulate:
        # As in stock, this needs no wait, takes any dtype, and lets a tensor be its own mask.
        result = _masked_fill(input, tensors[0].bool(), values.to(input.dtype), check)
        return destination.overwrite(check.op, input, result) if in_place else result
    if values.dtype != input.dtype:
        raise RuntimeError(
            f"index_put(): requires the source and destination dtypes match, got {input.dtype} for the destination "
            f"and {values.dtype} for the source"
        )
    if in_place:
        destination.refuse_overlap(check.op, input, values, *tensors)
    update = _update(input, indices, values, "ordered_sum" if accumulate else "assign", check)
    return apply_in_place(input, update) if in_place else apply(input, update, None)


def _masked_fill(input: Tensor, mask: Tensor, value: Tensor, check: Check) -> Tensor:
    if check.value_name and check.finite != "off":
        scan.scan_values(torch.where(mask.any(), value.detach(), 0), check.named(None, check.value_name))
    value = scan.with_checked_gradient(value, check).reshape(())
    return torch.where(mask.reshape(mask.shape + (1,) * (input.dim() - mask.dim())), value, input)


def _update(input: Tensor, indices: subscripts.Indices, values: Tensor, action: str, check: Check) -> Update:
    index, indexing, check = subscripts.as_one_index(input, indices, check)
    shape = indexing.dense_shape(input.shape, index.shape)
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise RuntimeError(
            f"index_put(): shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing "
            f"result of shape {list(shape)}"
        )
    source, axes = broadcast(values, shape)
    return Update(index, source, action, 1, indexing._replace(dense_axes=axes), check)
