"""Checks stock calls anywhere in the process. docs/guard.md says what that covers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from safeops._faults import batches, blocks, deferred, saving
from safeops._faults.entering import Block
from safeops._faults.settings import Finite, OnFault, ScopeName, is_for_one_thread
from safeops._guard import switch, workers

_enabled: list[contextlib.ExitStack] = []


def guard(
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
    save_to: blocks.Folder = None,
    scope: ScopeName = "process",
) -> Block[None]:
    """Checks torch's own ops during a `with` block or a decorated function, which ends with `check()`.

    It covers indexing ops, losses, samplers and other ops that trust their data, in compiled code too. It takes the
    options of `configure`. With `finite="auto"`, it looks for NaN and infinity only in embedding lookups.

    A process's first guard changes torch's dispatcher, so enter it while no other thread is running torch's ops.

    Args:
        scope: `"process"` covers every thread. With `"thread"`, the block and its faults belong to this thread or
            asyncio task alone.

    Raises:
        SafeOpsError: An op in the block was given bad data.

    Examples:
        >>> with safeops.guard():
        ...     torch.zeros(3)[torch.tensor([0, 5])]
        Traceback (most recent call last):
        safeops.OutOfBoundsError: index: indices[0][1] is 5, outside [-3, 3)...
    """
    chosen = blocks.adopted(on_fault=on_fault, finite=finite)
    return Block(_guard, chosen, saving.validated(save_to), is_for_one_thread(scope))


def enable(*, on_fault: OnFault | None = None, finite: Finite | None = None, save_to: blocks.Folder = None) -> None:
    """Turns the guard on for every thread, as `guard` does, until `disable()`.

    It takes the options of `configure`. A second call replaces the first one's options. Make the first one before other
    threads run torch's ops, since it changes torch's dispatcher.

    Raises:
        ValueError: An option has a value that is not known.

    Examples:
        >>> safeops.enable(on_fault="defer")
        >>> safeops.get_options()["on_fault"]
        'defer'
        >>> safeops.disable()
    """
    chosen, folder = blocks.adopted(on_fault=on_fault, finite=finite), saving.validated(save_to)
    with contextlib.ExitStack() as stack:
        for part in (batches.noting(), saving.saving_to(folder), blocks.for_the_process(chosen), switched_on()):
            stack.enter_context(part)
        _enabled.append(stack.pop_all())
    while len(_enabled) > 1:
        _enabled.pop(0).close()


def disable() -> None:
    """Undoes `enable()`, and ends with `check()`. An open `guard` block or `safeops run` keeps the guard on.

    Raises:
        SafeOpsError: A deferred fault was pending.

    Examples:
        >>> safeops.enable(finite="all")
        >>> safeops.disable()
        >>> safeops.get_options()["finite"]
        'auto'
    """
    try:
        deferred.settle()  # while the batches and the folder are still known
    finally:
        while _enabled:
            _enabled.pop().close()
    blocks.check_the_process()


def is_enabled() -> bool:
    return bool(_enabled)


@contextlib.contextmanager
def switched_on() -> Iterator[None]:
    holder = object()
    try:
        workers.inherit()
        switch.switch_on(holder)
        yield
    finally:
        switch.switch_off(holder)


@contextlib.contextmanager
def _guard(chosen: dict[str, str], folder: str | None, is_own: bool) -> Iterator[None]:
    workers.inherit()
    switch.install()
    everywhere = contextlib.nullcontext() if is_own else switched_on()
    with batches.noting(), blocks.with_options(chosen, folder, is_own, guards=True), everywhere:
        yield
