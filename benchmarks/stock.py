"""Stock's ops under the names that safeops gives them, and what people write where stock has none."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

_REDUCTIONS = {"sum": "sum", "mean": "sum", "mul": "prod", "min": "amin", "max": "amax"}


def _scatter_sum(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    return src.new_zeros(dim_size, src.shape[1]).scatter_add_(dim, index[:, None].expand_as(src), src)


def _scatter(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None = None, dim_size: int = 0, reduce: str = "sum"
) -> Tensor:
    if out is None and reduce in ("sum", "mean"):
        return (_scatter_sum if reduce == "sum" else _scatter_mean)(src, index, dim, dim_size)
    include_self = out is not None or reduce == "mul"
    if out is None:
        out = src.new_full((dim_size, src.shape[1]), 1 if reduce == "mul" else 0)
    out.scatter_reduce_(dim, index[:, None].expand_as(src), src, _REDUCTIONS[reduce], include_self=include_self)
    if reduce == "mean":
        out[index] /= index.bincount()[index, None]  # only the rows that are named
    return out


def _scatter_max(src: Tensor, index: Tensor, dim: int, dim_size: int) -> tuple[Tensor, Tensor]:
    """The first of equal values takes the gradient, as in torch-scatter."""
    terms, count, expanded = src.detach(), len(src), index[:, None].expand_as(src)
    largest = _scatter(terms, index, dim, dim_size=dim_size, reduce="max")
    candidates = torch.arange(count, device=src.device)[:, None].where(terms == largest.index_select(dim, index), count)
    places = candidates.new_full(largest.shape, count).scatter_reduce_(dim, expanded, candidates, "amin")
    if src.requires_grad:
        largest = src.gather(dim, places.clamp(max=count - 1)).masked_fill(places == count, 0)
    return largest, places


def _scatter_mean(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    """As PyTorch Geometric does it, which is much faster than stock's own mean."""
    sums = src.new_zeros(dim_size, src.shape[1]).scatter_add_(dim, index[:, None].expand_as(src), src)
    counts = torch.zeros(dim_size, device=src.device).scatter_add_(0, index, torch.ones(len(index), device=src.device))
    return sums / counts.clamp(min=1).to(src.dtype)[:, None]


def _segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int = 0, reduce: str = "sum"
) -> Tensor:
    if reduce == "max" and src.requires_grad:
        return _scatter_max(src, index, 0, dim_size)[0]
    return _scatter(src, index, 0, out, dim_size, reduce)


def _segment_csr(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    if reduce == "max":  # stock's own shares a tie's gradient, and gives an empty segment -inf
        index = torch.repeat_interleave(indptr.diff(), output_size=len(src))
        return _segment_coo(src, index, dim_size=len(indptr) - 1, reduce=reduce)
    return torch.segment_reduce(src, reduce, offsets=indptr, unsafe=True, initial=0)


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
        scatter_max=_scatter_max,
        scatter_softmax=_scatter_softmax,
        segment_coo=_segment_coo,
        segment_csr=_segment_csr,
        gather_coo=lambda src, index: src.index_select(0, index),
        gather_csr=lambda src, indptr: src.repeat_interleave(indptr.diff(), 0),
    ),
)
