"""The public controls: options, and the points where deferred faults come out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from safeops._faults import ledger
from safeops._faults.channel import channel
from safeops._faults.errors import SafeOpsError
from safeops._faults.settings import settings, validated


def configure(**options: str | None) -> None:
    """Sets the process's defaults for `on_fault` and `finite`. One that is not given stays as it is."""
    settings.configure(validated(**options))


def options(**options: str | None) -> contextlib._GeneratorContextManager[None]:
    """Sets `on_fault` and `finite` for a `with` block, on every thread. Ends with `check()`."""
    return _options(validated(**options))


@contextlib.contextmanager
def _options(chosen: dict[str, str]) -> Iterator[None]:
    block = object()
    try:
        settings.enter(block, chosen)
        yield
    finally:
        settings.leave(block)
    check()  # not while another exception is on its way out: the fault then stays pending


def check() -> None:
    """Waits for the checks in flight, and raises the earliest deferred fault, if there is one."""
    channel.wait()
    if error := ledger.take_pending():
        raise error


@contextlib.contextmanager
def collect() -> Iterator[list[SafeOpsError]]:
    """Lists the faults of a `with` block, earliest first, instead of raising them.

    Ops inside do not wait. The list is filled when the block ends.
    """
    errors: list[SafeOpsError] = []
    faults: ledger.Merged = {}
    channel.wait_for_replays()
    ledger.collectors.append(faults)
    try:
        yield errors
    finally:
        try:
            channel.wait()
        finally:
            ledger.collectors[:] = [other for other in ledger.collectors if other is not faults]
            errors += [fault.to_error() for fault in ledger.earliest_first(faults)]
