"""What each op queues on a GPU, counted without one.

The simulator counts our own kernels, memsets and waits. Its tensors are CPU tensors, so the ATen ops that our C++
calls on them never reach it: the profiler sees those, and unlike a dispatch mode it does not change the path taken.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.autograd.profiler import profile
from torch.autograd.profiler_util import FunctionEvent

import safeops
from benchmarks.launch_calls import LAUNCH_CALLS, LaunchCall, tensors
from benchmarks.plan import Plan, Task, UnavailableError
from benchmarks.timing import Row
from benchmarks.workers import Workers
from tests.simulator import MODULE
from tests.simulator.device import simulator

ALLOWED_WAITS = {"raise": 1, "defer": 0}
EXTRA_LAUNCHES = 1  # over stock's

_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize")
_ATEN_WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique", "_unique2", "bincount"}
# By default an ATen op with a kernel is one launch, and any other is what it calls.
_ATEN_LAUNCHES = {
    **dict.fromkeys(["empty", "empty_strided", "resize_", "set_", "as_strided", "view", "_reshape_alias"], 0),
    **dict.fromkeys(["unfold", "view_as_real", "view_as_complex", "_local_scalar_dense"], 0),
    "copy_": 1,
    "scalar_tensor": 1,
    "nll_loss_backward": 2,  # it fills its result first
}


def launches(plan: Plan, workers: Workers) -> Iterator[Task]:
    for call in LAUNCH_CALLS.values():
        op, _, function = call.op.partition(".")
        if plan.wants(op, f"{function} {call.case}".strip()):
            yield Task(call.key, partial(count_call, call))


def count_call(call: LaunchCall) -> list[Row]:
    """A row for each phase, with every check on."""
    if not MODULE.exists():
        raise UnavailableError("the simulator is not built: run `make simulator`")
    stock = {"forward": call.stock_forward}
    if call.stock_backward is not None:
        stock |= {"forward with gradients": call.stock_forward, "backward": call.stock_backward}
    rows = {
        phase: {"op": call.op, "case": call.case, "phase": phase, "stock": launched.split(), "size_waits": 0}
        for phase, launched in stock.items()
    }
    for phase in rows.keys() - {"backward"}:
        rows[phase]["size_waits"] = call.size_waits
    with simulator().installed():
        for mode in ALLOWED_WAITS:
            with safeops.options(on_fault=mode, finite="all"):
                rows["forward"][mode], _ = count(call.bind(tensors(requires_grad=False))[0])
                if "backward" in rows:
                    forward, leaves = call.bind(tensors(requires_grad=True))
                    rows["forward with gradients"][mode], output = count(forward)
                    backward = partial(torch.autograd.grad, output, leaves, torch.ones_like(output))
                    rows["backward"][mode], _ = count(backward)
            safeops.check()
    return list(rows.values())


def count(call: Callable[[], Any]) -> tuple[Row, Any]:
    """What `call` queues on the installed simulator, and its result."""
    sim, functions = simulator(), ("cudaLaunchKernelEx", "cudaMemcpyAsync", "cudaMemsetAsync", *_WAITS)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    before = sim.counts(*functions)
    with sim.profiled() as own, profile() as recorded:
        result = call()
    calls = {function: total - before[function] for function, total in sim.counts(*functions).items()}
    aten = [name for event in recorded.function_events if event.cpu_parent is None for name in _aten_ops(event)]
    sorts = calls["cudaLaunchKernelEx"] - len(own.kernels)  # CUB's stand-in is the one launch with no name
    return {
        "launches": [
            *own.kernels,
            *["sort"] * sorts,
            *["memcpy"] * calls["cudaMemcpyAsync"],
            *(f"aten::{name}" for name in aten for _ in range(_ATEN_LAUNCHES.get(name, 1))),
        ],
        "memsets": calls["cudaMemsetAsync"],
        "waits": sum(calls[function] for function in _WAITS) + sum(name in _ATEN_WAITS for name in aten),
    }, result


def queued(counted: Row) -> int:
    """A memset costs the host and the stream what a launch does."""
    return len(counted["launches"]) + counted["memsets"]


def allowed(row: Row, mode: str) -> tuple[int, int]:
    """The most launches and memsets, and the most waits."""
    return len(row["stock"]) + EXTRA_LAUNCHES, ALLOWED_WAITS[mode] + row["size_waits"]


def is_within_limits(row: Row, mode: str) -> bool:
    most_queued, most_waits = allowed(row, mode)
    return queued(row[mode]) <= most_queued and row[mode]["waits"] <= most_waits


def _aten_ops(event: FunctionEvent) -> Iterator[str]:
    """The outermost ops that have a kernel. What those call in turn is their CPU code's business."""
    namespace, _, name = event.name.partition("::")
    forwards_to_an_overload = any(child.name == event.name for child in event.cpu_children)
    if namespace == "aten" and (name in _ATEN_LAUNCHES or _has_kernel(name)) and not forwards_to_an_overload:
        yield name
    else:
        for child in event.cpu_children:
            yield from _aten_ops(child)


@functools.cache
def _has_kernel(name: str) -> bool:
    overloads = (f"aten::{name}.{overload}".removesuffix(".default") for overload in getattr(torch.ops.aten, name))
    return any(
        torch._C._dispatch_has_kernel(overload) and torch._C._dispatch_has_kernel_for_dispatch_key(overload, "CPU")
        for overload in overloads
    )
