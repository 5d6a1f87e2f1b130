"""How the ops hold up: at ten times the size, with every index bad, and in memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import safeops
from benchmarks.case import Case, selected
from benchmarks.plan import Plan, Task, UnavailableError, WrongResultError
from benchmarks.timing import Row, Timed, compare, device_seconds
from benchmarks.workers import Workers
from benchmarks.workloads import WORKLOADS

GROWTH = 10
# "O(indices)" as a number: a sort's two keys and two positions of 8 bytes, and its scratch.
BYTES_PER_INDEX = 40
# A process's resident size moves by this much for other reasons.
SLACK_BYTES = 1 << 20
# Makes glibc hand freed blocks back at once, so that the resident size follows what is in use.
NO_HOARDING = {"MALLOC_MMAP_THRESHOLD_": "32768", "MALLOC_TRIM_THRESHOLD_": "0", "SAFEOPS_HUGE_PAGES": "0"}


def scaling(plan: Plan, workers: Workers) -> Iterator[Task]:
    return _on_samples(_time_growth, replace(plan, dtypes=plan.dtypes[:1]))


def bad_indices(plan: Plan, workers: Workers) -> Iterator[Task]:
    # Bad offsets break other rules than a bound, so their faults are not one count of all.
    return _on_samples(_time_bad_indices, replace(plan, dtypes=plan.dtypes[:1]), without="csr")


def memory(plan: Plan, workers: Workers) -> Iterator[Task]:
    return _on_samples(partial(workers.call, "memory", _measure_memory, **NO_HOARDING), plan)


def _on_samples(measure: Callable[[str, str, Plan], list[Row]], plan: Plan, without: str = "check") -> Iterator[Task]:
    """One case of each kind, or with a pattern whatever it names."""
    if plan.device.type == "cuda":
        plan = replace(plan, on_fault="defer")  # so that events see the kernels alone
    for workload, dtype in selected(plan):
        if "sample" in workload.tags or (plan.patterns and workload.tags.isdisjoint(("check", without))):
            yield Task(f"{workload.key}, {dtype}", partial(measure, workload.key, dtype, plan))


def _time_growth(key: str, dtype: str, plan: Plan) -> list[Row]:
    """Forward alone: the dense gradient of a table does not grow with the batch."""
    usual, large = Case(WORKLOADS[key], dtype, plan), Case(WORKLOADS[key], dtype, plan, GROWTH)
    with usual.mode():
        calls = usual.verified_calls(["safeops"], "forward")
        calls |= {f"{name}, large": call for name, call in large.verified_calls(["safeops"], "forward").items()}
        row = usual.row("forward") | compare(calls, plan.device, plan.rounds())
    seconds = device_seconds(row)
    return [row | {"growth": {name: seconds[f"{name}, large"] / seconds[name] for name in ("stock", "safeops")}}]


def _time_bad_indices(key: str, dtype: str, plan: Plan) -> list[Row]:
    """Inside `collect()`, so that a call does all its work and raises nothing."""
    case = Case(WORKLOADS[key], dtype, plan)
    index = case.inputs.index
    calls = {
        "clean": Timed(case.with_index(index), safeops.collect),
        "all bad": Timed(case.with_index(index + case.inputs.limit), safeops.collect),
    }
    with case.mode(), safeops.options(finite="all"):
        for name, timed in calls.items():
            with safeops.collect() as faults:
                timed.call()
            if [fault.count == fault.total for fault in faults] != ([] if name == "clean" else [True]):
                raise WrongResultError(f"with {name} indices, safeops reported {faults}")
        row = case.row("forward") | compare(calls, plan.device, plan.rounds())
    return [row | {"cost": device_seconds(row)["all bad"] / device_seconds(row)["clean"]}]


def _measure_memory(key: str, dtype: str, plan: Plan) -> list[Row]:
    case, rows = Case(WORKLOADS[key], dtype, plan), []
    for phase in case.phases:
        with case.mode():
            calls = case.verified_calls(["safeops"], phase)
            peaks = {name: peak_bytes(timed, plan.device) for name, timed in calls.items()}
        result = case.output if phase == "forward" else case.inputs.values
        result_copy = 0 if case.workload.group == "in-place" else 4 * result.numel()
        allowed = peaks["stock"] + BYTES_PER_INDEX * case.inputs.index.numel() + result_copy + SLACK_BYTES
        rows.append(case.row(phase) | {"peak_bytes": peaks, "allowed_bytes": allowed})
    return rows


def peak_bytes(timed: Timed, device: torch.device) -> int:
    """The most that one call holds at once, its result included.

    On a CPU that is resident memory, since a kernel's own scratch does not pass through torch's allocator.
    """
    with timed.scope():
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            timed.call()
            return torch.cuda.max_memory_allocated() - before
        try:
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        except OSError as error:
            raise UnavailableError(f"cannot reset the peak resident size: {error}") from error
        before = _peak_resident_bytes()
        timed.call()
        return max(_peak_resident_bytes() - before, 0)


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
