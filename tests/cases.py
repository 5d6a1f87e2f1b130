"""One small call of each op. Tests of what every op must do run over this table."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from tests import grouped
from tests.support import stock

SIZE = 5  # of the indexed dimension, in every case


def _bags(ids, table, offsets, mode, per_sample_weights):
    """For offsets (0, 3, 3). Stock's own has no forward mode or second derivative to compare with."""
    rows = stock.embedding(ids, table) * (1 if per_sample_weights is None else per_sample_weights[:, None])
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[mode]
    return torch.stack([reduce(rows[:3], 0), rows[0] * 0, reduce(rows[3:], 0)]).to(table.dtype)


def _scatter_reduce(base, dim, index, source, reduce, include_self):
    """Stock's product has no forward mode to compare with."""
    if reduce != "prod":
        return stock.scatter_reduce(base, dim, index, source, reduce, include_self=include_self)
    rows = torch.arange(len(base), device=index.device)[:, None]
    return base * torch.where(index[0] == rows, source[0], 1) * torch.where(index[1] == rows, source[1], 1)


reference = SimpleNamespace(**vars(stock), torch_scatter=grouped, check_finite=lambda t: t, check_range=lambda t, *_: t)
reference.embedding_bag, reference.scatter_reduce = _bags, _scatter_reduce


@dataclass(frozen=True)
class Case:
    name: str
    op: str  # as a fault names it
    call: Callable  # (safeops or stock, index, *values, **options)
    index: list
    shapes: tuple  # of the differentiable arguments
    index_name: str = "index"

    @property
    def takes_complex(self):
        is_real = re.search("max|min|bag|loss|entropy|logsumexp|std", self.name)
        return not is_real and self.name not in ("scatter_reduce", "scatter_reduce_")

    def inputs(self, device, dtype=torch.float64, requires_grad=False):
        values = [torch.randn(shape, dtype=dtype, device=device, requires_grad=requires_grad) for shape in self.shapes]
        return torch.tensor(self.index, device=device), *values

    def stock(self, *inputs):
        return self.call(reference, *inputs)


def spoilt(index):
    """A copy whose last element is 99, and the position of that."""
    position = tuple(size - 1 for size in index.shape)
    bad = index.clone()
    bad[position] = 99
    return bad, position


ROWS = [3, 0, 3, 4]
GRID = [[3, 0, 1], [4, 0, 2]]
GRID_WITH_REPEATS = [[3, 0, 1], [3, 0, 2]]
UNIQUE_GRID = [[3, 0, 1], [4, 1, 2]]

PAIR = ((5, 3), (2, 3))


def reduction(name, reduce, include_self):
    def call(m, i, x, s, **o):
        return getattr(m, name)(x * 2, 0, i, s, reduce, include_self=include_self, **o)

    return Case(name if reduce == "amax" else f"{reduce}-{name}", "scatter_reduce", call, GRID_WITH_REPEATS, PAIR)


def bag(name, mode, scaled=False):
    def call(m, i, w, *scales, **o):
        offsets = torch.arange(3, device=i.device).sign() * 3  # (0, 3, 3), with no copy from the host
        return m.embedding_bag(i, w, offsets, mode=mode, per_sample_weights=scales[0] if scales else None, **o)

    return Case(name, "embedding_bag", call, [3, 0, 1, 4], ((5, 4), (4,)) if scaled else ((5, 4),), "input")


def by_group(name):
    def call(m, i, s, **o):
        result = getattr(m.torch_scatter, name)(s, i, 0, dim_size=SIZE, **o)
        if m is reference:
            return result.to(s.dtype)  # CUDA's autocast widens the ops that it is written with
        return result[0] if name in ("scatter_min", "scatter_max") else result

    return Case(f"torch_scatter.{name}", name, call, [3, 0, 3, 0], ((4, 2),))


def by_segment(reduce):
    name = f"segment_{reduce}_coo".replace("__", "_")

    def call(m, i, s, **o):
        if m is reference:
            return getattr(grouped, f"scatter_{reduce or 'sum'}")(s, i, 0, SIZE).to(s.dtype)
        result = getattr(m.torch_scatter, name)(s, i, dim_size=SIZE, **o)
        return result[0] if reduce in ("min", "max") else result

    return Case(f"torch_scatter.{name}", name, call, [0, 0, 3, 3], ((4, 2),))


def gather_coo(m, i, s, **o):
    return stock.index_select(s, 0, i) if m is reference else m.torch_scatter.gather_coo(s, i, **o)


def put(name, accumulate):
    def call(m, i, x, v, **o):
        rows = torch.arange(3, device=i.device)
        return getattr(m, name)(x * 2, (rows, i), v, accumulate, **o)

    return Case(name, "index_put", call, GRID if accumulate else UNIQUE_GRID, ((3, 5), (3,)), "indices[1]")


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
    reduction("scatter_reduce", "amax", False),
    reduction("scatter_reduce_", "amax", True),
    reduction("scatter_reduce", "prod", True),
    reduction("scatter_reduce_", "mean", False),
    Case("index_copy", "index_copy", lambda m, i, x, s, **o: m.index_copy(x, 0, i, s, **o), [4, 1], PAIR),
    Case("index_copy_", "index_copy", lambda m, i, x, s, **o: m.index_copy_(x * 2, 0, i, s, **o), [4, 1], PAIR),
    Case("index_fill", "index_fill", lambda m, i, x, v, **o: m.index_fill(x, 0, i, v, **o), [4, 1], ((5, 3), ())),
    Case("index_fill_", "index_fill", lambda m, i, x, **o: m.index_fill_(x * 2, 0, i, 2.5, **o), ROWS, ((5, 3),)),
    put("index_put", True),
    put("index_put_", False),
    Case(
        "take_along_dim",
        "take_along_dim",
        lambda m, i, x, **o: m.take_along_dim(x, i, 0, **o),
        GRID,
        ((5, 1),),
        "indices",
    ),
    Case("one_hot", "one_hot", lambda m, i, x, **o: m.one_hot(i, 5, **o) * x, GRID, ((5,),), "input"),
    bag("embedding_bag", "sum", scaled=True),
    bag("mean-embedding_bag", "mean"),
    bag("max-embedding_bag", "max"),
    Case("nll_loss", "nll_loss", lambda m, i, x, **o: m.nll_loss(x, i, **o), ROWS, ((4, 5),), "target"),
    Case(
        "cross_entropy",
        "cross_entropy",
        lambda m, i, x, **o: m.cross_entropy(x, i, **o),
        GRID,
        ((2, 5, 3),),
        "target",
    ),
    Case("check_range", "check_range", lambda m, i, x, **o: x * m.check_range(i, 0, 5, **o), GRID, ((3,),), "input"),
    # It takes no index, so a gather follows it.
    Case("check_finite", "gather", lambda m, i, x, **o: m.gather(m.check_finite(x, **o), 0, i, **o), GRID, ((5, 3),)),
    *map(by_group, grouped.NAMES),
    *map(by_segment, ["", "sum", "add", "mean", "min", "max"]),
    Case("torch_scatter.gather_coo", "gather_coo", gather_coo, [0, 3, 3, 4], ((5, 2),)),
]

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
