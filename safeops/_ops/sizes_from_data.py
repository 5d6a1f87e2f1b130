"""Reads the sizes that depend on data ahead of an op, while a compiler traces.

The ops can read them too, but a graph takes such a size only from a node that returns it. Each function takes an
op's arguments and returns them. It leaves alone any that the op will refuse.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def step_for(name: str) -> Callable[..., list[Any]] | None:
    if name.startswith("grouped_"):
        return _with_dim_size
    if name.startswith("segment_") and name.endswith("coo"):
        return _with_segment_count
    if name == "gather_csr":
        return _with_length
    if name in ("index_put", "index_put_"):
        return _without_masks
    return _with_classes if name == "one_hot" else None


def _size_for(index: Tensor, otherwise: int | None) -> Any:
    is_readable = index.dtype in (torch.int64, torch.int32) and index.numel() > 0
    return torch.sym_max(index.max().item() + 1, 0) if is_readable else otherwise


def _with_dim_size(src: Tensor, index: Tensor, dim: int, dim_size: int | None, *rest: Any) -> list[Any]:
    return [src, index, dim, _size_for(index, None) if dim_size is None else dim_size, *rest]


def _with_segment_count(src: Tensor, index: Tensor, dim_size: int | None, *rest: Any) -> list[Any]:
    return [src, index, _size_for(index, None) if dim_size is None else dim_size, *rest]


def _with_length(src: Tensor, indptr: Tensor, length: None) -> list[Any]:
    size = _size_for(indptr, None)
    return [src, indptr, None if size is None else torch.sym_max(size - 1, 0)]


def _with_classes(input: Tensor, num_classes: int) -> list[Any]:
    return [input, _size_for(input, -1) if num_classes == -1 else num_classes]


def _without_masks(input: Tensor, indices: list[Tensor], slices: int, values: Tensor, accumulate: bool) -> list[Any]:
    is_fill = len(indices) == 1 and values.dim() <= 1 and values.numel() == 1 and not accumulate  # which needs no size
    parts: list[Tensor] = []
    for index in indices:
        is_mask = index.dtype in (torch.bool, torch.uint8) and index.dim() > 0
        fits = is_mask and index.shape == input.shape[len(parts) : len(parts) + index.dim()]
        parts += index.nonzero().unbind(1) if fits and not (is_fill or slices) else [index]
    return [input, parts, slices, values, accumulate]
