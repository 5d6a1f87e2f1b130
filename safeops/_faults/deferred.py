"""Fetches the faults of the launches that did not wait."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

from torch import Tensor

from safeops._faults import investigation, pending_faults, reports
from safeops._faults.fault import Fault
from safeops._faults.forks import in_forked_child
from safeops._native import library

_Found = tuple[Fault, pending_faults.Destination]

PATIENCE_AT_EXIT = 5.0  # seconds

_under_investigation: dict[object, list[_Found]] = {}
_lock = threading.RLock()
_is_waiting = False  # then the runtime has forgotten what is in flight, but the faults are not yet filed


def poll() -> None:
    """Files the faults of the devices that have set their host flag, unless another thread is at it."""
    try:  # around `acquire` too, since an interrupt can arrive as it returns
        if _lock.acquire(blocking=False):
            _drain(only_flagged=True)
    finally:
        try:  # noqa: SIM105  (an interrupt could arrive in `suppress` as well)
            _lock.release()
        except RuntimeError:  # another thread has it
            pass


def wait() -> bool:
    """Waits for every launch that did not, and files their faults. False if they could not be read."""
    global _is_waiting
    with _lock:
        held_faults, was_waiting, is_done = library.may_hold_deferred_faults(), _is_waiting, False
        try:
            _is_waiting = True
            library.set_may_hold_deferred_faults(False)
            is_done = _drain(only_flagged=False)
        finally:
            if held_faults and not is_done:
                library.set_may_hold_deferred_faults(True)
            _is_waiting = was_waiting
    return is_done


def settle() -> bool:
    """Waits once for the checks in flight, those of watch() included, and files their faults."""
    conclusions = [begin() for begin in list(pending_faults.watches)]
    try:
        return wait()
    finally:  # a warning filter may have turned a fault into an exception
        for conclude in conclusions:
            conclude()


def is_unsettled() -> bool:
    """Whether a check that an optimizer step must wait for may be in flight."""
    return library.may_hold_deferred_faults() or _is_waiting or bool(pending_faults.watches)


def _drain(only_flagged: bool) -> bool:
    """False if nothing could be read, as during the capture of a graph."""
    found: list[reports.Report] = []
    try:
        return bool(library.drain(only_flagged, found))
    except RuntimeError:
        if only_flagged:  # left to the next wait: the op that polls may not even use that device
            return False
        raise
    finally:  # an interrupt during the wait arrives here, when the device has forgotten them
        if found:
            file(sorted(map(reports.read, found), key=lambda pair: pair[0].sequence_number))


def file(faults: list[_Found], calls: Sequence[Sequence[tuple[str, Tensor]]] = ()) -> None:
    """Investigates faults that are not raised on the spot, and files them."""
    key = object()
    try:
        _under_investigation[key] = faults
        for fault, _ in faults:
            investigation.investigate(fault, calls)
    finally:  # that can take a while, and an interrupt must not lose them
        try:
            pending_faults.file(_claimed([key]))
        finally:
            _under_investigation.pop(key, None)


def _claimed(keys: list[object]) -> Iterator[_Found]:
    """Lazy, so that it runs under the lock that files them: no thread sees a fault twice, or in neither place."""
    for key in keys:
        yield from _under_investigation.pop(key, ())


@contextlib.contextmanager
def ahead_of_daemons() -> Iterator[None]:
    """For the last wait of a process. A daemon thread may never end its investigation, which runs the user's code."""
    global _lock
    if not _lock.acquire(timeout=PATIENCE_AT_EXIT):
        _lock = threading.RLock()
        _lock.acquire()
    try:
        yield
    finally:
        _lock.release()
        pending_faults.file(_claimed(list(_under_investigation)))


def reset() -> None:
    """A forked child has none of its parent's launches."""
    global _lock, _is_waiting
    _lock, _is_waiting = threading.RLock(), False
    _under_investigation.clear()
    library.reset_slots()


in_forked_child(reset)
