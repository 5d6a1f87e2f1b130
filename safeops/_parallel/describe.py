"""Short accounts of the values that replicas take and return."""

from __future__ import annotations

import reprlib

from torch import Tensor

MOST_KEYS = 32  # a larger dict is data, such as a vocabulary


def is_array(value: object) -> bool:
    """NumPy's, or anything like it, which torch hands to each replica whole."""
    return (
        not isinstance(value, (Tensor, type))
        and isinstance(shape := getattr(value, "shape", None), tuple)
        and bool(shape)
    )


def describe(value: object) -> str:
    kind = type(value).__name__
    if isinstance(value, Tensor):
        shape = "nested" if value.is_nested else list(value.shape)
        return f"{str(value.dtype).removeprefix('torch.')} tensor of shape {shape}"
    if is_array(value):
        return f"{kind} of shape {list(value.shape)}"  # type: ignore[attr-defined]
    if value is None or isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, str):
        return reprlib.repr(value)
    if isinstance(value, dict) and len(value) <= MOST_KEYS:
        return f"{kind} with keys {list(value)}"
    return f"{kind} of length {len(value)}" if isinstance(value, (list, tuple, dict, set, range)) else kind
