"""Remembers the calls that did not wait, so that a record read later can be explained.

A launch carries two numbers. Its record, one for each site, is where the device keeps a fault. Its
context names everything else about the call, shapes included, and comes back with the fault.
"""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from typing import Any, NamedTuple, Protocol

from safeops import _native
from safeops._faults import ledger
from safeops._faults.fault import Fault
from safeops._faults.finding import Finding, Site
from safeops._faults.forks import in_forked_child
from safeops._faults.ledger import Destination

_MOST_CONTEXTS = 16_384
# Sites past the size of the pool share these, so a shared record still reaches the right place.
SHARED_RECORDS = {"defer": 0, "warn": 1, "collect": 2}


class RawFault(NamedTuple):
    offence: int
    position: int  # row-major, in the space that the kernel walked
    index: int  # type: ignore[assignment]
    value: bytes
    count: int  # type: ignore[assignment]
    lowest: int
    highest: int
    ticket: int
    context: int
    repeats: int


class Explainer(Protocol):
    """An op's hashable account of one call. It holds no tensor."""

    def explain(self, raw: RawFault) -> Finding: ...


class Call(NamedTuple):
    site: Site
    destination: Destination
    explainer: Explainer | None

    def fault(self, raw: RawFault) -> Fault:
        return Fault(self.site, self.explainer.explain(raw) if self.explainer else None, raw.ticket, raw.repeats)


class _Channel:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.is_used = False
        self.guards_weights = False  # a call that an optimizer step must wait for may be in flight
        self.is_waiting = False  # then `guards_weights` is cleared, but the faults are not yet filed
        self._replays_guard_weights = False
        self._lock = threading.RLock()
        self._drain_lock = threading.RLock()
        self._serials = itertools.count(1)
        self._routes: OrderedDict[Call, int] = OrderedDict()  # least recently used first
        self._captured_routes: dict[Call, int] = {}  # for good: a graph can be replayed at any time
        self._records: dict[object, int] = {}
        self._latest: dict[int, Call] = {}  # by record, for a call whose context was dropped

    @property
    def has_graphs(self) -> bool:
        return bool(self._captured_routes)

    def route(self, call: Call) -> int:
        with self._lock:
            route = self._routes.get(call)
            if route is not None:
                self._routes.move_to_end(call)
                return route
            if len(self._routes) >= _MOST_CONTEXTS:
                self._routes.popitem(last=False)
            route = self._routes[call] = self._new_route(call, (call.site, call.destination))
            return route

    def captured_route(self, call: Call) -> int:
        with self._lock:
            if call not in self._captured_routes:
                self._captured_routes[call] = self._new_route(call, call)
            self._replays_guard_weights |= call.destination == "defer"
            self.guards_weights |= self._replays_guard_weights
            return self._captured_routes[call]

    def _new_route(self, call: Call, owner: object) -> int:
        self.is_used = True
        record = self._records.get(owner, len(SHARED_RECORDS) + len(self._records))
        if record < _native.library.DEFERRED_RECORDS:
            self._records[owner] = record
        else:
            record = SHARED_RECORDS[call.destination if isinstance(call.destination, str) else "collect"]
        self._latest[record] = call
        shift: int = _native.library.CONTEXT_SHIFT
        context = next(self._serials) << shift | record
        return context << shift | record

    def poll(self) -> None:
        """Files the faults whose bell has rung. With none, it costs one load from host memory."""
        if not _native.library.has_rung():
            return
        try:  # around `acquire` too, since an interrupt can arrive as it returns
            if self._drain_lock.acquire(blocking=False):
                self._drain(only_rung=True)
        finally:
            try:  # noqa: SIM105  (an interrupt could arrive in `suppress` as well)
                self._drain_lock.release()
            except RuntimeError:  # another thread has it
                pass

    def wait(self) -> None:
        """Waits for every call that did not, and files their faults."""
        if not self.is_used:
            return
        with self._drain_lock:
            guarded, was_waiting, is_done = self.guards_weights, self.is_waiting, False
            try:
                self.is_waiting, self.guards_weights = True, self._replays_guard_weights
                is_done = self._drain(only_rung=False)
            finally:
                if guarded and not is_done:
                    self.guards_weights = True
                self.is_waiting = was_waiting

    def wait_for_replays(self) -> None:
        """Before a collect() block opens, or it would take the faults of earlier replays."""
        if self.has_graphs:
            self.wait()

    def _drain(self, only_rung: bool) -> bool:
        """False if nothing could be read, as during the capture of a graph."""
        records: list[tuple[Any, ...]] = []
        try:
            return bool(_native.library.drain(only_rung, records))
        except RuntimeError:
            if only_rung:  # left to the next wait: the op that polls may not even use that device
                return False
            raise
        finally:  # an interrupt during the wait arrives here, when the device has forgotten them
            if records:
                raws = sorted(map(RawFault._make, records), key=lambda raw: raw.ticket)
                ledger.file([self._identify(raw) for raw in raws])

    def _identify(self, raw: RawFault) -> tuple[Fault, Destination]:
        shift = _native.library.CONTEXT_SHIFT
        with self._lock:
            entries = itertools.chain(self._captured_routes.items(), reversed(self._routes.items()))
            call, route = next((entry for entry in entries if entry[1] >> shift == raw.context), (None, 0))
            if call is None:
                call = self._latest[raw.context % (1 << shift)]._replace(explainer=None)
            is_replay = self._captured_routes.get(call) == route
        # A graph outlives the block that it was captured in, so a replay goes to the block open now.
        destination = len(ledger.collectors) if is_replay and ledger.collectors else call.destination
        return call.fault(raw), destination


channel = _Channel()
in_forked_child(channel.reset)
