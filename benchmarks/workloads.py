"""The cases. Each is described here and built only when it runs, since most are large."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from benchmarks.inputs import Maker, edge_targets, ids, label_map, permutations

Run = Callable[[Any, Tensor, Tensor], Tensor]  # (safeops or STOCK, values, index)


@dataclass(frozen=True)
class Inputs:
    values: Tensor  # differentiated, if it is floating point and the op does more than return it
    index: Tensor  # as stored, before any expansion
    limit: int  # every index is below this
    run: Run
    elements_read: int | None = None  # of `values`, for an op that reads only some
    destination: Tensor | None = None  # of an in-place op


@dataclass(frozen=True)
class Workload:
    op: str
    name: str
    build: Callable[[Maker], Inputs]
    # What the targets and the rivals pick their cases by. A "sample" stands for its kind where
    # measuring every case would take too long: the slow rivals, scaling, bad indices and memory.
    tags: frozenset[str] = frozenset()
    group: str = "core"
    row_elements: int | None = None  # of a lookup
    table_elements: int = 0  # of one that may not fit in memory

    @property
    def key(self) -> str:
        return f"{self.op} {self.name}"


def _tags(*names: str, sample: bool = False) -> frozenset[str]:
    return frozenset((*names, "sample") if sample else names)


def _short(count: int) -> str:
    return f"{count // 10**6}M" if count % 10**6 == 0 else f"{count // 1000}k"


def _lookup(rows: int, width: int, spread: str, count: int, make: Maker) -> Inputs:
    rows, width, count = make.table(rows), make.width(width), make.batch(count)
    index = ids(spread, rows, count)
    return Inputs(make.normal(rows, width), index, rows, lambda m, x, i: m.embedding(i, x), count * width)


def _label_lookup(make: Maker) -> Inputs:
    classes, width = make.width(151), make.width(64)
    labels = label_map(classes, 4 * make.grow, make.table(224))
    run: Run = lambda m, x, i: m.embedding(i, x)  # noqa: E731
    return Inputs(make.normal(classes, width), labels, classes, run, labels.numel() * width)


def _bags(width: int, spread: str, make: Maker) -> Inputs:
    rows, width = make.table(1_000_000), make.width(width)
    bags = ids(spread, rows, make.batch(4096), make.width(32))
    run: Run = lambda m, x, i: m.embedding_bag(i, x, mode="sum")  # noqa: E731
    return Inputs(make.normal(rows, width), bags, rows, run, bags.numel() * width)


def _lookups() -> Iterator[Workload]:
    for rows, width, spread in [(50257, 768, "uniform"), (50257, 768, "Zipf"), (128256, 4096, "Zipf")]:
        yield Workload(
            "embedding",
            f"{rows}x{width}, 8192 {spread} ids",
            partial(_lookup, rows, width, spread, 8192),
            _tags("embedding", sample=(width, spread) == (768, "Zipf")),
            row_elements=width,
            table_elements=rows * width,
        )
    for width, spread in [(16, "uniform"), (16, "Zipf"), (64, "uniform"), (64, "Zipf"), (128, "Zipf")]:
        yield Workload(
            "embedding",
            f"1Mx{width}, 131072 {spread} ids",
            partial(_lookup, 1_000_000, width, spread, 131072),
            _tags("embedding", sample=(width, spread) == (16, "uniform")),
            row_elements=width,
        )
    words = partial(_lookup, 400_000, 25, "Zipf", 131072)  # word vectors, whose rows are not aligned
    yield Workload("embedding", "400000x25, 131072 Zipf ids", words, _tags("embedding"), row_elements=25)
    yield Workload("embedding", "151x64, 4x224x224 labels", _label_lookup, _tags("embedding"), row_elements=64)
    for width, spread in [(16, "Zipf"), (64, "uniform"), (64, "Zipf")]:
        tags = _tags("bags", sample=(width, spread) == (64, "Zipf"))
        yield Workload(
            "embedding_bag", f"1Mx{width}, 4096 bags of 32 {spread} ids", partial(_bags, width, spread), tags
        )


def _log_probabilities(run: Run, make: Maker) -> Inputs:
    tokens, words = make.batch(512), make.table(32_000)
    return Inputs(make.normal(tokens, words), torch.randint(words, (tokens,)), words, run, tokens)


def _patches(make: Maker) -> Inputs:
    patches, width = make.width(196), make.width(768)
    kept = permutations(make.batch(64), patches)[:, : patches // 4, None].contiguous()
    run: Run = lambda m, x, i: m.gather(x, 1, i.expand(-1, -1, width))  # noqa: E731
    return Inputs(make.normal(len(kept), patches, width), kept, patches, run, kept.numel() * width)


def _permutation(op: str, make: Maker) -> Inputs:
    rows, width = make.batch(2048), make.width(2048)
    values, order, blank = make.normal(rows, width), permutations(rows, width), make.zeros(rows, width)
    if op == "gather":
        return Inputs(values, order, width, lambda m, x, i: m.gather(x, 1, i), values.numel())
    if op == "scatter_":
        return Inputs(values, order, width, lambda m, x, i: m.scatter_(blank, 1, i, x), destination=blank)
    return Inputs(values, order, width, lambda m, x, i: m.scatter(blank.to(x.dtype), 1, i, x))


def _gathers() -> Iterator[Workload]:
    pick = partial(_log_probabilities, lambda m, x, i: m.gather(x, 1, i[:, None]))
    yield Workload("gather", "log-probabilities, 1 of each row of 512x32000", pick, _tags("log-probabilities"))
    yield Workload("gather", "49 of 196 patches, 64x768, expanded", _patches, _tags("expanded", sample=True))
    yield Workload("gather", "2048x2048 permutation", partial(_permutation, "gather"), _tags(sample=True))
    yield Workload("scatter", "2048x2048 permutation", partial(_permutation, "scatter"))


def _wide(index: Tensor, like: Tensor) -> Tensor:
    return index[:, None].expand(-1, like.shape[1])


# (ops, destination, messages, targets)
_AGGREGATIONS: dict[str, Callable[[Any, Tensor, Tensor, Tensor], Tensor]] = {
    "scatter_add sum": lambda m, to, x, i: m.scatter_add(to, 0, _wide(i, x), x),
    "scatter_add_ sum": lambda m, to, x, i: m.scatter_add_(to, 0, _wide(i, x), x),
    "index_add sum": lambda m, to, x, i: m.index_add(to, 0, i, x),
    "index_add_ sum": lambda m, to, x, i: m.index_add_(to, 0, i, x),
    "index_put sum": lambda m, to, x, i: m.index_put(to, (i,), x, True),
    "index_put_ sum": lambda m, to, x, i: m.index_put_(to, (i,), x, True),
    "scatter_reduce max": lambda m, to, x, i: m.scatter_reduce(to, 0, _wide(i, x), x, "amax", include_self=False),
    "scatter_reduce_ max": lambda m, to, x, i: m.scatter_reduce_(to, 0, _wide(i, x), x, "amax"),
    "scatter_reduce mean": lambda m, to, x, i: m.scatter_reduce(to, 0, _wide(i, x), x, "mean", include_self=False),
    "torch_scatter mean": lambda m, to, x, i: m.torch_scatter.scatter_mean(x, i, 0, dim_size=len(to)),
    "torch_scatter softmax": lambda m, to, x, i: m.torch_scatter.scatter_softmax(x, i, 0, dim_size=len(to)),
    "torch_scatter max with positions": lambda m, to, x, i: m.torch_scatter.scatter_max(x, i, 0, dim_size=len(to))[0],
}
_EDGES = {1: 1_000_000, 8: 500_000, 64: 200_000, 100: 100_000}  # by width; a node has ten
# The tags of the functions that are judged against torch-scatter and PyG.
FUSED = ("scatter_softmax", "scatter_mean", "scatter_max")


def _graph_sizes(width: int, make: Maker) -> tuple[int, int, int]:
    """Nodes, edges and width."""
    edges = make.batch(_EDGES[width])
    return edges // make.width(10), edges, make.width(width)


def _aggregation(how: str, width: int, order: str, *tags: str, sample: bool = False) -> Workload:
    op, reduce = how.split(maxsplit=1)
    aggregate = _AGGREGATIONS[how]

    def build(make: Maker) -> Inputs:
        nodes, edges, columns = _graph_sizes(width, make)
        values = (make.distinct if "scatter_max" in tags else make.normal)(edges, columns)
        targets, zeros = edge_targets(order, nodes, edges), make.zeros(nodes, columns)
        if op.endswith("_"):
            return Inputs(values, targets, nodes, lambda m, x, i: aggregate(m, zeros, x, i), destination=zeros)
        return Inputs(values, targets, nodes, lambda m, x, i: aggregate(m, zeros.to(x.dtype), x, i))

    name = f"{reduce}, {_short(_EDGES[width])} edges x {width}, {order}"
    return Workload(op, name, build, _tags("graph", order, *tags, sample=sample))


def _messages(op: str, make: Maker) -> Inputs:
    nodes, edges, width = _graph_sizes(64, make)
    run: Run = lambda m, x, i: m.gather(x, 0, _wide(i, x)) if op == "gather" else m.index_select(x, 0, i)  # noqa: E731
    return Inputs(make.normal(nodes, width), edge_targets("unsorted", nodes, edges), nodes, run, edges * width)


def _graphs() -> Iterator[Workload]:
    shapes = [*product(_EDGES, ("unsorted", "sorted")), (8, "hot node"), (64, "hot node")]
    for how, *tags in [
        ("scatter_add sum", "graph sum"),
        ("torch_scatter mean", "graph sum", "mean", "scatter_mean"),
        ("scatter_reduce max", "graph max"),
    ]:
        for width, order in shapes:
            yield _aggregation(how, width, order, *tags, sample=(width, order) == (64, "unsorted"))
    yield _aggregation("index_add sum", 64, "unsorted", "graph sum")
    name = "200k edges x 64 from 20k nodes"
    yield Workload("index_select", name, partial(_messages, "index_select"), row_elements=64)
    yield Workload("gather", f"{name}, expanded", partial(_messages, "gather"), _tags("expanded"), row_elements=64)


def _deterministic() -> Iterator[Workload]:
    for workload in [
        _aggregation("scatter_add sum", 64, "unsorted"),
        _aggregation("index_add sum", 8, "hot node"),
        Workload("scatter", "2048x2048 permutation", partial(_permutation, "scatter")),
    ]:
        yield replace(workload, name=f"{workload.name}, deterministic", tags=_tags("deterministic"))


def _half_the_rows(op: str, make: Maker) -> Inputs:
    rows, width = make.batch(50_000), make.width(256)
    chosen, table = torch.randperm(rows)[: rows // 2], make.normal(rows, width)
    if op == "index_fill":
        return Inputs(table, chosen, rows, lambda m, x, i: m.index_fill(x, 0, i, 1.5))
    source = make.normal(len(chosen), width)
    if op == "index_copy":
        return Inputs(source, chosen, rows, lambda m, x, i: m.index_copy(table.to(x.dtype), 0, i, x))
    if op == "index_copy_":
        return Inputs(source, chosen, rows, lambda m, x, i: m.index_copy_(table, 0, i, x), destination=table)
    return Inputs(source[:0], chosen, rows, lambda m, x, i: m.index_fill_(table, 0, i, 1.5), destination=table)


def _one_hot(make: Maker) -> Inputs:
    classes = make.width(21)
    labels = label_map(classes, 4 * make.grow, make.table(224))
    return Inputs(make.zeros(0), labels, classes, lambda m, x, i: m.one_hot(i, classes))


def _check_finite(make: Maker) -> Inputs:
    values = make.normal(make.batch(50_000), make.width(256))
    return Inputs(values, torch.zeros(0, dtype=torch.int64), 0, lambda m, x, i: m.check_finite(x))


def _check_range(make: Maker) -> Inputs:
    index = torch.randint(99, (make.batch(8_000_000),))
    return Inputs(make.zeros(0), index, 99, lambda m, x, i: m.check_range(i, 0, 99))


def _family() -> Iterator[Workload]:
    yield _aggregation("scatter_reduce mean", 64, "unsorted", "mean")
    yield _aggregation("index_put sum", 64, "unsorted")
    yield _aggregation("torch_scatter softmax", 8, "unsorted", "scatter_softmax", sample=True)
    for op in ("index_copy", "index_fill"):
        yield Workload(op, "half the rows of 50000x256", partial(_half_the_rows, op))
    pick = partial(_log_probabilities, lambda m, x, i: m.take_along_dim(x, i[:, None], 1))
    yield Workload("take_along_dim", "1 of each row of 512x32000", pick)
    pick = partial(_log_probabilities, lambda m, x, i: m.nll_loss(x, i))
    yield Workload("nll_loss", "512x32000", pick, _tags("nll_loss"))
    loss = partial(_log_probabilities, lambda m, x, i: m.cross_entropy(x, i))
    yield Workload("cross_entropy", "512x32000", lambda make: replace(loss(make), elements_read=None))
    yield Workload("one_hot", "4x224x224 labels, 21 classes", _one_hot, _tags("integers"))
    yield Workload("check_finite", "50000x256", _check_finite, _tags("check"))
    yield Workload("check_range", "8M ids", _check_range, _tags("check", "integers"))


def _segments(function: str, reduce: str, width: int, make: Maker) -> Inputs:
    nodes, edges, width = _graph_sizes(width, make)
    index, limit = edge_targets("sorted", nodes, edges), nodes
    if function.endswith("csr"):
        index, limit = torch.searchsorted(index, torch.arange(nodes + 1)), edges + 1
    keywords = {"segment_coo": {"dim_size": nodes, "reduce": reduce}, "segment_csr": {"reduce": reduce}}.get(
        function, {}
    )
    run: Run = lambda m, x, i: getattr(m.torch_scatter, function)(x, i, **keywords)  # noqa: E731
    if reduce:
        return Inputs(make.normal(edges, width), index, limit, run)
    return Inputs(make.normal(nodes, width), index, limit, run, edges * width)


def _by_group() -> Iterator[Workload]:
    for width, order in [(1, "unsorted"), (8, "sorted"), (64, "unsorted")]:
        yield _aggregation("torch_scatter softmax", width, order, "scatter_softmax")
    for width, order in [(1, "unsorted"), (8, "unsorted"), (64, "unsorted"), (64, "sorted")]:
        yield _aggregation("torch_scatter max with positions", width, order, "scatter_max")
    for layout in ("csr", "coo"):
        for kind, reduce, width in [
            ("segment", "sum", 64),
            ("segment", "mean", 8),
            ("segment", "max", 8),
            ("gather", "", 64),
        ]:
            name = f"{kind}_{layout} {reduce}".strip() + f", {_short(_EDGES[width])} edges x {width}"
            build = partial(_segments, f"{kind}_{layout}", reduce, width)
            yield Workload("torch_scatter", name, build, _tags("graph", layout))


def _in_place() -> Iterator[Workload]:
    yield _aggregation("scatter_add_ sum", 64, "unsorted", sample=True)
    for how in ("index_add_ sum", "index_put_ sum", "scatter_reduce_ max"):
        yield _aggregation(how, 64, "unsorted")
    yield Workload("scatter_", "2048x2048 permutation", partial(_permutation, "scatter_"))
    for op in ("index_copy_", "index_fill_"):
        yield Workload(op, "half the rows of 50000x256", partial(_half_the_rows, op))


_GROUPS = {
    "core": [*_lookups(), *_gathers(), *_graphs(), *_deterministic()],  # from real models
    "family": _family(),  # a row for every other op
    "by group": _by_group(),  # apart, because stock has no such op
    "in-place": _in_place(),  # apart, because in "raise" they scan before they write
}
WORKLOADS = {case.key: replace(case, group=group) for group, cases in _GROUPS.items() for case in cases}
