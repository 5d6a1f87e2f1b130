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
# The records that watches may take from the channel's pool. Reusing them costs one wait.
_MOST_IN_FLIGHT = 2048


def is_queued(tensor: Tensor) -> bool:
    """Whether a scan's result comes late. If so, work that only a bad result calls for is done regardless."""
    return not tensor.is_cpu


class Probe:
    """What one tensor held at one moment. It is complete after the next wait."""

    __slots__ = ("device", "finding", "is_queued", "largest", "may_be_mask", "scan", "ticket")

    def __init__(self, values: Tensor, suffix: str, may_be_mask: bool) -> None:
        self.may_be_mask = may_be_mask
        self.device, self.is_queued = values.device, is_queued(values)
        self.scan = ValueScan(suffix, values.dtype, values.shape)
        self.finding: Finding | None = None  # the first non-finite element
        self.largest: tuple[Tensor, Tensor] | None = None  # and its flat position
        self.ticket = 0

    def harm(self) -> Finding | None:
        """A non-finite element, other than the -inf of what may be a mask."""
        finding = self.finding
        if finding is None or finding.value != -math.inf or not self.may_be_mask:
            return finding
        if self.largest is None or (value := self.largest[0].item()) < math.inf:
            return None
        position = torch.unravel_index(self.largest[1].cpu(), self.scan.shape)
        return finding._replace(position=tuple(map(int, position)), value=value)


class Prober:
    """Scans a tensor once, however many modules pass it on unchanged."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[Tensor], int, Probe]] = {}

    def forget(self) -> None:
        """Between passes, since a write through `.data` or NumPy leaves no trace."""
        self._seen = {}

    def probe(self, tensor: Tensor, may_be_mask: bool = False) -> Probe | None:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return None
        version = _torch_internals.version(tensor)
        seen = self._seen.get(id(tensor))
        if seen and seen[0]() is tensor and seen[1] == version:
            return seen[2]
        with _torch_internals.hidden_from_dispatch_modes():
            probe = _scan(tensor, may_be_mask)
        if probe and version is not None:
            self._seen[id(tensor)] = (weakref.ref(tensor), version, probe)
        return probe


def _scan(tensor: Tensor, may_be_mask: bool) -> Probe | None:
    stored = _torch_internals.stored_values(tensor)
    if stored is None or not stored[0].numel():
        return None
    values = stored[0].detach()
    probe = Probe(values, stored[1], may_be_mask)
    status = _queue.launch(values, probe) if probe.is_queued else _native.scan_values(values, _NON_FINITE, 0)
    if status == _C.CAPTURING:  # a graph's replays run no hooks
        return None
    if status == _C.FAULTED:
        raw = RawFault._make(_native.library.last_fault())
        probe.finding, probe.ticket = probe.scan.explain(raw), raw.ticket
    # The scan gives the first offender only, and a mask may come before a NaN. A maximum finds that.
    may_hide = probe.is_queued or (probe.finding and probe.finding.value == -math.inf)
    if may_be_mask and may_hide and values.is_floating_point() and values.element_size() > 1:
        probe.largest = values.reshape(-1).max(0)
    return probe


class _Slot(NamedTuple):
    """Explains a record by the probe that has it now."""

    number: int

    def explain(self, raw: RawFault) -> Finding:
        return _queue.probes[self.number].scan.explain(raw)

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
            if route % (1 << _C.CONTEXT_SHIFT) in SHARED_RECORDS.values():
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
