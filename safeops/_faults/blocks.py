"""The public controls: options, and the points where deferred faults come out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from safeops._faults import ledger, ranks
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


def settle() -> None:
    """Waits once for the checks in flight, those of watch() included, and files their faults."""
    conclusions = [begin() for begin in list(ledger.watches)]
    try:
        channel.wait()
    finally:  # a warning filter may have turned a fault into an exception
        for conclude in conclusions:
            conclude()


def check() -> None:
    """Waits for the checks in flight, and raises the earliest deferred fault, if there is one."""
    settle()
    if error := ledger.take_pending():
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other, and the caller's tensors


@contextlib.contextmanager
def collect(
    *, all_ranks: bool = False, group: torch.distributed.ProcessGroup | None = None
) -> Iterator[list[SafeOpsError]]:
    """Lists the faults of a `with` block, earliest first, instead of raising them.

    Ops inside do not wait. The list is filled when the block ends.

    With `all_ranks`, or a `group`, each rank gets the faults of every rank, in order of rank. All of
    them must then reach the end of the block, as with any collective.
    """
    if group is not None:
        ranks.require_member(group)
    errors: list[SafeOpsError] = []
    faults: ledger.Merged = {}
    channel.wait_for_replays()
    try:
        ledger.open_collector(faults)
        yield errors
    finally:
        try:
            settle()
        finally:
            ledger.close_collector(faults)
            errors += [fault.to_error() for fault in ledger.earliest_first(faults)]
    # Not while an exception is on its way out: the others may be in another collective, and it would never be seen.
    if all_ranks or group is not None:
        errors[:] = ranks.of_every_rank(errors, group)
