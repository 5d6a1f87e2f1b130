"""The benchmark's cases: shapes and index distributions from real models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Stock's ops under the names that safeops gives them.
STOCK = SimpleNamespace(
    embedding=F.embedding,
    gather=torch.gather,
    index_select=torch.index_select,
    scatter=torch.scatter,
    scatter_add=torch.scatter_add,
    index_add=torch.index_add,
)


@dataclass
class Workload:
    op: str
    name: str
    values: Tensor  # the differentiable argument
    run: Callable[[Any, Tensor], Tensor]  # (safeops or STOCK, values)


def zipf_ids(rows: int, *shape: int) -> Tensor:
    """Frequency falls as 1 / rank, as words' does; the frequent rows lie anywhere in the table."""
    ranks = torch.multinomial(1 / torch.arange(1.0, rows + 1), torch.Size(shape).numel(), replacement=True)
    return torch.randperm(rows)[ranks].view(shape)


def label_map(classes: int, batch: int, side: int) -> Tensor:
    """Regions of one label, 16 pixels across."""
    coarse = torch.randint(classes, (batch, side // 16, side // 16))
    return coarse.repeat_interleave(16, 1).repeat_interleave(16, 2)


def workloads(dtype: torch.dtype, shrink: int) -> Iterator[Workload]:
    """One at a time, since each is large. `shrink` divides their sizes, for a quick run."""

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype)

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
