"""The watch block. All that are open share one set of hooks."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from types import TracebackType

import torch
from torch.nn import Module

from safeops._faults import blocks, deferred
from safeops._faults.entering import Block
from safeops._faults.forks import in_forked_child
from safeops._faults.settings import ScopeName, is_for_one_thread
from safeops._native import library
from safeops._watch import hooks, session
from safeops._watch.model import Hook
from safeops._watch.session import Watch

_Hook = Hook  # a model that was pickled inside a block names this

_lock = threading.RLock()
# What several blocks need is set up by the first of them, and taken down by the last.
_shared: dict[Hashable, tuple[list[object], contextlib.ExitStack]] = {}


def watch(
    model: Module | None = None, *, scaler: torch.amp.GradScaler | None = None, scope: ScopeName = "process"
) -> Block[None]:
    """Names the op that made a NaN or an infinity in a `with` block, if the value goes on to do harm.

    It does harm if it reaches a loss, a gradient, a parameter or a buffer, or in inference the output of the outermost
    module. The fault's `origin` has the op and its line.

    Args:
        model: A model to watch alone. Its output then counts in training too, and the fault also names the module
            boundary where the value first appeared.
        scaler: The `GradScaler`, which is needed only if the loss was scaled before the block began.
        scope: `"process"` covers every thread. With `"thread"`, the block and its faults belong to this thread or
            asyncio task alone.

    Raises:
        NonFiniteError: At the next `check()`, optimizer step or end of the block.
        TypeError: `model` is a TorchScript module, or an argument has the wrong type.

    Examples:
        >>> x = torch.tensor([4.0, -1.0], requires_grad=True)
        >>> with safeops.watch():
        ...     x.sqrt().sum().backward()
        Traceback (most recent call last):
        safeops.NonFiniteError: sqrt made nan from ...
    """
    if model is not None and not isinstance(model, Module):
        raise TypeError(f"watch(): argument 'model' must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("watch(): a TorchScript module takes no hooks; pass the module that it was made from, or none")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"watch(): argument 'scaler' must be a torch.amp.GradScaler, not {type(scaler).__name__}")
    return Block(_watching, model, scaler, is_for_one_thread(scope))


def is_watched(module: Module) -> bool:
    own = session.current()
    return own is not None and (own.watches_all or any(module in each.labels for each in own.models))


def watch_this_process() -> None:
    """Until it exits, where a fault that is still pending fails it."""
    stack, print_exception = contextlib.ExitStack(), sys.excepthook

    def print_with_birthplace(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _note_birthplace(error)
        print_exception(kind, error, trace)

    _open(stack, Watch(None, None), is_own=False)
    atexit.register(stack.close)
    atexit.register(_explain_exit)
    sys.excepthook = print_with_birthplace


@contextlib.contextmanager
def _watching(model: Module | None, scaler: torch.amp.GradScaler | None, is_own: bool) -> Iterator[None]:
    watch = Watch(model, scaler)
    with contextlib.ExitStack() as stack:
        _open(stack, watch, is_own)
        # Not on the stack, which would keep a fault from its end in a cycle, and with it the caller's tensors.
        with blocks.scoped(True, checks=True, watch=watch) if is_own else contextlib.nullcontext():
            if model is not None and (own := session.current()):
                own.watched(model)  # which notes what its buffers hold now
            try:
                yield
            except Exception as error:
                _note_birthplace(error)
                raise
            except SystemExit as stop:
                if stop.code:
                    _explain_exit()
                raise
    if not is_own:
        blocks.check_the_process()  # not while another exception is on its way out: the fault then stays pending


def _note_birthplace(error: BaseException) -> None:
    if own := session.current():
        own.note_birthplace(error)


def _explain_exit() -> None:
    if own := session.current():
        own.explain_exit()


def _open(stack: contextlib.ExitStack, watch: Watch, is_own: bool) -> None:
    stack.enter_context(_sharing("ops", hooks.see_ops))
    if (model := watch.model) is None:
        stack.enter_context(_sharing("outputs", hooks.see_every_module))
    else:
        stack.enter_context(_sharing(id(model), lambda own: hooks.see_model(own, model)))
    stack.callback(watch.end)
    if not is_own:
        watch.begin_everywhere()
        stack.callback(deferred.settle)


@contextlib.contextmanager
def _sharing(key: Hashable, set_up: Callable[[contextlib.ExitStack], None]) -> Iterator[None]:
    holder = object()
    holders: list[object] = []
    try:
        with _lock:
            holders, stack = _shared.setdefault(key, ([], contextlib.ExitStack()))
            holders.append(holder)
            if len(holders) == 1:
                set_up(stack)
        yield
    finally:
        with _lock:
            if holder in holders:
                holders.remove(holder)
                if not holders:
                    _shared.pop(key, None)
                    stack.close()


def _stop_in_child() -> None:
    """A DataLoader's worker has no loss, and would only be slowed. A block that the child opens itself works."""
    global _lock
    _lock = threading.RLock()
    session.forget_all()
    library.stop_observing(is_forked=True)
    while _shared:
        _shared.popitem()[1][1].close()


in_forked_child(_stop_in_child)
