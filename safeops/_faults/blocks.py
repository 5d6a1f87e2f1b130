"""The public controls: options, and the points where deferred faults come out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

import torch

from safeops._faults import buffers, deferred, optimizers, pending_faults, ranks, saving
from safeops._faults.errors import SafeOpsError
from safeops._faults.settings import validated
from safeops._native import library

Folder = str | os.PathLike[str] | Literal[False] | None


def adopted(**options: str | None) -> dict[str, str]:
    """Validates options that later calls will follow. One in a closure would be too late to guard its step."""
    chosen = validated(**options)
    if chosen.get("on_fault") == "defer":
        optimizers.arm()
    return chosen


def configure(*, save_to: Folder = None, **options: str | None) -> None:
    """Sets the process's defaults for `on_fault`, `finite` and `save_to`. One that is not given stays as it is."""
    folder = saving.validated(save_to)
    library.configure(**adopted(**options))
    saving.set_default(folder)


def options(*, save_to: Folder = None, **options: str | None) -> contextlib._GeneratorContextManager[None]:
    """Sets `on_fault`, `finite` and `save_to` for a `with` block, on every thread. Ends with `check()`."""
    return _options(adopted(**options), saving.validated(save_to))


@contextlib.contextmanager
def _options(chosen: dict[str, str], folder: str | None) -> Iterator[None]:
    block = object()
    with saving.saving_to(folder):
        try:
            library.enter_block(id(block), **chosen)
            yield
        finally:
            library.leave_block(id(block))
        check()  # not while another exception is on its way out: the fault then stays pending


def check() -> None:
    """Waits for the checks in flight, and raises the earliest deferred fault, if there is one."""
    deferred.settle()
    if error := pending_faults.take_pending():
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other, and the caller's tensors


@contextlib.contextmanager
def collect(
    *,
    all_ranks: bool = False,
    group: torch.distributed.ProcessGroup | None = None,
    restore: torch.nn.Module | None = None,
) -> Iterator[list[SafeOpsError]]:
    """Lists the faults of a `with` block, earliest first, instead of raising them.

    Ops inside do not wait. The list is filled when the block ends.

    With `all_ranks`, or a `group`, each rank gets the faults of every rank, in order of rank. All of
    them must then reach the end of the block, as with any collective.

    If the block finds a fault, the buffers of the model `restore`, such as batch-norm statistics, are put back
    as they were when it began.
    """
    if group is not None:
        ranks.require_member(group)
    if restore is not None and not isinstance(restore, torch.nn.Module):
        raise TypeError(f"collect(): argument 'restore' must be a torch.nn.Module, not {type(restore).__name__}")
    errors: list[SafeOpsError] = []
    with contextlib.nullcontext() if restore is None else _restoring(restore, errors):
        with _collecting(errors):
            yield errors
        # Not while an exception is on its way out: the others may be in another collective, and never see it.
        if all_ranks or group is not None:
            errors[:] = ranks.of_every_rank(errors, group)


@contextlib.contextmanager
def _restoring(model: torch.nn.Module, errors: list[SafeOpsError]) -> Iterator[None]:
    with buffers.Snapshot(model) as snapshot:
        has_raised = False
        try:
            yield
        except SafeOpsError:  # from an op that cannot go on past a fault
            has_raised = True
            raise
        finally:
            if errors or has_raised:
                snapshot.restore()


@contextlib.contextmanager
def _collecting(errors: list[SafeOpsError]) -> Iterator[None]:
    faults: pending_faults.Merged = {}
    if library.has_graphs():  # or the block would take the faults of earlier replays
        deferred.wait()
    try:
        pending_faults.open_collector(faults)
        yield
    finally:
        try:
            deferred.settle()
        finally:
            pending_faults.close_collector(faults)
            errors += [fault.to_error() for fault in pending_faults.earliest_first(faults)]
