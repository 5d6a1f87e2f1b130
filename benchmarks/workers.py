"""Long-lived child processes, for what one process cannot switch on and off."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

import torch

T = TypeVar("T")


class Workers:
    """Each starts at its first call. Only one ever works at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pools: dict[str, ProcessPoolExecutor] = {}

    def call(self, worker: str, function: Callable[..., T], *arguments: Any, **environment: str) -> T:
        if worker in self._pools:
            return self._pools[worker].submit(function, *arguments).result()
        context = multiprocessing.get_context("spawn")
        self._pools[worker] = ProcessPoolExecutor(1, context, use_device, (self._device,))
        with mock.patch.dict(os.environ, environment):
            first = self._pools[worker].submit(function, *arguments)
        return first.result()

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown()


def use_device(device: torch.device) -> None:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
