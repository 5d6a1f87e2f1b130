"""Times calls against each other. They take turns, so that a noisy neighbour slows them alike."""

from __future__ import annotations

import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

Row = dict[str, Any]
Scope = Callable[[], AbstractContextManager[Any]]

_SECONDS_A_SAMPLE = 0.002
_FILLER_BYTES = 256 << 20  # several times any GPU's L2 cache
_FILLS = 16


@dataclass(frozen=True)
class Timed:
    call: Callable[[], object]
    scope: Scope = nullcontext  # entered around a sample, off the clock


@dataclass(frozen=True)
class Rounds:
    """At least `least`, then more until `most` or until each contender has had `seconds` on average."""

    least: int = 5
    most: int = 21
    seconds: float = 0.1
    slow_seconds: float = math.inf  # once each has had this long, three rounds will do


def take_turns(samplers: Mapping[str, Callable[[], float]], rounds: Rounds) -> dict[str, list[float]]:
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    start = time.perf_counter()
    for turn in range(rounds.most):
        each = (time.perf_counter() - start) / len(names)
        if (turn >= rounds.least and each > rounds.seconds) or (turn >= 3 and each > rounds.slow_seconds):
            break
        # Back and forth, so that nobody always inherits the same neighbour's cache and heap.
        for name in reversed(names) if turn % 2 else names:
            samples[name].append(samplers[name]())
    return samples


def summary(samples: Mapping[str, list[float]], prefix: str = "") -> Row:
    """Medians, and the first and third quartiles."""
    quartiles = {
        name: statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
        for name, times in samples.items()
    }
    return {
        f"{prefix}seconds": {name: median for name, (_, median, _) in quartiles.items()},
        f"{prefix}quartiles": {name: [low, high] for name, (low, _, high) in quartiles.items()},
        f"{prefix}rounds": min(map(len, samples.values())),
    }


def compare(contenders: Mapping[str, Timed], device: torch.device, rounds: Rounds) -> Row:
    """Wall time for one call of each, and on a GPU kernel time too. The caller has run each once already."""
    row = summary(take_turns({name: _wall_sampler(timed, device) for name, timed in contenders.items()}, rounds))
    if device.type == "cuda":
        samplers = {name: functools.partial(kernel_seconds, timed, device) for name, timed in contenders.items()}
        row |= summary(take_turns(samplers, rounds), "kernel_")
    return row


def _wall_sampler(timed: Timed, device: torch.device) -> Callable[[], float]:
    """Its first sample also finds how many calls make one long enough."""
    calls = 0

    def sample() -> float:
        nonlocal calls
        if calls == 0:
            calls, once = 1, wall_seconds(timed, 1, device)
            if once >= _SECONDS_A_SAMPLE:
                return once
            calls = max(1, round(_SECONDS_A_SAMPLE / wall_seconds(timed, 3, device)))
        return wall_seconds(timed, calls, device)

    return sample


def wall_seconds(timed: Timed, calls: int, device: torch.device) -> float:
    call = timed.call
    with timed.scope():
        _wait(device)
        gc.disable()  # a collection would land on whoever runs at that moment
        try:
            start = time.perf_counter()
            for _ in range(calls):
                call()
            _wait(device)
            return (time.perf_counter() - start) / calls
        finally:
            gc.enable()


def kernel_seconds(timed: Timed, device: torch.device) -> float:
    """The time between two events around one call, which is queued while the GPU is still busy.

    That hides the host's share, unless the call itself waits. The busywork also empties the cache.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with timed.scope():
        for _ in range(_FILLS):
            _filler(device).zero_()
        start.record()
        timed.call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1e3


def device_seconds(row: Row) -> dict[str, float]:
    """What the targets are judged by: kernel time on a GPU, wall time on a CPU."""
    return row.get("kernel_seconds", row["seconds"])


@functools.cache
def _filler(device: torch.device) -> torch.Tensor:
    return torch.empty(_FILLER_BYTES, dtype=torch.uint8, device=device)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
