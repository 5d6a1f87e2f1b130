"""Remembers the latest batches of every DataLoader, with the keys that they were made from."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops import _nested, _torch_internals
from safeops._faults.forks import in_forked_child
from safeops._native import library
from safeops._torch_internals import Fetch

# A trainer may fetch a whole accumulation before it uses any, and a deferred fault is read later still.
MOST_BATCHES, MOST_BYTES = 32, 64 << 20
FEWEST_BATCHES = 2  # wrappers fetch one ahead
MOST_TENSORS = 64  # of one batch
_MOST_BYTES_TO_COPY = 256 << 10
# A worker's tensor holds a file descriptor and a part of /dev/shm, and a container has little of either.
_SHARED_WEIGHT, _LEAST_SHARED_BYTES = 8, 512 << 10


class _Held(NamedTuple):
    tensor: Tensor  # a copy, or an alias
    version: int | None  # of an alias
    original: weakref.ref[Tensor]


class Batch:
    __slots__ = ("_held", "blamed_at", "fetch", "reread", "sequence_number", "size")

    def __init__(self, fetch: Fetch, data: object) -> None:
        self.fetch, self.sequence_number, self.size = fetch, library.sequence_number(), 0
        self.blamed_at: set[Hashable] = set()
        self.reread: dict[Hashable, tuple[Any, ...]] = {}
        self._held: dict[str, _Held] = {}
        for path, tensor in tensors_of(data)[:MOST_TENSORS]:
            # Programs change ids and labels in place. A watch knows floats by their memory.
            if not tensor.is_floating_point() and (size := tensor.nbytes) <= _MOST_BYTES_TO_COPY:
                self._held[path] = _Held(tensor.clone(), None, weakref.ref(tensor))
            else:
                self._held[path] = _Held(tensor.detach(), _torch_internals.version(tensor), weakref.ref(tensor))
                size = tensor.untyped_storage().nbytes()
                size = max(size * _SHARED_WEIGHT, _LEAST_SHARED_BYTES) if tensor.is_cpu and tensor.is_shared() else size
            self.size += size

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Without those that were written to since, which may have moved rows."""
        return {
            path: tensor
            for path, (tensor, version, _) in self._held.items()
            if version is None or version == _torch_internals.version(tensor)
        }

    def shares_memory(self, path: str, other: Tensor) -> bool:
        original = self._held[path].original()
        return original is not None and _torch_internals.shares_storage(original, other)


def tensors_of(data: object) -> list[tuple[str, Tensor]]:
    found = _nested.tensors_in(data, "batch")
    if not found:  # a class of the program's own, or torch_geometric's
        found = _nested.tensors_in(
            data.to_dict() if hasattr(data, "to_dict") else getattr(data, "__dict__", None), "batch"
        )
    return [(path, tensor) for path, tensor in found if _is_plain(tensor)]


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return type(tensor) is Tensor and tensor.layout is torch.strided and not is_special


_holders: set[Hashable] = set()
_batches_ahead: dict[Hashable, int] = {}
_recent: collections.deque[Batch] = collections.deque()
_bytes = 0
_lock = threading.RLock()


def recent() -> list[Batch]:
    with _lock:
        return list(_recent)


def start_noting(holder: Hashable) -> None:
    with _lock:  # the cache would let two threads in
        _install()
    _holders.add(holder)


@contextlib.contextmanager
def noting(batches_ahead: int = 0) -> Iterator[None]:
    """A trainer that is known to hold `batches_ahead` at a time has that many kept, whatever their size."""
    holder = object()
    try:
        _batches_ahead[holder] = batches_ahead
        start_noting(holder)
        yield
    finally:
        _batches_ahead.pop(holder, None)
        _holders.discard(holder)
        if not _holders:
            _forget()


@functools.cache
def _install() -> None:
    _torch_internals.observe_loaders(_holders, _note)


@_torch_internals.hidden_from_dynamo
def _note(fetch: Fetch, data: object) -> None:
    global _bytes
    try:
        batch = Batch(fetch, data)
    except Exception:  # a lazy mapping's own code, say, which the program might never have run
        return
    with _lock:
        _recent.append(batch)
        _bytes += batch.size
        fewest = FEWEST_BATCHES + max(list(_batches_ahead.values()), default=0)
        while len(_recent) > fewest and (len(_recent) > MOST_BATCHES or _bytes > MOST_BYTES):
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
