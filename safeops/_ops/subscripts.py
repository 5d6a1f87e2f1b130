"""The index tensors of `x[i, :, j]`, as one index that our kernels take."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from safeops._faults.settings import Check
from safeops._ops import arguments, scan
from safeops._ops.indexing import Indexing

Indices = Sequence[Tensor | None]  # None takes a whole dimension


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def split_key(input: Tensor, key: object) -> tuple[tuple[object, ...], Indices]:
    """`input[key]` as a view and the integer tensors to apply to it. None are given for any other kind of key."""
    parts = key if isinstance(key, tuple) else (key,)
    explicit = len([part for part in parts if part is not None and part is not Ellipsis])
    view: list[object] = []
    indices: list[Tensor | None] = []
    for part in parts:
        if isinstance(part, Tensor) and part.dtype in arguments.INDEX_DTYPES and part.dim():
            view.append(slice(None))
            indices.append(part)
        elif part is None or part is Ellipsis or isinstance(part, slice) or type(part) is int:
            view.append(part)
            indices += [None] * (input.dim() - explicit if part is Ellipsis else 0 if type(part) is int else 1)
        else:
            return (), ()
    return (tuple(view), indices) if any(index is not None for index in indices) else ((), ())


def with_dims(indices: Indices) -> Iterator[tuple[int, Tensor]]:
    """Each tensor, and the first dimension that it selects in."""
    dim = 0
    for index in indices:
        if index is not None:
            yield dim, index
        dim += index.dim() if index is not None and is_mask(index) else 1


def beside(op: str, input: Tensor, name: str, tensor: Tensor, may_move: bool = True) -> Tensor:
    """As in stock, indices and a single value may be on the CPU."""
    if may_move and isinstance(tensor, Tensor) and tensor.is_cpu:
        tensor = tensor.to(input.device)
    arguments.require_tensors(op, ("input", name), input, tensor)
    return tensor


def validated(op: str, input: Tensor, indices: Indices) -> Indices:
    arguments.require_tensors(op, ("input",), input)
    indices = [None if index is None else beside(op, input, "indices", index) for index in indices]
    for dim, index in with_dims(indices):
        if not is_mask(index) and index.dtype not in arguments.INDEX_DTYPES:
            raise IndexError(f"{op}(): tensors used as indices must be long, int, byte or bool, not {index.dtype}")
        end = dim + (index.dim() if is_mask(index) else 1)
        if end > input.dim():
            raise IndexError(f"{op}(): too many indices for tensor of dimension {input.dim()}")
        if is_mask(index) and index.shape != input.shape[dim:end]:
            raise IndexError(
                f"{op}(): The shape of the mask {list(index.shape)} does not match the shape of the indexed "
                f"tensor {list(input.shape)} from dimension {dim}"
            )
    return indices


def as_one_index(input: Tensor, indices: Indices, check: Check) -> tuple[Tensor, Indexing, Check]:
    """The index, how it addresses `input`, and what is left for the kernel to check."""
    placed = list(with_dims(indices))
    if not placed or any(is_mask(index) and not index.dim() for _, index in placed):
        raise IndexError(f"{check.op}(): needs an index, and a mask with no dimensions must stand alone")
    first, only = placed[0]
    if len(placed) == 1 and not is_mask(only):
        return only, Indexing(first, 0, wraps=True), check.named(f"indices[{first}]", check.value_name)

    parts: dict[int, Tensor] = {}
    for dim, index in placed:
        if is_mask(index):
            parts.update(enumerate(index.nonzero().unbind(1), dim))
        else:
            named = check.named(f"indices[{dim}]", None)
            parts[dim] = scan.sanitized(index, input.shape[dim], Indexing(dim, wraps=True), named)
    last = max(parts)
    if len(parts) <= last - first:
        first, parts = 0, _with_gaps_filled(input, parts, last)
    return (
        _flattened(check.op, input, parts),
        Indexing(first, 0, span=len(parts)),
        check.named(None, check.value_name),
    )


def _with_gaps_filled(input: Tensor, parts: dict[int, Tensor], last: int) -> dict[int, Tensor]:
    """Indices that a slice separates put their dimensions first, and the slices' after them."""
    gaps = [dim for dim in range(last) if dim not in parts]
    filled = {dim: part[(..., *[None] * len(gaps))] for dim, part in parts.items()}
    for after, dim in enumerate(reversed(gaps)):
        filled[dim] = torch.arange(input.shape[dim], device=input.device)[(..., *[None] * after)]
    return filled


def _flattened(op: str, input: Tensor, parts: dict[int, Tensor]) -> Tensor:
    """One index through all the indexed dimensions: negative where any part is bad."""
    first, *later = sorted(parts)
    flat = parts[first]
    try:
        for dim in later:
            flat = torch.where(parts[dim] < 0, -1, flat * input.shape[dim] + parts[dim])  # a negative stays so
    except RuntimeError as error:
        if "must match the size" not in str(error):
            raise
        shapes = ", ".join(str(list(part.shape)) for part in parts.values())
        raise IndexError(
            f"{op}(): shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    return flat
