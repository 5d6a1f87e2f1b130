"""The ops' speed beside their rivals': as they come, with huge pages for all, and into reused memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import safeops
from benchmarks import few_rows
from benchmarks.case import Case, selected
from benchmarks.contenders import names_for
from benchmarks.limits import NO_HOARDING
from benchmarks.plan import Plan, Task, WrongResultError
from benchmarks.timing import Rounds, Row, Timed, compare
from benchmarks.workers import Workers
from benchmarks.workloads import WORKLOADS


def ops(plan: Plan, workers: Workers) -> Iterator[Task]:
    for workload, dtype in selected(plan):
        measure = partial(_time_op, workload.key, dtype)
        yield Task(f"{workload.key}, {dtype}", partial(_also_with_huge_pages, measure, plan, workers))
    for key, write in few_rows.WRITES.items():
        if "forward" in plan.phases and plan.wants(write.op, write.name):
            yield Task(f"{key}, {plan.dtypes[0]}", partial(_measure_few_rows, key, plan, workers))


def reused_output(plan: Plan, workers: Workers) -> Iterator[Task]:
    for dtype in plan.dtypes:
        for rows, width in [(50257, 768), (32000, 4096)]:
            name = f"{rows}x{width}, 8192 uniform ids, out="
            if plan.wants("index_select", name):
                measure = partial(_time_reused_output, name, rows, width, dtype)
                yield Task(f"{name}, {dtype}", partial(_also_with_huge_pages, measure, plan, workers))


def with_speedup(row: Row) -> Row:
    row["speedup"] = row["seconds"]["stock"] / row["seconds"]["safeops"]
    if kernels := row.get("kernel_seconds"):
        # "raise" launches the kernels of "defer", and then waits. Only in place does it launch more.
        ours = "deferred" if "deferred" in kernels and row.get("group") != "in-place" else "safeops"
        row["kernel_speedup"] = kernels["stock"] / kernels[ours]
        kernels["safeops"] = kernels[ours]
        row["kernel_quartiles"]["safeops"] = row["kernel_quartiles"][ours]
    return row


def _also_with_huge_pages(measure: Callable[[Plan], list[Row]], plan: Plan, workers: Workers) -> list[Row]:
    """Torch reads its switch once, so that takes another process. Ours runs there too, on the same tensors."""
    rows = measure(plan)
    if plan.device.type == "cpu" and "huge-pages" in (plan.contenders or ["huge-pages"]):
        repeats = workers.call("huge pages", measure, replace(plan, is_repeat=True), THP_MEM_ALLOC_ENABLE="1")
        for row, repeat in zip(rows, repeats, strict=True):
            verified = [name for name in repeat["seconds"] if name in row["seconds"]]
            row["huge_pages"] = {
                key: {name: repeat[key][name] for name in verified} for key in ("seconds", "quartiles")
            }
            row["huge_pages"] |= {key: repeat[key] for key in ("rounds", "speedup")}
    return rows


def _measure_few_rows(key: str, plan: Plan, workers: Workers) -> list[Row]:
    (row,) = _also_with_huge_pages(partial(_time_few_rows, key), plan, workers)
    return [row | workers.call("memory", few_rows.measure_memory, key, plan, **NO_HOARDING)]


def _time_few_rows(key: str, plan: Plan) -> list[Row]:
    return [with_speedup(few_rows.time_write(key, plan))]


def _time_op(key: str, dtype: str, plan: Plan) -> list[Row]:
    case, rows = Case(WORKLOADS[key], dtype, plan), []
    for phase in case.phases:
        case.skipped = {}
        with case.mode():
            calls = case.verified_calls(names_for(case.workload, dtype, plan), phase)
            times = compare(calls, plan.device, plan.rounds(Rounds(slow_seconds=0.2)))
        rows.append(with_speedup(case.row(phase) | times | {"skipped": case.skipped}))
    return rows


def _time_reused_output(name: str, rows: int, width: int, dtype: str, plan: Plan) -> list[Row]:
    make = plan.maker(dtype)
    width, count = make.width(width), make.batch(8192)
    table = make.normal(make.table(rows), width)
    index, out = torch.randint(len(table), (count,), device=plan.device), make.zeros(count, width)
    source = table.index_select(0, index)
    on_fault = "defer" if plan.device.type == "cuda" else plan.on_fault
    calls = {
        "stock": Timed(partial(torch.index_select, table, 0, index, out=out)),
        "safeops": Timed(
            partial(safeops.index_select, table, 0, index, out=out),
            partial(safeops.options, finite="all", on_fault=on_fault),
        ),
        "copy": Timed(partial(out.copy_, source)),
    }
    with calls["safeops"].scope():
        calls["safeops"].call()
    if not torch.equal(out, source):
        raise WrongResultError("safeops differs from stock")
    labels = {"op": "index_select", "case": name, "dtype": dtype, "phase": "forward"}
    labels["shapes"] = {"values": list(table.shape), "index": [count]}
    return [with_speedup(labels | compare(calls, plan.device, plan.rounds(Rounds(21, 21))))]
