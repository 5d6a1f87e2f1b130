"""Stock's ops under the names that safeops gives them, and what people write where stock has none."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor


def _scatter_sum(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    return src.new_zeros(dim_size, src.shape[1]).scatter_add_(dim, index[:, None].expand_as(src), src)


def _scatter(src: Tensor, index: Tensor, dim: int, dim_size: int, reduce: str) -> Tensor:
    empty = src.new_full((dim_size, src.shape[1]), 1 if reduce == "mul" else 0)
    name = "prod" if reduce == "mul" else f"a{reduce}"
    return empty.scatter_reduce_(dim, index[:, None].expand_as(src), src, name, include_self=reduce == "mul")


def _scatter_mean(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    """As PyTorch Geometric does it, which is much faster than stock's own mean."""
    sums = src.new_zeros(dim_size, src.shape[1]).scatter_add_(dim, index[:, None].expand_as(src), src)
    counts = torch.zeros(dim_size, device=src.device).scatter_add_(0, index, torch.ones(len(index), device=src.device))
    return sums / counts.clamp(min=1).to(src.dtype)[:, None]


def _scatter_softmax(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    zeros, expanded = src.new_zeros(dim_size, src.shape[1]), index[:, None].expand_as(src)
    largest = zeros.scatter_reduce(dim, expanded, src.detach(), "amax", include_self=False)
    exponentials = (src - largest.index_select(dim, index)).exp()
    return exponentials / zeros.scatter_add(dim, expanded, exponentials).index_select(dim, index)


_WRITERS = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill", "index_put")

STOCK = SimpleNamespace(
    **{name: getattr(F, name) for name in ("embedding", "embedding_bag", "one_hot", "nll_loss", "cross_entropy")},
    **{name: getattr(torch, name) for name in ("gather", "index_select", "take_along_dim", *_WRITERS)},
    **{f"{name}_": getattr(Tensor, f"{name}_") for name in _WRITERS},
    check_finite=lambda t: t if t.isfinite().all() else None,
    check_range=lambda t, low, high: t if low <= t.min() and t.max() < high else None,
    nn=torch.nn,
    torch_scatter=SimpleNamespace(
        scatter=_scatter,
        scatter_sum=_scatter_sum,
        scatter_add=_scatter_sum,
        scatter_mul=partial(_scatter, reduce="mul"),
        scatter_mean=_scatter_mean,
        scatter_softmax=_scatter_softmax,
    ),
)
