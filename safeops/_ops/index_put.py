"""index_put. It runs on our scatter kernels: stock's has no index that writes nothing."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._ops import arguments, destination, scan
from safeops._ops.indexing import Indexing, broadcast
from safeops._ops.update import Update, apply, apply_in_place

_INDEX_PUT = Checks("index_put", "indices[0]", "values")
_MASK_DTYPES = (torch.bool, torch.uint8)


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
    return _put(input, indices, values, accumulate, False, _INDEX_PUT.under(on_fault, finite))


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
    return _put(input, indices, values, accumulate, True, _INDEX_PUT.under(on_fault, finite))


def _put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool, in_place: bool, check: Check
) -> Tensor:
    indices, values = _on_the_device(input, indices, values)
    _require_fit(input, indices)
    if values.dtype != input.dtype and not in_place:
        input, values = arguments.promote_under_autocast("cuda", input, values)
    is_one_value = values.dim() <= 1 and values.numel() == 1
    if len(indices) == 1 and indices[0].dtype in _MASK_DTYPES and is_one_value and not accumulate:
        # As in stock, this needs no wait, takes any dtype, and lets a tensor be its own mask.
        result = _masked_fill(input, indices[0].bool(), values.to(input.dtype), check)
        return destination.overwrite(check.op, input, result) if in_place else result
    if values.dtype != input.dtype:
        raise RuntimeError(
            f"index_put(): requires the source and destination dtypes match, got {input.dtype} for the destination "
            f"and {values.dtype} for the source"
        )
    if in_place:
        destination.refuse_overlap(check.op, input, values, *indices)
    if not indices or any(index.dtype in _MASK_DTYPES and not index.dim() for index in indices):
        raise IndexError("index_put(): needs an index, and a mask with no dimensions must stand alone")
    update = _update(input, indices, values, "ordered_sum" if accumulate else "assign", check)
    return apply_in_place(input, update) if in_place else apply(input, update, None)


def _on_the_device(input: Tensor, indices: Sequence[Tensor], values: Tensor) -> tuple[list[Tensor], Tensor]:
    """As in stock, indices and a single value may be on the CPU."""
    if not isinstance(indices, (tuple, list)):
        raise TypeError(f"index_put(): argument 'indices' must be tuple of Tensors, not {type(indices).__name__}")
    arguments.require_tensors("index_put", ("input",), input)
    moved = []
    for name, tensor in [*[("indices", index) for index in indices], ("values", values)]:
        if isinstance(tensor, Tensor) and tensor.is_cpu and (name == "indices" or not tensor.dim()):
            tensor = tensor.to(input.device)
        arguments.require_tensors("index_put", ("input", name), input, tensor)
        moved.append(tensor)
    return moved[:-1], moved[-1]


def _require_fit(input: Tensor, indices: Sequence[Tensor]) -> None:
    dim = 0
    for index in indices:
        if index.dtype not in (*arguments.INDEX_DTYPES, *_MASK_DTYPES):
            raise IndexError(f"index_put(): tensors used as indices must be long, int, byte or bool, not {index.dtype}")
        is_mask = index.dtype in _MASK_DTYPES
        end = dim + (index.dim() if is_mask else 1)
        if end > input.dim():
            raise IndexError(f"index_put(): too many indices for tensor of dimension {input.dim()}")
        if is_mask and index.shape != input.shape[dim:end]:
            raise IndexError(
                f"index_put(): The shape of the mask {list(index.shape)} does not match the shape of the indexed "
                f"tensor {list(input.shape)} from dimension {dim}"
            )
        dim = end


def _masked_fill(input: Tensor, mask: Tensor, value: Tensor, check: Check) -> Tensor:
    if check.finite != "off":
        scan.scan_values(torch.where(mask.any(), value.detach(), 0), check.named(None, "values"))
    value = scan.with_checked_gradient(value, check).reshape(())
    return torch.where(mask.reshape(mask.shape + (1,) * (input.dim() - mask.dim())), value, input)


def _update(input: Tensor, indices: Sequence[Tensor], values: Tensor, action: str, check: Check) -> Update:
    if len(indices) == 1 and indices[0].dtype not in _MASK_DTYPES:
        index, indexing = indices[0], Indexing(0, 0, wraps=True)
    else:
        index, span = _flat_index(input, indices, check)
        indexing, check = Indexing(0, 0, span=span), check.named(None, "values")

    shape = indexing.dense_shape(input.shape, index.shape)
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise RuntimeError(
            f"index_put(): shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing "
            f"result of shape {list(shape)}"
        )
    source, axes = broadcast(values, shape)
    return Update(index, source, action, 1, indexing._replace(dense_axes=axes), check)


def _flat_index(input: Tensor, indices: Sequence[Tensor], check: Check) -> tuple[Tensor, int]:
    """One index through all the indexed dimensions, -1 where any part is bad, and how many those are."""
    parts: list[Tensor] = []
    for index in indices:
        dim = len(parts)
        if index.dtype in _MASK_DTYPES:
            parts += index.nonzero().unbind(1)
        else:
            named = check.named(f"indices[{dim}]", None)
            parts.append(scan.sanitized(index, input.shape[dim], Indexing(dim, wraps=True), named))
    flat = parts[0]
    try:
        for dim in range(1, len(parts)):
            flat = torch.where((flat | parts[dim]) < 0, -1, flat * input.shape[dim] + parts[dim])
    except RuntimeError as error:
        if "must match the size" not in str(error):
            raise
        shapes = ", ".join(str(list(part.shape)) for part in parts)
        raise IndexError(
            f"index_put(): shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    return flat, len(parts)
