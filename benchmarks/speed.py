"""The ops' speed beside their rivals': as they come, without huge pages, and into reused memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import safeops
from benchmarks.case import Case, selected
from benchmarks.contenders import names_for
from benchmarks.inputs import Maker
from benchmarks.plan import Plan, Task, WrongResultError
from benchmarks.timing import Rounds, Row, Timed, compare
from benchmarks.workers import Workers
from benchmarks.workloads import WORKLOADS


def ops(plan: Plan, workers: Workers) -> Iterator[Task]:
    for workload, dtype in selected(plan):
        yield Task(f"{workload.key}, {dtype}", partial(_time_op, workload.key, dtype, plan))


def small_pages(plan: Plan, workers: Workers) -> Iterator[Task]:
    """In a process of its own, because advice once given stays with the heap."""
    plan = replace(plan, dtypes=plan.dtypes[:1], contenders=("stock", "safeops"))
    for workload, dtype in selected(plan) if plan.device.type == "cpu" else ():
        run = partial(workers.call, "small pages", _time_op, workload.key, dtype, plan, SAFEOPS_HUGE_PAGES="0")
        yield Task(f"{workload.key}, {dtype}", run)


def reused_output(plan: Plan, workers: Workers) -> Iterator[Task]:
    for dtype in plan.dtypes:
        for rows, width in [(50257, 768), (32000, 4096)]:
            name = f"{rows}x{width}, 8192 uniform ids, out="
            if plan.wants("index_select", name):
                yield Task(f"{name}, {dtype}", partial(_time_reused_output, name, rows, width, dtype, plan))


def with_speedup(row: Row) -> Row:
    row["speedup"] = row["seconds"]["stock"] / row["seconds"]["safeops"]
    if kernels := row.get("kernel_seconds"):
        # "raise" launches the kernels of "defer", and then waits. Only in place does it launch more.
        ours = "deferred" if "deferred" in kernels and row.get("group") != "in-place" else "safeops"
        row["kernel_speedup"] = kernels["stock"] / kernels[ours]
        kernels["safeops"] = kernels[ours]
        row["kernel_quartiles"]["safeops"] = row["kernel_quartiles"][ours]
    return row


def _time_op(key: str, dtype: str, plan: Plan) -> list[Row]:
    case, rows = Case(WORKLOADS[key], dtype, plan), []
    for phase in case.phases:
        case.skipped = {}
        with case.mode():
            calls = case.verified_calls(names_for(case.workload, dtype, plan), phase)
            times = compare(calls, plan.device, plan.rounds())
        rows.append(with_speedup(case.row(phase) | times | {"skipped": case.skipped}))
    return rows


def _time_reused_output(name: str, rows: int, width: int, dtype: str, plan: Plan) -> list[Row]:
    make = Maker(getattr(torch, dtype), plan.device, 64 if plan.quick else 1)
    table, count = make.normal(make.table(rows), width), make.batch(8192)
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
    return [with_speedup(labels | compare(calls, plan.device, plan.rounds(Rounds(21, 21))))]
