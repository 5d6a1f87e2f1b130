"""Jagged tensors and DTensors, which only Python can take apart. Each function is given the op for dense tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeops._torch_internals import is_dtensor

_Op = Callable[..., Any]


def extended(name: str, dense: _Op) -> _Op:
    extension = _EXTENSIONS.get(name)
    if extension is None:
        return dense
    return lambda *values: extension(dense, *values)


def _is_nested(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def _embedding(dense: _Op, input: Any, weight: Tensor, *rest: Any) -> Tensor:
    if _is_nested(input) and input.layout == torch.jagged:
        values = _embedding(dense, input.values(), weight, *rest)
        return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths())
    if is_dtensor(weight) or is_dtensor(input):
        from safeops._ops import sharded  # importing DTensor takes a second

        padding_idx, max_norm, _, *options = rest
        return sharded.embedding(input, weight, padding_idx, max_norm, *options)
    return dense(input, weight, *rest)  # type: ignore[no-any-return]


def _embedding_bag(dense: _Op, input: Any, weight: Tensor, offsets: Tensor | None, *rest: Any) -> Tensor:
    *options, scales, include_last_offset, padding_idx, on_fault, finite = rest
    if _is_nested(input):
        input, offsets, include_last_offset = input.values().reshape(-1), input.offsets(), True
        scales = None if scales is None else scales.values().reshape(-1)
    return dense(input, weight, offsets, *options, scales, include_last_offset, padding_idx, on_fault, finite)  # type: ignore[no-any-return]


def _check_finite(dense: _Op, t: Any, name: str, *options: str | None) -> None:
    dense(*((t.values(), f"{name}.values()") if _is_nested(t) else (t, name)), *options)


_EXTENSIONS: dict[str, _Op] = {"embedding": _embedding, "embedding_bag": _embedding_bag, "check_finite": _check_finite}
