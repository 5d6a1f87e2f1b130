"""Makes the tensors that workloads run on."""

from __future__ import annotations

import functools
import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

_POOL = 4_194_301  # a prime, so that repeats of the pool never line up with rows
_PERTURBATION = 0.3


@dataclass(frozen=True)
class Maker:
    """Index tensors go to the default device, which the caller sets."""

    dtype: torch.dtype
    device: torch.device
    shrink: int = 1  # divides every size, for a quick run
    grow: int = 1  # multiplies the amount of work, but not the tables
    shapes_seed: int | None = None  # picks other sizes near the usual ones

    def batch(self, count: int) -> int:
        return max(self._perturbed("batch", count) * self.grow // self.shrink, 1)

    def table(self, rows: int) -> int:
        return max(self._perturbed("table", rows) // self.shrink, 2)

    def width(self, elements: int) -> int:
        """Of a row, a bag or a neighbourhood, which a quick run keeps."""
        return self._perturbed("width", elements)

    def normal(self, *shape: int) -> Tensor:
        """Repeats one pool of random numbers: drawing gigabytes afresh would take longer than the timing."""
        count = math.prod(shape)
        if count <= _POOL:
            return torch.randn(shape, device=self.device).to(self.dtype)
        values = torch.empty(count, dtype=self.dtype, device=self.device)
        pool = _pool(self.dtype, self.device)
        for piece in values.split(_POOL):
            piece.copy_(pool[: len(piece)])
        return values.view(shape)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def distinct(self, rows: int, width: int) -> Tensor:
        """No ties in a float32 column, since the contenders split a tie's gradient differently."""
        ranks = torch.randperm(rows, device=self.device)[:, None] + torch.randint(rows, (width,), device=self.device)
        return ranks.remainder_(rows).add_(rows).div(rows).to(self.dtype)

    def _perturbed(self, kind: str, size: int) -> int:
        """The same in every process."""
        if self.shapes_seed is None:
            return size
        factor = random.Random(f"{self.shapes_seed} {kind} {size}").uniform(1 - _PERTURBATION, 1 + _PERTURBATION)
        return round(size * factor)


@functools.cache
def _pool(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(_POOL, device=device).to(dtype)


def ids(spread: str, rows: int, *shape: int) -> Tensor:
    """Under "Zipf" frequency falls as 1 / rank, as words' does, and the frequent rows lie anywhere."""
    if spread == "uniform":
        return torch.randint(rows, shape)
    shares = (1 / torch.arange(1, rows + 1, dtype=torch.float64)).cumsum(0)
    ranks = torch.searchsorted(shares, torch.rand(shape, dtype=torch.float64) * shares[-1])
    return torch.randperm(rows)[ranks.clamp(max=rows - 1)]


def edge_targets(order: str, nodes: int, edges: int) -> Tensor:
    targets = torch.randint(nodes, (edges,))
    if order == "sorted":
        return torch.repeat_interleave(targets.bincount())
    if order == "hot node":
        return targets.masked_fill(torch.rand(edges) < 0.5, nodes // 3)
    return targets


def label_map(classes: int, images: int, side: int) -> Tensor:
    """Regions of one label, 16 pixels across."""
    coarse = torch.randint(classes, (images, max(side // 16, 1), max(side // 16, 1)))
    return coarse.repeat_interleave(16, 1).repeat_interleave(16, 2)


def permutations(rows: int, length: int) -> Tensor:
    return torch.stack([torch.randperm(length) for _ in range(rows)])
