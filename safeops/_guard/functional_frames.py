"""What `F.embedding` and `F.embedding_bag` did in Python, before the dispatcher saw the call."""

from __future__ import annotations

import sys
from types import FrameType

import torch.nn.functional as F
from torch import Tensor

from safeops import _torch_internals

_LOOKUPS = ("embedding", "embedding_bag")


def _lookup_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("safeops.", "torch.")):
        if frame.f_globals is vars(F) and frame.f_code.co_name in _LOOKUPS:
            return frame
        frame = frame.f_back
    return None


def lookup_under_way() -> str | None:
    frame = _lookup_frame()
    return frame.f_code.co_name if frame else None


def ids_as_passed(ids: Tensor) -> Tensor:
    """Undoes the flattening of a 2-D input to `F.embedding_bag`, which keeps no note of it.

    The input was 2-D if the caller holds a tensor of one row for each bag in the same memory, and
    holds neither the flat ids nor the offsets.
    """
    frame = _lookup_frame()
    if frame is None or frame.f_back is None or ids.dim() != 1 or not ids.numel():
        return ids
    offsets = frame.f_locals.get("offsets")
    if not isinstance(offsets, Tensor) or offsets.dim() != 1 or frame.f_locals["include_last_offset"]:
        return ids
    held = [value for value in list(frame.f_back.f_locals.values()) if type(value) is Tensor]
    if any(tensor is ids or tensor is offsets for tensor in held):
        return ids
    for tensor in (*held, _torch_internals.base_of(ids)):
        is_table = tensor is not None and tensor.dim() == 2 and not tensor.is_nested
        if tensor is not None and is_table and tensor.shape[1] * len(offsets) == len(ids):
            if _torch_internals.shares_storage(tensor, ids):
                return ids.view(len(offsets), -1)
    return ids
