"""What the guard's rules must ask of Python: see `interpreter` in csrc/torch/spec.h."""

from __future__ import annotations

import sys
from types import FrameType

import torch.nn.functional as F
from torch import Tensor

from safeops import _torch_internals

_LOOKUPS = ("embedding", "embedding_bag")

without_transforms = _torch_internals.hidden_from_dynamo(_torch_internals.without_transforms)


def _lookup_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("safeops.", "torch.")):
        if frame.f_globals is vars(F) and frame.f_code.co_name in _LOOKUPS:
            return frame
        frame = frame.f_back
    return None


@_torch_internals.hidden_from_dynamo
def index_into_shards(index: Tensor, table: Tensor, dim: int) -> Tensor | None:
    return _torch_internals.local_part(index) if _torch_internals.is_sharded(table, dim) else None


@_torch_internals.hidden_from_dynamo
def running_lookup(ids: Tensor) -> tuple[str | None, Tensor]:
    """What `F.embedding` and `F.embedding_bag` did in Python, before the dispatcher saw the call."""
    frame = _lookup_frame()
    with _torch_internals.no_torch_function():
        return (frame.f_code.co_name, _ids_as_passed(ids, frame)) if frame else (None, ids)


def _ids_as_passed(ids: Tensor, frame: FrameType) -> Tensor:
    """Undoes the flattening of a 2-D input to `F.embedding_bag`, which keeps no note of it.

    The input was 2-D if the caller holds a tensor of one row for each bag in the same memory, and
    holds neither the flat ids nor the offsets.
    """
    if frame.f_back is None or ids.dim() != 1 or not ids.numel():
        return ids
    offsets = frame.f_locals.get("offsets")
    if not isinstance(offsets, Tensor) or offsets.dim() != 1 or frame.f_locals["include_last_offset"]:
        return ids
    held = _tensors_in(frame.f_back)
    if any(tensor is ids or tensor is offsets for tensor in held):
        return ids
    base = _torch_internals.base_of(ids)
    tables = [tensor for tensor in (held if base is None else [base, *held]) if tensor.dim() == 2]
    is_flattened = any(
        table.shape[1] * len(offsets) == len(ids) and _torch_internals.shares_storage(table, ids) for table in tables
    )
    return ids.view(len(offsets), -1) if is_flattened else ids


def _tensors_in(frame: FrameType) -> list[Tensor]:
    """Its variables, and its `*args`."""
    variables = list(frame.f_locals.values())
    variables += [item for value in variables if type(value) is tuple and len(value) < 16 for item in value]
    return [value for value in variables if _torch_internals.is_ordinary(value)]
