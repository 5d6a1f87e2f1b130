"""One small call of each op. Tests of what every op must do run over this table."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from tests.support import stock

SIZE = 5  # of the indexed dimension, in every case


@dataclass(frozen=True)
class Case:
    name: str
    op: str  # as a fault names it
    call: Callable  # (safeops or stock, index, *values, **options)
    index: list
    shapes: tuple  # of the differentiable arguments
    index_name: str = "index"

    def inputs(self, device, dtype=torch.float64, requires_grad=False):
        values = [torch.randn(shape, dtype=dtype, device=device, requires_grad=requires_grad) for shape in self.shapes]
        return torch.tensor(self.index, device=device), *values

    def stock(self, *inputs):
        return self.call(stock, *inputs)


def spoilt(index):
    """A copy whose last element is 99, and the position of that."""
    position = tuple(size - 1 for size in index.shape)
    bad = index.clone()
    bad[position] = 99
    return bad, position


ROWS = [3, 0, 3, 4]
GRID = [[3, 0, 1], [4, 0, 2]]
UNIQUE_GRID = [[3, 0, 1], [4, 1, 2]]

CASES = [
    Case("embedding", "embedding", lambda m, i, w, **o: m.embedding(i, w, **o), GRID, ((5, 4),), "input"),
    Case("gather", "gather", lambda m, i, x, **o: m.gather(x, 0, i, **o), GRID, ((5, 3),)),
    Case("index_select", "index_select", lambda m, i, x, **o: m.index_select(x, 1, i, **o), ROWS, ((2, 5, 3),)),
    Case("scatter", "scatter", lambda m, i, x, s, **o: m.scatter(x, 0, i, s, **o), UNIQUE_GRID, ((5, 3), (2, 3))),
    Case("scatter_value", "scatter", lambda m, i, x, **o: m.scatter(x, 0, i, 2.5, **o), GRID, ((5, 3),)),
    Case("scatter_", "scatter", lambda m, i, x, s, **o: m.scatter_(x * 2, 0, i, s, **o), UNIQUE_GRID, ((5, 3), (2, 3))),
    Case("scatter_add", "scatter_add", lambda m, i, x, s, **o: m.scatter_add(x, 0, i, s, **o), GRID, ((5, 3), (2, 3))),
    Case(
        "scatter_add_",
        "scatter_add",
        lambda m, i, x, s, **o: m.scatter_add_(x * 2, 0, i, s, **o),
        GRID,
        ((5, 3), (2, 3)),
    ),
    Case(
        "index_add", "index_add", lambda m, i, x, s, **o: m.index_add(x, 0, i, s, alpha=-2, **o), ROWS, ((5, 3), (4, 3))
    ),
    Case("index_add_", "index_add", lambda m, i, x, s, **o: m.index_add_(x * 2, 1, i, s, **o), ROWS, ((2, 5), (2, 4))),
]

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
