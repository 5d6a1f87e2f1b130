"""Times functions against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_SECONDS_A_SAMPLE = 0.003


def median_seconds(
    functions: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """Wall time for one call of each. They take turns, so that a noisy neighbour slows them alike."""
    calls = {}
    for name, function in functions.items():
        _sample(function, 2, device)
        calls[name] = max(1, round(_SECONDS_A_SAMPLE / _sample(function, 3, device)))
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            samples[name].append(_sample(function, calls[name], device))
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _sample(function: Callable[[], object], calls: int, device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    _wait(device)
    return (time.perf_counter() - start) / calls


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
