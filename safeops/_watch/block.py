"""The watch block. All that are open share one session."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from types import TracebackType

import torch
from torch.nn import Module

from safeops._faults import deferred
from safeops._faults.blocks import check
from safeops._faults.forks import in_forked_child
from safeops._native import library
from safeops._watch.model import Hook, WatchedModel
from safeops._watch.session import Session

_Hook = Hook  # a model that was pickled inside a block names this

_session = Session()
_lock = threading.RLock()
# What several blocks need is set up by the first of them, and taken down by the last.
_shared: dict[Hashable, tuple[list[object], contextlib.ExitStack]] = {}


def watch(
    model: Module | None = None, *, scaler: torch.amp.GradScaler | None = None
) -> contextlib._GeneratorContextManager[None]:
    """Names the op where a NaN or an infinity was born, if one reaches a loss, a gradient or a parameter.

    In inference it acts on the outputs of the outermost module. With a `model` it acts on that model alone, on its
    output in training too, and also names the module boundary where the value first showed.

    The fault is raised where a deferred one is: at `check()`, an optimizer step, or the end of the block. A `scaler`
    needs passing only if the loss was scaled before the block.
    """
    if model is not None and not isinstance(model, Module):
        raise TypeError(f"watch(): argument 'model' must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("watch(): a TorchScript module takes no hooks; pass the module that it was made from, or none")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"watch(): argument 'scaler' must be a torch.amp.GradScaler, not {type(scaler).__name__}")
    return _watching(model, scaler)


def is_watched(module: Module) -> bool:
    return _session.watches_all or any(module in each.labels for each in _session.models)


def watch_this_process() -> None:
    """Until it exits, where a fault that is still pending fails it."""
    stack, print_exception = contextlib.ExitStack(), sys.excepthook

    def print_with_birthplace(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _session.note_birthplace(error)
        print_exception(kind, error, trace)

    _open(stack, None, None)
    atexit.register(stack.close)
    atexit.register(_session.explain_exit)
    sys.excepthook = print_with_birthplace


@contextlib.contextmanager
def _watching(model: Module | None, scaler: torch.amp.GradScaler | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _open(stack, model, scaler)
        try:
            yield
        except Exception as error:
            _session.note_birthplace(error)
            raise
        except SystemExit as stop:
            if stop.code:
                _session.explain_exit()
            raise
    check()  # not while another exception is on its way out: the fault then stays pending


def _open(stack: contextlib.ExitStack, model: Module | None, scaler: torch.amp.GradScaler | None) -> None:
    stack.enter_context(_sharing("session", _open_session))
    if model is None:
        stack.enter_context(_sharing("outputs", _session.see_outputs))
    else:
        stack.enter_context(_sharing(id(model), lambda own: _open_model(own, model)))
    if scaler is not None:
        _session.given_scalers.append(scaler)
        stack.callback(_session.given_scalers.remove, scaler)
    stack.callback(deferred.settle)


def _open_session(stack: contextlib.ExitStack) -> None:
    global _session
    _session = Session()
    _session.open(stack)


def _open_model(stack: contextlib.ExitStack, model: Module) -> None:
    watched = WatchedModel(model, _session)
    _session.models.append(watched)
    stack.callback(_session.models.remove, watched)
    watched.open(stack)


@contextlib.contextmanager
def _sharing(key: Hashable, set_up: Callable[[contextlib.ExitStack], None]) -> Iterator[None]:
    holder = object()
    with _lock:
        holders, stack = _shared.setdefault(key, ([], contextlib.ExitStack()))
    try:
        with _lock:
            holders.append(holder)
            if len(holders) == 1:
                set_up(stack)
        yield
    finally:
        with _lock:
            holders[:] = [other for other in holders if other is not holder]
            if not holders:
                _shared.pop(key, None)
                stack.close()


def _stop_in_child() -> None:
    """A DataLoader's worker has no loss, and would only be slowed. A block that the child opens itself works."""
    global _lock
    _lock = threading.RLock()
    while _shared:
        _shared.popitem()[1][1].close()
    library.stop_observing(is_forked=True)


in_forked_child(_stop_in_child)
