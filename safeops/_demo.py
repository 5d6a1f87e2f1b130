"""Three bugs from the field, each caught in a model that then trains on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import safeops

CLASSES = 151
NODES = 100
STEPS = 20
BAD_STEP = 11


class Outcome(NamedTuple):
    losses: list[float]
    faults: dict[int, safeops.SafeOpsError]  # by step


class LabelAdapter(torch.nn.Module):
    """Turns a (batch, height, width) map of class ids into one number a pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.class_emb = safeops.nn.Embedding(CLASSES, 64)
        self.head = torch.nn.Linear(64, 1)

    def forward(self, labels: Tensor) -> Tensor:
        features = self.class_emb(labels)
        return self.head(features).squeeze(-1)  # type: ignore[no-any-return]


class GraphLayer(torch.nn.Module):
    """Sums a message from each edge into the node that it points to."""

    def __init__(self) -> None:
        super().__init__()
        self.message = torch.nn.Linear(8, 8)

    def forward(self, edges: Tensor, targets: Tensor) -> Tensor:
        nodes = edges.new_zeros(NODES, 8)
        return safeops.scatter_add(nodes, 0, targets[:, None].expand(-1, 8), self.message(edges))


def train(
    model: torch.nn.Module, loss_at: Callable[[int], Tensor], mend: Callable[[], object] | None = None
) -> Outcome:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    outcome = Outcome([], {})
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        try:
            loss = loss_at(step)
        except safeops.SafeOpsError as fault:
            print(f"step {step:2}: skipped\n\n{type(fault).__name__}: {fault}\n")
            outcome.faults[step] = fault
            if mend:
                mend()
            continue
        loss.backward()
        optimizer.step()
        outcome.losses.append(loss.item())
        if step in (1, BAD_STEP - 1, BAD_STEP + 1, STEPS):
            print(f"step {step:2}: loss {outcome.losses[-1]:.4f}")
    return outcome


def label_loss(model: torch.nn.Module, labels: Tensor) -> Tensor:
    return F.mse_loss(model(labels), labels / CLASSES)


def unlabelled_pixels(device: str) -> Outcome:
    """A label map holds ids past the class count"""
    model = torch.nn.Sequential()
    model.add_module("semseg", LabelAdapter())
    model.to(device)

    def loss_at(step: int) -> Tensor:
        labels = torch.randint(CLASSES, (4, 56, 56), device=device)
        if step == BAD_STEP:
            labels[2, 17:31, 40:] = 255
        return label_loss(model, labels)

    return train(model, loss_at)


def rare_edge(device: str) -> Outcome:
    """One rare graph has an edge to a node past the end (stock CUDA says so later, at loss.backward())"""
    model = GraphLayer().to(device)

    def loss_at(step: int) -> Tensor:
        edges, targets = torch.randn(400, 8, device=device), torch.randint(NODES, (400,), device=device)
        wanted = edges.new_zeros(NODES, 8).index_add(0, targets, edges)
        if step == BAD_STEP:
            targets[273] = NODES
        return F.mse_loss(model(edges, targets), wanted)

    return train(model, loss_at)


def nan_in_a_row(device: str) -> Outcome:
    """A row of the table holds a NaN"""
    model = LabelAdapter().to(device)
    table = model.class_emb.weight.detach()

    def loss_at(step: int) -> Tensor:
        if step == BAD_STEP:
            table[42, 7] = float("nan")
        return label_loss(model, torch.randint(CLASSES, (4, 56, 56), device=device))

    return train(model, loss_at, mend=table.nan_to_num_)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    print(f"safeops {safeops.__version__}, torch {torch.__version__}, on {device}")
    for story in (unlabelled_pixels, rare_edge, nan_in_a_row):
        print(f"\n== {story.__doc__} ==")
        story(device)
