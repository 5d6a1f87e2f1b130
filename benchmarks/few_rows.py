"""Every in-place op writing a few rows of a large table, which must cost neither time nor memory for the rest."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import safeops
from benchmarks.inputs import Maker
from benchmarks.limits import BYTES_PER_INDEX, SLACK_BYTES, peak_bytes
from benchmarks.plan import Plan, WrongResultError
from benchmarks.stock import STOCK
from benchmarks.timing import Rounds, Row, Timed, compare, device_seconds
from benchmarks.verification import Reference, wider

GROUP = "few rows"
ROWS, WIDTH, COUNT = 500_000, 64, 64  # 122 MiB of float32
TABLE_GROWTH = 100
_LAYOUTS = ("contiguous", "transposed", "strided")
_SMALL = "safeops, small table"


@dataclass(frozen=True)
class Write:
    function: str  # its path in safeops
    case: str
    arguments: Callable[[SimpleNamespace], tuple[Any, ...]]  # from `_inputs()`
    keywords: dict[str, Any] = field(default_factory=dict)
    layout: str = ""

    @property
    def op(self) -> str:
        return self.function.partition(".")[0]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.case, f"{COUNT} rows of {ROWS}x{WIDTH}", self.layout)))

    def bind(self, ops: Any, inputs: SimpleNamespace) -> Callable[[], Tensor]:
        return partial(operator.attrgetter(self.function)(ops), *self.arguments(inputs), **self.keywords)


def time_write(key: str, plan: Plan) -> Row:
    write, make = WRITES[key], plan.maker(plan.dtypes[0])
    large, small = map(partial(_some_rows, make), _tables(write.layout, make))
    calls = _calls(write, large, plan)
    if not plan.is_repeat:
        _verify(write, large, calls["safeops"])
        calls[_SMALL] = _calls(write, small, plan)["safeops"]
    _warm_up(calls)
    row = compare(calls, plan.device, plan.rounds(Rounds(most=15, seconds=0.04, slow_seconds=0.1)))
    if not plan.is_repeat:
        row["growth"] = device_seconds(row)["safeops"] / device_seconds(row)[_SMALL]
    labels = {"op": write.op, "case": write.name, "dtype": plan.dtypes[0], "phase": "forward"}
    shapes = {"values": list(large.table.shape), "index": [len(large.ids)]}
    return labels | {"group": GROUP, "tags": [], "shapes": shapes, "skipped": {}} | row


def measure_memory(key: str, plan: Plan) -> Row:
    """The allowance owes nothing to stock's peak, since stock's mean counts over the whole table."""
    calls, make = calls_on_large_table(key, plan), plan.maker(plan.dtypes[0])
    peaks = {name: peak_bytes(timed, plan.device) for name, timed in calls.items()}
    return {"peak_bytes": peaks, "allowed_bytes": BYTES_PER_INDEX * make.width(COUNT) * make.width(WIDTH) + SLACK_BYTES}


def calls_on_large_table(key: str, plan: Plan) -> dict[str, Timed]:
    write, make = WRITES[key], plan.maker(plan.dtypes[0])
    calls = _calls(write, _some_rows(make, _tables(write.layout, make)[0]), plan)
    _warm_up(calls)
    return calls


@functools.lru_cache(maxsize=1)
def _tables(layout: str, make: Maker) -> tuple[Tensor, ...]:
    """The large one and the small one, kept for the next case."""
    width = make.width(WIDTH)

    def table(rows: int) -> Tensor:
        if layout == "transposed":
            return make.normal(width, rows).T
        return make.normal(rows, 2 * width)[:, ::2] if layout == "strided" else make.normal(rows, width)

    return table(make.table(ROWS)), table(max(make.table(ROWS) // TABLE_GROWTH, make.width(COUNT)))


def _some_rows(make: Maker, table: Tensor) -> SimpleNamespace:
    torch.manual_seed(0)
    ids = torch.randperm(len(table), device=table.device)[: make.width(COUNT)].clone()
    table[ids] = make.normal(len(ids), table.shape[1])  # whatever the last case left there
    return _inputs(table, ids, make.normal(len(ids), table.shape[1]) / 16)


def _inputs(table: Tensor, ids: Tensor, rows: Tensor) -> SimpleNamespace:
    return SimpleNamespace(
        table=table,
        ids=ids,
        sorted_ids=ids.sort().values,
        grid=ids[:, None].expand_as(rows),
        pairs=(ids[:, None], torch.arange(table.shape[1], device=table.device)),
        rows=rows,
        signs=torch.ones_like(rows).copysign(rows),  # factors that can be applied any number of times
        number=rows.new_tensor(1.5),
    )


def _calls(write: Write, inputs: SimpleNamespace, plan: Plan) -> dict[str, Timed]:
    checks = partial(safeops.options, on_fault=plan.on_fault, finite="all")
    return {"stock": Timed(write.bind(STOCK, inputs)), "safeops": Timed(write.bind(safeops, inputs), checks)}


def _warm_up(calls: dict[str, Timed]) -> None:
    for timed in calls.values():
        with timed.scope():
            timed.call()


def _verify(write: Write, inputs: SimpleNamespace, ours: Timed) -> None:
    table, ids, rows = inputs.table, inputs.ids, inputs.rows
    table[ids] = before = torch.randn_like(rows)
    expected = write.bind(STOCK, _inputs(table.clone(), ids, rows))()
    dtype, places = wider(table.dtype), ids.argsort().argsort()
    compact = _inputs(before[ids.argsort()].to(dtype), places, rows.to(dtype))  # those rows alone, in their order
    reference = Reference(expected[ids], lambda: write.bind(STOCK, compact)()[places])
    with ours.scope():
        ours.call()
    expected[ids] = table[ids]
    if not (reference.accepts(table[ids]) and torch.equal(table, expected)):
        raise WrongResultError("safeops differs from stock")


def _writes() -> Iterator[Write]:
    yield Write("scatter_", "", lambda t: (t.table, 0, t.grid, t.rows))
    yield Write("scatter_", "a number", lambda t: (t.table, 0, t.grid, 1.5))
    for reduce in ("add", "multiply"):
        yield Write("scatter_", f"{reduce} a number", lambda t: (t.table, 0, t.grid, -1.0), {"reduce": reduce})
    yield Write("scatter_add_", "", lambda t: (t.table, 0, t.grid, t.rows))
    for reduce in ("sum", "prod", "mean", "amax", "amin"):

        def arguments(t: SimpleNamespace, reduce: str = reduce) -> tuple[Any, ...]:
            return t.table, 0, t.grid, t.signs if reduce == "prod" else t.rows, reduce

        yield Write("scatter_reduce_", reduce, arguments)
        yield Write("scatter_reduce_", f"{reduce}, include_self=False", arguments, {"include_self": False})
    yield Write("index_add_", "", lambda t: (t.table, 0, t.ids, t.rows))
    yield Write("index_copy_", "", lambda t: (t.table, 0, t.ids, t.rows))
    yield Write("index_fill_", "a number", lambda t: (t.table, 0, t.ids, 1.5))
    yield Write("index_fill_", "a tensor", lambda t: (t.table, 0, t.ids, t.number))
    for suffix, keywords in [("", {}), (", accumulate", {"accumulate": True})]:
        yield Write("index_put_", f"1 index{suffix}", lambda t: (t.table, (t.ids,), t.rows), keywords)
        yield Write("index_put_", f"2 indices{suffix}", lambda t: (t.table, t.pairs, t.rows), keywords)
    for reduce in ("sum", "mul", "mean", "min", "max"):

        def by_group(t: SimpleNamespace, reduce: str = reduce) -> tuple[Any, ...]:
            return t.signs if reduce == "mul" else t.rows, t.ids, 0, t.table

        yield Write("torch_scatter.scatter", f"{reduce}, out=", by_group, {"reduce": reduce})
    yield Write("torch_scatter.segment_coo", "segment_coo sum, out=", lambda t: (t.rows, t.sorted_ids, t.table))


WRITES = {
    f"{write.op} {write.name}": write
    for layout in _LAYOUTS
    for write in (replace(each, layout=layout) for each in _writes())
}
