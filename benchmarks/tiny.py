"""Host time of tiny calls over stock's, in processes that take turns.

Stock's process never imports safeops. The guard has a process of its own, since it stays in the dispatcher, idle.
"""

from __future__ import annotations

import importlib
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.plan import Plan, Task, WrongResultError
from benchmarks.stock import STOCK
from benchmarks.timing import Rounds, Row, Scope, Timed, summary, take_turns, wall_seconds
from benchmarks.tiny_calls import TINY_CALLS, TinyCall, bind, tensors
from benchmarks.workers import Workers

DEPTH = 25  # Python frames at the call, as inside a model. Noting a call site may cost time for each
OWN_MODES = ("raise", "defer", "warn")
GUARD_MODES = ("guard raise", "guard defer", "guard idle")

_ROUNDS = Rounds(least=9, most=31, seconds=0.05)
# A turn is several bursts, each far shorter than a time slice, so that on a busy machine some still run undisturbed.
_BURSTS = 4
_SECONDS_A_BURST = 0.0003

_prepared: dict[str, tuple[Timed, int]] = {}  # in a worker: each mode's call, and how many make a burst

Values = tuple[str, list[int], list[float]]  # a tensor's dtype, shape and elements


def tiny_calls(plan: Plan, workers: Workers) -> Iterator[Task]:
    for call in TINY_CALLS.values():
        phases = [phase for phase in plan.phases if phase == "forward" or call.has_backward]
        if phases and plan.wants(call.op, f"{call.case} tiny".strip()):
            yield Task(call.key, partial(_time_call, call, phases, plan, workers))


def _time_call(call: TinyCall, phases: list[str], plan: Plan, workers: Workers) -> list[Row]:
    def ask(mode: str, function: Callable[..., Any], *arguments: Any) -> Any:
        process = "own ops" if mode in OWN_MODES else mode.split()[0]
        # With more threads, stock would pay to wake them for some of these calls.
        return workers.call(f"tiny {process}", function, mode, *arguments, OMP_NUM_THREADS="1")

    modes, rows = [*(() if call.stock_only else OWN_MODES), *(GUARD_MODES if call.is_guarded else ())], []
    for phase in phases:
        expected = ask("stock", _prepare, call.key, phase, plan)
        for mode in modes:
            if not _agree(ask(mode, _prepare, call.key, phase, plan), expected):
                raise WrongResultError(f'safeops differs from stock in {phase}, in "{mode}"')
        samplers = {mode: partial(ask, mode, _sample, plan.device) for mode in ("stock", *modes)}
        samples = take_turns(samplers, plan.rounds(_ROUNDS))
        labels = {"op": call.op, "case": call.case, "phase": phase, "grad": phase == "backward"}
        rows += [labels | {"mode": mode} | cost(samples["stock"], samples[mode]) for mode in modes]
    return rows


def cost(stock: list[float], ours: list[float]) -> Row:
    """A ratio of the quickest samples, since noise only ever adds time."""
    least = {"stock": min(stock), "safeops": min(ours)}
    return {"cost": min(ours) / min(stock), "least_seconds": least} | summary({"stock": stock, "safeops": ours})


def _agree(actual: list[Values], expected: list[Values]) -> bool:
    if [values[:2] for values in actual] != [values[:2] for values in expected]:
        return False
    for (name, _, ours), (_, _, theirs) in zip(actual, expected, strict=True):
        dtype, pair = getattr(torch, name), torch.tensor([ours, theirs], dtype=torch.float64)
        rounding = 8 * torch.finfo(dtype).eps * pair[1].abs().max().clamp(min=1) if dtype.is_floating_point else 0
        if not (pair[0] - pair[1]).abs().max() <= rounding:  # NaN fails too
            return False
    return True


def _prepare(mode: str, key: str, phase: str, plan: Plan) -> list[Values]:
    """Returns the first call's result and gradients."""
    warnings.filterwarnings("ignore", "index_reduce")
    call, inputs = TINY_CALLS[key], tensors(getattr(torch, plan.dtypes[0]), plan.device, phase == "backward")
    timed = Timed(bind(call, importlib.import_module("safeops") if mode in OWN_MODES else STOCK, inputs), _scope(mode))
    with timed.scope():
        result = timed.call()
    results = result if phase == "backward" else [inputs.table if call.in_place else result]
    first = list(map(_values, results))
    calls = 1 if plan.quick else math.ceil(_SECONDS_A_BURST / _quickest_burst(timed, 3, plan.device))
    _prepared[mode] = timed, calls
    return first


def _values(tensor: Tensor) -> Values:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), tensor.flatten().tolist()


def _scope(mode: str) -> Scope:
    """`finite` keeps its default."""
    if mode == "stock":
        return nullcontext
    safeops = importlib.import_module("safeops")
    if mode == "guard idle":
        with safeops.guard():
            return nullcontext
    return partial(safeops.options if mode in OWN_MODES else safeops.guard, on_fault=mode.split()[-1])


def _sample(mode: str, device: torch.device) -> float:
    if mode == "stock" and "safeops" in sys.modules:
        raise WrongResultError("the process that times stock has imported safeops")
    return _quickest_burst(*_prepared[mode], device)


def _quickest_burst(timed: Timed, calls: int, device: torch.device) -> float:
    seconds = []
    with timed.scope():
        for _ in range(_BURSTS):
            seconds.append(_seconds(Timed(timed.call), calls, device))
    return min(seconds)


def _seconds(timed: Timed, calls: int, device: torch.device, depth: int | None = None) -> float:
    """Recurses until `wall_seconds`, which makes the calls, is frame number DEPTH."""
    if depth is None:
        depth, frame = 0, inspect.currentframe()
        while frame:
            depth, frame = depth + 1, frame.f_back
    return wall_seconds(timed, calls, device) if depth + 1 >= DEPTH else _seconds(timed, calls, device, depth + 1)
