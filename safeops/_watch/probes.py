"""Scans tensors without waiting, and without calling what it finds a fault."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from safeops import _native, _torch_internals
from safeops._faults.channel import SHARED_RECORDS, Call, RawFault, channel
from safeops._faults.fault import Fault
from safeops._faults.finding import Finding, Site
from safeops._faults.place import Place
from safeops._ops.explain import ValueScan

_C = _native.library  # for its constants
_NON_FINITE: int = _C.REJECTS_NAN | _C.REJECTS_INFINITY
_RECORD_BITS: int = (1 << _C.CONTEXT_SHIFT) - 1
_SHARED_RECORDS = frozenset(SHARED_RECORDS.values())
_ORDERED_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
# The records that watches may take from the channel's pool. Reusing them costs one wait.
_MOST_IN_FLIGHT = 2048


def is_queued(tensor: Tensor) -> bool:
    """Whether a scan's result comes late. If so, work that only a bad result calls for is done regardless."""
    return not tensor.is_cpu


class Probe:
    """What one tensor held at one moment. It is complete after the next wait."""

    __slots__ = ("device", "dtype", "finding", "has_left", "largest", "may_be_mask", "shape", "suffix", "ticket")

    def __init__(self, values: Tensor, suffix: str, may_be_mask: bool) -> None:
        self.device, self.dtype, self.shape = values.device, values.dtype, values.shape
        self.suffix, self.may_be_mask = suffix, may_be_mask
        self.finding: Finding | None = None  # the first non-finite element
        self.largest: tuple[Tensor, Tensor] | None = None  # and its flat position
        self.has_left = False  # the model, as a gradient
        self.ticket = 0

    def explain(self, raw: RawFault) -> Finding:
        return ValueScan(self.suffix, self.dtype, self.shape).explain(raw)

    def harm(self) -> Finding | None:
        """A non-finite element, other than the -inf of what may be a mask."""
        finding = self.finding
        if finding is None or finding.value != -math.inf or not self.may_be_mask:
            return finding
        if self.largest is None or (value := self.largest[0].item()) < math.inf:
            return None
        position = torch.unravel_index(self.largest[1].cpu(), self.shape)
        return finding._replace(position=tuple(map(int, position)), value=value)


class Prober:
    """Scans a tensor once, however many modules pass it on unchanged."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[Tensor], int, Probe | None]] = {}

    def forget(self) -> None:
        """Between passes, since a write through `.data` or NumPy leaves no trace."""
        self._seen = {}

    def probe(self, tensor: Tensor, may_be_mask: bool = False) -> Probe | None:
        """None if the tensor is known to be finite, or cannot be read."""
        dtype = tensor.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            return None
        key, version = id(tensor), _torch_internals.version(tensor)
        seen = self._seen.get(key)
        if seen and seen[0]() is tensor and seen[1] == version:
            return seen[2]
        if _torch_internals.dispatch_modes():
            with _torch_internals.hidden_from_dispatch_modes():
                probe = _scan(tensor, may_be_mask)
        else:
            probe = _scan(tensor, may_be_mask)
        if version is not None:
            self._seen[key] = (weakref.ref(tensor), version, probe)
        return probe


def _scan(tensor: Tensor, may_be_mask: bool) -> Probe | None:
    stored = _torch_internals.stored_values(tensor)
    if stored is None:
        return None
    values, suffix = stored
    if values.requires_grad:
        values = values.detach()
    if is_queued(values):
        probe = Probe(values, suffix, may_be_mask)
        status = _queue.launch(values, probe)
    elif status := _native.scan_values(values, _NON_FINITE, 0):
        probe = Probe(values, suffix, may_be_mask)
    else:
        return None
    if status == _C.CAPTURING:  # a graph's replays run no hooks
        return None
    if status == _C.FAULTED:
        raw = RawFault._make(_native.library.last_fault())
        probe.finding, probe.ticket = probe.explain(raw), raw.ticket
        may_be_mask &= probe.finding.value == -math.inf
    # The scan gives the first offender only, and a mask may come before a NaN. A maximum finds that.
    if may_be_mask and probe.dtype in _ORDERED_DTYPES and values.numel() > 1:
        probe.largest = values.reshape(-1).max(0)
    return probe


class _Slot(NamedTuple):
    """Explains a record by the probe that has it now."""

    number: int

    def explain(self, raw: RawFault) -> Finding:
        return _queue.probes[self.number].explain(raw)

    def deliver(self, fault: Fault) -> None:
        probe = _queue.probes[self.number]
        probe.finding, probe.ticket = fault.finding, fault.ticket


class _Queue:
    """Gives each probe in flight a record of its own, so that a mask's record never hides a NaN's."""

    def __init__(self) -> None:
        self.probes: list[Probe] = []
        self._calls: list[Call] = []
        self._lock = threading.RLock()

    def launch(self, values: Tensor, probe: Probe) -> int:
        with self._lock:
            if len(self.probes) >= _MOST_IN_FLIGHT:
                if values.is_cuda and torch.cuda.is_current_stream_capturing():
                    return int(_C.CAPTURING)
                channel.wait()
                self.probes = []
            number = len(self.probes)
            if number == len(self._calls):
                slot = _Slot(number)
                site = Site("watch", str(number), "forward", Place(None, None, None), torch.device("cpu"))
                self._calls.append(Call(site, slot.deliver, slot))
            route = channel.route(self._calls[number])
            if route & _RECORD_BITS in _SHARED_RECORDS:
                # The pool is spent, and a probe must not take a shared record from a real fault.
                channel.wait()
                self.probes = []
                return _native.scan_values(values, _NON_FINITE, 0)
            self.probes.append(probe)
            return _native.scan_values(values, _NON_FINITE, route)

    def release(self, probes: list[Probe], count: int) -> None:
        with self._lock:
            if self.probes is probes and len(probes) == count:
                self.probes = []


_queue = _Queue()


def before_wait() -> Callable[[], None]:
    """Returns what frees the records after that wait, unless another thread has launched a probe since."""
    return functools.partial(_queue.release, _queue.probes, len(_queue.probes))
