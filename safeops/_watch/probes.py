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

from safeops import _torch_internals
from safeops._faults import deferred
from safeops._faults.explain import ValueScan, dtype_name
from safeops._faults.fault import Fault
from safeops._faults.finding import Finding, Site
from safeops._faults.place import Place
from safeops._faults.reports import RawFault, as_operands, explainer
from safeops._native import library

_ORDERED_DTYPES = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
# The error slots that watches may take from the pool. Reusing them costs one wait.
_MOST_IN_FLIGHT = 2048


def is_queued(tensor: Tensor) -> bool:
    """Whether a scan's result comes late. If so, work that only a bad result calls for is done regardless."""
    return not tensor.is_cpu or library.is_simulating()


class Probe:
    """What one tensor held at one moment. It is complete after the next wait."""

    __slots__ = (
        "device",
        "dtype",
        "finding",
        "has_left",
        "largest",
        "may_be_mask",
        "sequence_number",
        "shape",
        "suffix",
    )

    def __init__(self, values: Tensor, suffix: str, may_be_mask: bool) -> None:
        self.device, self.dtype, self.shape = values.device, values.dtype, values.shape
        self.suffix, self.may_be_mask = suffix, may_be_mask
        self.finding: Finding | None = None  # the first non-finite element
        self.largest: tuple[Tensor, Tensor] | None = None  # and its flat position
        self.has_left = False  # the model, as a gradient
        self.sequence_number = 0

    def explain(self, raw: RawFault) -> Finding:
        return ValueScan(self.suffix, dtype_name(self.dtype), self.shape).explain(raw)

    def take(self, raw: RawFault) -> None:
        self.finding, self.sequence_number = self.explain(raw), raw.sequence_number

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
        if not _queue.launch(values, probe):  # a graph's replays run no hooks
            return None
    elif raw := library.probe_now(values):
        probe = Probe(values, suffix, may_be_mask)
        probe.take(RawFault(*raw))
    else:
        return None
    if probe.finding:
        may_be_mask &= probe.finding.value == -math.inf
    # The scan gives the first offender only, and a mask may come before a NaN. A maximum finds that.
    if may_be_mask and probe.dtype in _ORDERED_DTYPES and values.numel() > 1:
        probe.largest = values.reshape(-1).max(0)
    return probe


@explainer
class _ProbeSlot(NamedTuple):
    """Explains an error slot by the probe that has it now."""

    number: int

    @property
    def site(self) -> Site:
        return Site("watch", str(self.number), "forward", Place(None, None, None), torch.device("cpu"))

    def explain(self, raw: RawFault) -> Finding:
        return _queue.probes[self.number].explain(raw)

    def deliver(self, fault: Fault) -> None:
        probe = _queue.probes[self.number]
        probe.finding, probe.sequence_number = fault.finding, fault.sequence_number


class _Queue:
    """Gives each probe in flight an error slot of its own, so that a mask's never hides a NaN's."""

    def __init__(self) -> None:
        self.probes: list[Probe] = []
        self._lock = threading.RLock()

    def launch(self, values: Tensor, probe: Probe) -> bool:
        """False during the capture of a graph."""
        with self._lock:
            if len(self.probes) >= _MOST_IN_FLIGHT:
                if values.is_cuda and torch.cuda.is_current_stream_capturing():
                    return False
                self._empty()
            self.probes.append(probe)
            outcome = library.queue_probe(values, _operands(len(self.probes) - 1))
            if outcome == "out of slots":
                self._empty()
                if raw := library.probe_now(values):
                    probe.take(RawFault(*raw))
            return bool(outcome != "capturing")

    def _empty(self) -> None:
        deferred.wait()
        self.probes = []

    def release(self, probes: list[Probe], count: int) -> None:
        with self._lock:
            if self.probes is probes and len(probes) == count:
                self.probes = []


_queue = _Queue()


@functools.cache
def _operands(number: int) -> str:
    return as_operands(_ProbeSlot(number))


def before_wait() -> Callable[[], None]:
    """Returns what frees the records after that wait, unless another thread has launched a probe since."""
    return functools.partial(_queue.release, _queue.probes, len(_queue.probes))
