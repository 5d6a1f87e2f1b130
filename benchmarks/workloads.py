"""The benchmark's cases: shapes and index distributions from real models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _scatter_mean(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    sums = src.new_zeros(dim_size, src.shape[1]).scatter_add_(dim, index[:, None].expand_as(src), src)
    return sums / index.bincount(minlength=dim_size).clamp(min=1)[:, None]


def _scatter_softmax(src: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    zeros, expanded = src.new_zeros(dim_size, src.shape[1]), index[:, None].expand_as(src)
    largest = zeros.scatter_reduce(dim, expanded, src.detach(), "amax", include_self=False)
    exponentials = (src - largest.index_select(dim, index)).exp()
    return exponentials / zeros.scatter_add(dim, expanded, exponentials).index_select(dim, index)


# Stock's ops under the names that safeops gives them.
STOCK = SimpleNamespace(
    embedding=F.embedding,
    gather=torch.gather,
    index_select=torch.index_select,
    scatter=torch.scatter,
    scatter_add=torch.scatter_add,
    index_add=torch.index_add,
    scatter_reduce=torch.scatter_reduce,
    index_copy=torch.index_copy,
    index_fill=torch.index_fill,
    index_put=torch.index_put,
    take_along_dim=torch.take_along_dim,
    one_hot=F.one_hot,
    embedding_bag=F.embedding_bag,
    nll_loss=F.nll_loss,
    cross_entropy=F.cross_entropy,
    # What people write in their place.
    check_finite=lambda t: t if t.isfinite().all() else None,
    check_range=lambda t, low, high: t if low <= t.min() and t.max() < high else None,
    torch_scatter=SimpleNamespace(scatter_mean=_scatter_mean, scatter_softmax=_scatter_softmax),
)


@dataclass
class Workload:
    op: str
    name: str
    values: Tensor  # differentiated, if it is floating point and the op does more than return it
    run: Callable[[Any, Tensor], Tensor]  # (safeops or STOCK, values)


def zipf_ids(rows: int, *shape: int) -> Tensor:
    """Frequency falls as 1 / rank, as words' does; the frequent rows lie anywhere in the table."""
    ranks = torch.multinomial(1 / torch.arange(1.0, rows + 1), torch.Size(shape).numel(), replacement=True)
    return torch.randperm(rows)[ranks].view(shape)


def label_map(classes: int, batch: int, side: int) -> Tensor:
    """Regions of one label, 16 pixels across."""
    coarse = torch.randint(classes, (batch, side // 16, side // 16))
    return coarse.repeat_interleave(16, 1).repeat_interleave(16, 2)


def core_workloads(dtype: torch.dtype, shrink: int) -> Iterator[Workload]:
    """Lookups, gathers and sums. One at a time, since each is large. `shrink` divides their sizes."""
    randn = partial(torch.randn, dtype=dtype)

    vocabulary = 50257 // shrink
    tokens = zipf_ids(vocabulary, 8, 1024 // shrink)
    yield Workload(
        "embedding", "50257x768, 8x1024 Zipf ids", randn(vocabulary, 768), lambda m, x: m.embedding(tokens, x)
    )

    labels = label_map(151, 4, 224 // min(shrink, 14))
    yield Workload("embedding", "151x64, 4x224x224 labels", randn(151, 64), lambda m, x: m.embedding(labels, x))

    edges, nodes = 500_000 // shrink, 50_000 // shrink
    targets = torch.randint(nodes, (edges,))
    expanded, empty = targets[:, None].expand(-1, 64), torch.zeros(nodes, 64, dtype=dtype)
    graph = "500k edges x 64, 50k nodes"
    yield Workload(
        "scatter_add", graph, randn(edges, 64), lambda m, x: m.scatter_add(empty.to(x.dtype), 0, expanded, x)
    )
    yield Workload("index_add", graph, randn(edges, 64), lambda m, x: m.index_add(empty.to(x.dtype), 0, targets, x))
    yield Workload("index_select", graph, randn(nodes, 64), lambda m, x: m.index_select(x, 0, targets))

    images = max(64 // shrink, 1)
    kept = torch.rand(images, 196).argsort(1)[:, :49, None].expand(-1, -1, 768)
    yield Workload(
        "gather", "49 of 196 patches, 64x768, expanded", randn(images, 196, 768), lambda m, x: m.gather(x, 1, kept)
    )

    side = 2048 // shrink
    order, blank = torch.rand(side, side).argsort(1), torch.zeros(side, side, dtype=dtype)
    yield Workload("gather", "2048x2048 permutation", randn(side, side), lambda m, x: m.gather(x, 1, order))
    yield Workload(
        "scatter", "2048x2048 permutation", randn(side, side), lambda m, x: m.scatter(blank.to(x.dtype), 1, order, x)
    )


def family_workloads(dtype: torch.dtype, shrink: int) -> Iterator[Workload]:
    """The rest of the ops."""
    randn = partial(torch.randn, dtype=dtype)

    edges, nodes = 200_000 // shrink, 20_000 // shrink
    targets, graph = torch.randint(nodes, (edges,)), "200k edges x 64, 20k nodes"
    expanded, empty = targets[:, None].expand(-1, 64), torch.zeros(nodes, 64, dtype=dtype)
    for reduce in ("amax", "mean"):
        yield Workload(
            "scatter_reduce",
            f"{reduce}, {graph}",
            randn(edges, 64),
            lambda m, x, reduce=reduce: m.scatter_reduce(empty.to(x.dtype), 0, expanded, x, reduce, include_self=False),
        )
    yield Workload(
        "index_put", f"sum, {graph}", randn(edges, 64), lambda m, x: m.index_put(empty.to(x.dtype), (targets,), x, True)
    )
    yield Workload(
        "torch_scatter",
        f"mean, {graph}",
        randn(edges, 64),
        lambda m, x: m.torch_scatter.scatter_mean(x, targets, 0, dim_size=nodes),
    )
    yield Workload(
        "torch_scatter",
        "softmax, 200k edges x 8",
        randn(edges, 8),
        lambda m, x: m.torch_scatter.scatter_softmax(x, targets, 0, dim_size=nodes),
    )

    rows = 50_000 // shrink
    chosen, table = torch.randperm(rows)[: rows // 2], randn(rows, 256)
    yield Workload(
        "index_copy",
        "half the rows of 50000x256",
        randn(rows // 2, 256),
        lambda m, x: m.index_copy(table.to(x.dtype), 0, chosen, x),
    )
    yield Workload("index_fill", "half the rows of 50000x256", table, lambda m, x: m.index_fill(x, 0, chosen, 1.5))
    yield Workload("check_finite", "50000x256", table, lambda m, x: m.check_finite(x))

    bags = zipf_ids(500_000 // shrink, 4096 // shrink, 32)
    yield Workload(
        "embedding_bag",
        "500000x64, 4096 bags of 32",
        randn(500_000 // shrink, 64),
        lambda m, x: m.embedding_bag(bags, x, mode="sum"),
    )

    tokens, logits = torch.randint(32_000, (512 // shrink,)), randn(512 // shrink, 32_000)
    yield Workload(
        "take_along_dim", "1 of each row of 512x32000", logits, lambda m, x: m.take_along_dim(x, tokens[:, None], 1)
    )
    yield Workload("nll_loss", "512x32000", logits, lambda m, x: m.nll_loss(x, tokens))
    yield Workload("cross_entropy", "512x32000", logits, lambda m, x: m.cross_entropy(x, tokens))
    yield Workload(
        "one_hot",
        "4x224x224 labels, 21 classes",
        label_map(21, 4, 224 // min(shrink, 14)),
        lambda m, x: m.one_hot(x, 21),
    )
    yield Workload(
        "check_range", "8M ids", torch.randint(99, (8_000_000 // shrink,)), lambda m, x: m.check_range(x, 0, 99)
    )


GROUPS = {"core": core_workloads, "family": family_workloads}
