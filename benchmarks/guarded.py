"""What the guard adds to whole workloads, measured finely enough to judge a goal of 2%.

Stock's process never imports safeops, and the guard has one of its own. A machine's speed drifts by more than 2%
within a second, so each short sample is compared only with stock's from the same round. Two processes that run the same
code can also differ for as long as they live, so both are started afresh several times.
"""

from __future__ import annotations

import importlib
import importlib.util
import math
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.models import Decoder, small_gpt2
from benchmarks.plan import Plan, Task, UnavailableError, WrongResultError
from benchmarks.timing import Rounds, Row, Timed, summary, take_turns, wall_seconds
from benchmarks.workers import Workers

GENERATION, COMPILED_STEP = "token-by-token generation", "a compiled GPT-2 step"

_STARTS = 5
_LOADED_SHAPE = (512, 128)
_CALLS_A_TURN = 3  # the quickest counts: the first finds the processor's caches as the other process left them

_prepared: dict[str, Timed] = {}  # in a worker

Call = Callable[[], torch.Tensor]
Samples = dict[str, list[float]]  # the seconds of each round, for "stock" and "guard"


class Workload(NamedTuple):
    name: str
    build: Callable[[Plan], Call]
    modes: tuple[str, ...]
    rounds: int  # for each start


def generation(plan: Plan, workers: Workers) -> Iterator[Task]:
    workload = Workload(GENERATION, _generate, ("raise", "defer"), 100)
    if plan.wants("guard", workload.name):
        yield Task(workload.name, partial(_time_workload, workload, plan, workers))


def compiled_step(plan: Plan, workers: Workers) -> Iterator[Task]:
    workload = Workload(COMPILED_STEP, _train_compiled, ("raise",), 60)

    def run() -> list[Row]:
        if importlib.util.find_spec("transformers") is None:
            raise UnavailableError("transformers is not installed")
        return [row | {"backend": _backend(plan)} for row in _time_workload(workload, plan, workers)]

    if plan.wants("guard", workload.name):
        yield Task(workload.name, run)


def loaders(plan: Plan, workers: Workers) -> Iterator[Task]:
    for name, build in [("a loader of token lists", _load_token_lists), ("a loader of ready tensors", _load_tensors)]:
        if plan.wants("guard", name):
            yield Task(name, partial(_time_workload, Workload(name, build, ("raise",), 60), plan, workers))


class _TokenLists(Dataset[dict[str, Any]]):
    def __init__(self) -> None:
        self.rows = torch.randint(30_000, _LOADED_SHAPE).tolist()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: int) -> dict[str, Any]:
        ids = torch.tensor(self.rows[key])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "label": key % 2}


def _load_token_lists(plan: Plan) -> Call:
    loader = DataLoader(_TokenLists(), 32)
    return lambda: torch.cat([batch["label"] for batch in loader])


def _load_tensors(plan: Plan) -> Call:
    """The cheapest loader that there is, where a fixed cost for each batch shows most."""
    ids = torch.randint(30_000, _LOADED_SHAPE, device="cpu")
    loader = DataLoader(TensorDataset(ids, ids[:, 0] % 2), 32)
    return lambda: torch.cat([labels for _, labels in loader])


def _generate(plan: Plan) -> Call:
    return Decoder().eval().generate


def _train_compiled(plan: Plan) -> Call:
    model, tokens = small_gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    compiled = torch.compile(model, fullgraph=True, backend=_backend(plan))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = compiled(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss

    return step


def _backend(plan: Plan) -> str:
    return "aot_eager" if plan.quick else "inductor"


def _time_workload(workload: Workload, plan: Plan, workers: Workers) -> list[Row]:
    starts = [_time_one_start(workload, plan, workers) for _ in range(1 if plan.quick else _STARTS)]
    return [
        {"workload": workload.name, "mode": mode} | cost([start[mode] for start in starts]) for mode in workload.modes
    ]


def _time_one_start(workload: Workload, plan: Plan, workers: Workers) -> dict[str, Samples]:
    def ask(mode: str, function: Callable[..., Any], *arguments: Any) -> Any:
        # With more threads, those of the process that has just had its turn would still be spinning.
        return workers.call("stock" if mode == "stock" else "guard", function, mode, *arguments, OMP_NUM_THREADS="1")

    def sampler(mode: str) -> Callable[[], float]:
        return partial(ask, mode, _sample, plan.device)

    workers.close()
    try:
        expected = ask("stock", _prepare, workload.build, plan)
        for mode in workload.modes:
            actual = ask(mode, _prepare, workload.build, plan)
            if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(actual, expected, strict=True)):
                raise WrongResultError(f'the guard differs from stock in "{mode}"')
        # One mode at a time, so that stock and the guard follow themselves and each other equally often.
        rounds = plan.rounds(Rounds(workload.rounds, workload.rounds))
        return {
            mode: take_turns({"stock": sampler("stock"), "guard": sampler(mode)}, rounds) for mode in workload.modes
        }
    finally:
        workers.close()


def cost(starts: list[Samples]) -> Row:
    """The median over starts of the median ratio in a round."""
    costs = [statistics.median(b / a for a, b in zip(start["stock"], start["guard"], strict=True)) for start in starts]
    samples = {name: [x for start in starts for x in start[name]] for name in ("stock", "guard")}
    return {"cost": statistics.median(costs), "cost_of_each_start": costs} | summary(samples)


def _prepare(mode: str, build: Callable[[Plan], Call], plan: Plan) -> list[float]:
    """Builds, compiles and warms up inside the guard. Returns what the first calls gave: tokens, or losses."""
    scope = nullcontext if mode == "stock" else partial(importlib.import_module("safeops").guard, on_fault=mode)
    torch.manual_seed(0)
    with scope():
        with plan.device:
            call = build(plan)
        _prepared[mode] = Timed(call, scope)
        return [number for _ in range(3) for number in call().flatten().tolist()]


def _sample(mode: str, device: torch.device) -> float:
    if mode == "stock" and "safeops" in sys.modules:
        raise WrongResultError("the process that times stock has imported safeops")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # the same core for both, since cores differ in speed
    timed = _prepared[mode]
    with timed.scope():
        return min(wall_seconds(Timed(timed.call), 1, device) for _ in range(_CALLS_A_TURN))
