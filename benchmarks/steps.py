"""Whole training steps, in processes that take turns.

`guard` leaves idle entries in the dispatcher, and importing safeops hooks every optimizer. So stock
runs in a process that never imports safeops, and `guard` in one of its own.
"""

from __future__ import annotations

import importlib
import importlib.util
import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.models import MODELS
from benchmarks.plan import Plan, Task, UnavailableError, WrongResultError
from benchmarks.stock import STOCK
from benchmarks.timing import Rounds, Row, Scope, Timed, summary, take_turns, wall_seconds
from benchmarks.workers import Workers

_PROCESS_OF = {
    "stock": "stock",
    "anomaly": "stock",
    "raise": "ops",
    "defer": "ops",
    "watch": "ops",
    "watch(model)": "ops",
    "guard": "guard",
}
_UNEDITED = ["stock", "guard", "watch", "watch(model)", "anomaly"]
_SPIN_SECONDS = 0.02  # the last worker's idle threads spin for a moment

_steps: dict[str, Timed] = {}  # in a worker


def small_models(plan: Plan, workers: Workers) -> Iterator[Task]:
    for model in ("GPT", "GCN", "DLRM"):
        if plan.wants("step", model):
            variants = ["stock", "raise", "defer", "guard"]
            yield Task(model, partial(_time_steps, model, variants, plan.rounds(Rounds(15, 15)), plan, workers))


def distilgpt2(plan: Plan, workers: Workers) -> Iterator[Task]:
    def run() -> list[Row]:
        if importlib.util.find_spec("transformers") is None:
            raise UnavailableError("transformers is not installed")
        return _time_steps("distilgpt2", _UNEDITED, plan.rounds(Rounds(11, 11)), plan, workers)

    if plan.wants("step", "distilgpt2"):
        yield Task("distilgpt2", run)


def launch_bound(plan: Plan, workers: Workers) -> Iterator[Task]:
    if plan.wants("step", name := "launch-bound"):
        yield Task(name, partial(_time_steps, name, _UNEDITED, plan.rounds(Rounds(101, 101)), plan, workers))


def _time_steps(model: str, variants: list[str], rounds: Rounds, plan: Plan, workers: Workers) -> list[Row]:
    def sample(variant: str) -> float:
        time.sleep(_SPIN_SECONDS)
        return workers.call(_PROCESS_OF[variant], _time_step, variant, plan.device)

    firsts = {variant: workers.call(_PROCESS_OF[variant], _prepare, model, variant, plan) for variant in variants}
    for variant, numbers in firsts.items():
        if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(numbers, firsts["stock"], strict=True)):
            raise WrongResultError(f"loss and gradient norm are {numbers} with {variant}, {firsts['stock']} with stock")
    row = summary(take_turns({variant: partial(sample, variant) for variant in variants}, rounds))
    for variant in variants:
        workers.call(_PROCESS_OF[variant], _forget, variant)
    speedups = {variant: row["seconds"]["stock"] / row["seconds"][variant] for variant in variants[1:]}
    return [{"model": model, "speedups": speedups} | row]


def _prepare(name: str, variant: str, plan: Plan) -> tuple[float, float]:
    """Builds the model and warms it up. Returns the first step's loss and gradient norm."""
    torch.manual_seed(0)
    ops = importlib.import_module("safeops") if variant in ("raise", "defer") else STOCK
    with plan.device:
        model = MODELS[name](ops, 16 if plan.quick else 1)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 0.01) if name == "DLRM" else torch.optim.AdamW(parameters, 1e-4, fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model()
        loss.backward()
        optimizer.step()
        return loss

    _steps[variant] = Timed(step, _scope(variant, model))
    with _steps[variant].scope():
        loss = step().item()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]).item()
        step()
    return loss, norm


def _scope(variant: str, model: torch.nn.Module) -> Scope:
    if variant == "stock":
        return nullcontext
    if variant == "anomaly":
        warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
        return torch.autograd.detect_anomaly
    safeops = importlib.import_module("safeops")
    if variant == "guard":
        return safeops.guard
    if variant == "watch":
        return safeops.watch
    if variant == "watch(model)":
        return partial(safeops.watch, model)
    return partial(safeops.options, on_fault=variant, finite="all")


def _time_step(variant: str, device: torch.device) -> float:
    if variant == "stock" and "safeops" in sys.modules:
        raise WrongResultError("the process that times stock has imported safeops")
    # A GPU overlaps one step's kernels with the next one's Python, which a single step would not show.
    return wall_seconds(_steps[variant], 10 if device.type == "cuda" else 1, device)


def _forget(variant: str) -> None:
    del _steps[variant]
