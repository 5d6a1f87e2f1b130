"""Remembers the latest batches of every DataLoader, with the keys that they were made from."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from safeops import _nested, _torch_internals
from safeops._faults.forks import in_forked_child
from safeops._native import library
from safeops._torch_internals import Fetch

# A trainer may fetch a whole accumulation before it uses any, and a deferred fault is read later still.
MOST_BATCHES, MOST_BYTES = 32, 64 << 20
FEWEST_BATCHES = 2  # wrappers fetch one ahead


class Batch:
    __slots__ = ("blamed_at", "fetch", "reread", "sequence_number", "size", "tensors", "versions")

    def __init__(self, fetch: Fetch, data: object) -> None:
        self.fetch, self.sequence_number = fetch, library.sequence_number()
        # Aliases, which see a later write and hold no graph. The program's containers stay its own.
        self.tensors = {path: each.detach() for path, each in _nested.tensors_in(data, "batch") if is_plain(each)}
        self.versions = list(map(_torch_internals.version, self.tensors.values()))
        self.size = sum(each.nbytes for each in self.tensors.values())
        self.blamed_at: set[Hashable] = set()
        self.reread: dict[Hashable, tuple[Any, ...]] = {}

    def unchanged_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A write in place may have moved rows."""
        for (path, tensor), version in zip(self.tensors.items(), self.versions, strict=True):
            if _torch_internals.version(tensor) == version:
                yield path, tensor


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


_holders: set[Hashable] = set()
_recent: collections.deque[Batch] = collections.deque()
_bytes = 0
_lock = threading.RLock()


def recent() -> list[Batch]:
    with _lock:
        return list(_recent)


def start_noting(holder: Hashable) -> None:
    _install()
    _holders.add(holder)


@contextlib.contextmanager
def noting() -> Iterator[None]:
    holder = object()
    try:
        start_noting(holder)
        yield
    finally:
        _holders.discard(holder)
        if not _holders:
            _forget()


@functools.cache
def _install() -> None:
    _torch_internals.observe_loaders(_holders, _note)


def _note(fetch: Fetch, data: object) -> None:
    global _bytes
    batch = Batch(fetch, data)
    with _lock:
        _recent.append(batch)
        _bytes += batch.size
        while len(_recent) > MOST_BATCHES or (_bytes > MOST_BYTES and len(_recent) > FEWEST_BATCHES):
            _bytes -= _recent.popleft().size


def _forget() -> None:
    global _bytes
    with _lock:
        _recent.clear()
        _bytes = 0


def _reset() -> None:
    global _lock
    _lock = threading.RLock()
    _forget()


in_forked_child(_reset)
