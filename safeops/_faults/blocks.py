"""The public controls: options, and the points where deferred faults come out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Literal, TypedDict

import torch

from safeops._faults import buffers, deferred, optimizers, pending_faults, ranks, saving, scopes
from safeops._faults.entering import Block
from safeops._faults.errors import SafeOpsError, add_note
from safeops._faults.settings import Finite, OnFault, ScopeName, is_for_one_thread, validated
from safeops._native import library

Folder = str | os.PathLike[str] | Literal[False] | None


class Options(TypedDict):
    on_fault: OnFault
    finite: Finite
    save_to: str | Literal[False]


def adopted(**options: str | None) -> dict[str, str]:
    """Validates options that later calls will follow. One in a closure would be too late to guard its step."""
    chosen = validated(**options)
    if chosen.get("on_fault") == "defer":
        optimizers.arm()
    return chosen


def configure(*, on_fault: OnFault | None = None, finite: Finite | None = None, save_to: Folder = None) -> None:
    """Sets the default options of the process. An option that is not given stays as it is.

    Args:
        on_fault: When a fault is reported. `"raise"`, the default, raises it from the op. `"defer"` raises it at the
            next `check()`, optimizer step or end of a block. `"warn"` gives a `SafeOpsWarning`.
        finite: Which values are faults. `"auto"`, the default, checks for NaN and infinity in the forward pass. `"all"`
            checks the backward pass too, `"nan"` lets infinities pass, and `"off"` checks only bounds.
        save_to: A folder in which to keep each fault as a file, or False for none.

    Raises:
        ValueError: An option has a value that is not known.

    Examples:
        >>> safeops.configure(finite="nan")
        >>> safeops.gather(torch.tensor([float("-inf")]), 0, torch.tensor([0]))
        tensor([-inf])
    """
    folder = saving.validated(save_to)
    library.configure(**adopted(on_fault=on_fault, finite=finite))
    saving.set_default(folder)


def get_options() -> Options:
    """Returns the options in force for this thread or task, as a new dict of keywords for `configure` or `options`.

    Examples:
        >>> safeops.get_options()
        {'on_fault': 'raise', 'finite': 'auto', 'save_to': False}
    """
    return {"on_fault": library.on_fault, "finite": library.finite, "save_to": saving.folder_in_force() or False}


def options(
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
    save_to: Folder = None,
    scope: ScopeName = "process",
) -> Block[None]:
    """Sets the options of `configure` for a `with` block or a decorated function, which ends with `check()`.

    Args:
        scope: `"process"` covers every thread. With `"thread"`, the block and its faults belong to this thread or
            asyncio task alone.

    Raises:
        SafeOpsError: A deferred fault is pending when the block ends.

    Examples:
        >>> with safeops.options(on_fault="defer"):
        ...     safeops.get_options()["on_fault"]
        'defer'
    """
    return Block(
        with_options, adopted(on_fault=on_fault, finite=finite), saving.validated(save_to), is_for_one_thread(scope)
    )


@contextlib.contextmanager
def with_options(chosen: dict[str, str], folder: str | None, is_own: bool, guards: bool = False) -> Iterator[None]:
    """`guards` is for the scope alone. A process-wide block has one too inside another, which would outrank it."""
    own = scoped(True, checks=is_own, options=chosen, folder=folder, guards=guards)
    if is_own:
        with own:
            yield
        return
    with saving.saving_to(folder):
        with for_the_process(chosen), contextlib.nullcontext() if scopes.current_owner() is scopes.PROCESS else own:
            yield
        check_the_process()  # not while another exception is on its way out: the fault then stays pending


@contextlib.contextmanager
def for_the_process(chosen: dict[str, str]) -> Iterator[None]:
    block = object()
    try:
        library.enter_block(id(block), **chosen)
        yield
    finally:
        library.leave_block(id(block))


@contextlib.contextmanager
def scoped(has_owner: bool, checks: bool = False, **settings: Any) -> Iterator[None]:
    """An owner's faults end with its last block: the next request on this thread must not get them."""
    scope = scopes.Scope(has_owner, **settings)
    owner = scope.owner
    if library.has_graphs():  # or the block would take the faults of earlier replays
        deferred.wait()
    try:
        try:
            scope.open()
            yield
        finally:
            _close(scope)
    except BaseException as error:
        if owner is not scopes.PROCESS and not owner.scopes and (fault := pending_faults.take_pending(owner)):
            if isinstance(error, GeneratorExit):  # which nobody sees
                raise fault from None
            add_note(error, f"safeops: the block also had a deferred fault:\n{type(fault).__name__}: {fault}")
        raise
    if owner is not scopes.PROCESS and (checks or not owner.scopes):
        _raise_pending(owner)


def _close(scope: scopes.Scope) -> None:
    try:
        deferred.settle()
    finally:
        try:
            scope.close()
        finally:
            library.release_slots(scope.id)


def check() -> None:
    """Waits for the checks that are still running, and raises the earliest deferred fault, if there is one.

    Inside a block with `scope="thread"` it raises only the faults of this thread or task. Outside, it never raises
    those.

    Raises:
        SafeOpsError: A deferred fault was pending. Any later ones are in its `others`.

    Examples:
        >>> rows = safeops.embedding(torch.tensor([7]), torch.ones(3, 2), on_fault="defer")
        >>> safeops.check()
        Traceback (most recent call last):
        safeops.OutOfBoundsError: embedding: input[0] is 7, outside [0, 3), on cpu...
    """
    deferred.settle()
    _raise_pending(scopes.current_owner())


def check_the_process() -> None:
    """The end of a process-wide block, which answers for other threads too."""
    check()
    _raise_pending(scopes.PROCESS)


def _raise_pending(owner: scopes.Owner) -> None:
    if error := pending_faults.take_pending(owner):
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other, and the caller's tensors


def collect(
    *,
    all_ranks: bool = False,
    group: torch.distributed.ProcessGroup | None = None,
    restore: torch.nn.Module | None = None,
    scope: ScopeName = "process",
) -> Block[list[SafeOpsError]]:
    """Lists the faults of a `with` block, earliest first, instead of raising them.

    Ops in the block do not wait for the device, and the list is filled when the block ends. Torch's own ops are checked
    only if the guard is on too.

    Args:
        all_ranks: Gives each rank the faults of every rank, in order of rank. As with any collective, every rank must
            then reach the end of the block.
        group: Does the same within this process group.
        restore: A model whose buffers, such as batch-norm statistics, are put back if the block finds a fault.
        scope: `"process"` covers every thread. With `"thread"`, the block and its faults belong to this thread or
            asyncio task alone.

    Raises:
        TypeError: `restore` is not a module.

    Examples:
        >>> with safeops.collect() as faults:
        ...     rows = safeops.embedding(torch.tensor([1, 7]), torch.ones(3, 2))
        >>> [(fault.position, fault.value) for fault in faults]
        [((1,), 7)]
    """
    if group is not None:
        ranks.require_member(group)
    if restore is not None and not isinstance(restore, torch.nn.Module):
        raise TypeError(f"collect(): argument 'restore' must be a torch.nn.Module, not {type(restore).__name__}")
    return Block(_collect, all_ranks, group, restore, is_for_one_thread(scope))


@contextlib.contextmanager
def _collect(
    all_ranks: bool, group: torch.distributed.ProcessGroup | None, restore: torch.nn.Module | None, is_own: bool
) -> Iterator[list[SafeOpsError]]:
    errors: list[SafeOpsError] = []
    with contextlib.nullcontext() if restore is None else _restoring(restore, errors):
        with _collecting(errors, is_own):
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
def _collecting(errors: list[SafeOpsError], is_own: bool) -> Iterator[None]:
    faults: pending_faults.Merged = {}
    try:
        with scoped(is_own, collector=faults):
            if not is_own:
                pending_faults.open_collector(faults)
            yield
    finally:
        pending_faults.close_collector(faults)
        errors += [fault.to_error() for fault in pending_faults.earliest_first(faults)]
