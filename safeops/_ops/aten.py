"""Stock's other spellings of a lookup, for the guard and for converted modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safeops._faults.settings import Finite, OnFault
from safeops._ops.dispatch import eager, traced
from safeops._ops.embedding import embedding

INDEX_DTYPES = (torch.int64, torch.int32)
Indices = Sequence[Tensor | None]  # None takes a whole dimension


def aten_embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    **options: Any,
) -> Tensor:
    """`torch.embedding`."""
    padding_row = padding_idx if 0 <= padding_idx < len(weight) else None
    return embedding(indices, weight, padding_row, None, 2.0, scale_grad_by_freq, sparse, **options)


def subscript(input: Tensor, key: Any, on_fault: OnFault | None, finite: Finite | None) -> Tensor:
    """`input[key]`, checked if the key holds tensors of integers, and nothing but those, integers and slices."""
    view, indices = _split_key(input, key)
    if not indices:
        return input[key]
    ops = traced if is_dynamo_compiling() else eager
    return ops.index(input[view], *tensors_and_slices(indices), on_fault, finite)


def tensors_and_slices(indices: Indices) -> tuple[list[Tensor], int]:
    """As the ops take them: each None becomes one bit."""
    slices = [1 << at for at, index in enumerate(indices) if index is None]
    return [index for index in indices if index is not None], sum(slices)


def _split_key(input: Tensor, key: object) -> tuple[Any, Indices]:
    """`input[key]` as a view and the integer tensors to apply to it. None are given for any other kind of key."""
    parts = key if isinstance(key, tuple) else (key,)
    explicit = len([part for part in parts if part is not None and part is not Ellipsis])
    view: list[object] = []
    indices: list[Tensor | None] = []
    for part in parts:
        if isinstance(part, Tensor) and part.dtype in INDEX_DTYPES and part.dim():
            view.append(slice(None))
            indices.append(part)
        elif part is None or part is Ellipsis or isinstance(part, slice) or type(part) is int:
            view.append(part)
            indices += [None] * (input.dim() - explicit if part is Ellipsis else 0 if type(part) is int else 1)
        else:
            return (), ()
    return (tuple(view), indices) if any(index is not None for index in indices) else ((), ())
