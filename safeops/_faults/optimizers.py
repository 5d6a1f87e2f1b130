"""Keeps a deferred fault from reaching the weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safeops import _torch_internals
from safeops._faults import deferred, pending_faults, scopes
from safeops._faults.errors import SafeOpsError
from safeops._native import library

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# After the wait, the fault in the step's own gradients. Another thread's check may have taken it from the pending ones.
FaultOfStep = Callable[[], SafeOpsError | None]


class Observer(Protocol):
    """A watch's part in a step."""

    def before_check(self, optimizer: Optimizer, scaler: torch.amp.GradScaler | None) -> FaultOfStep | None: ...

    def begin(self, optimizer: Optimizer) -> None: ...

    def end(self, optimizer: Optimizer) -> None: ...

    def around_closure(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]: ...


_observer: Observer | None = None
_is_armed = False
_has_unguarded_steps = False


def install() -> None:
    """At import, because a hook cannot be added while any thread's step runs. They do nothing until `arm`."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def arm() -> None:
    """From now on, each step looks for faults."""
    global _is_armed
    if not _is_armed:
        torch.amp.GradScaler.step = _guard_scaler_step(torch.amp.GradScaler.step)  # type: ignore[method-assign]
        _is_armed = True


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    global _observer
    _observer = observer
    try:
        yield
    finally:
        _observer = None


def in_unguarded_closure() -> bool:
    """Whether this call is in a step that began before `arm`, and so will not look for faults after its closure."""
    global _has_unguarded_steps
    _has_unguarded_steps = bool(_unguarded_steps())
    return _has_unguarded_steps


def clear_unguarded_steps() -> None:
    """A fault there is raised on the spot, and leaves the optimizer as a guarded step would."""
    for optimizer in _unguarded_steps() if _has_unguarded_steps else ():
        _clear_gradients(optimizer)


def _unguarded_steps() -> list[Optimizer]:
    # On a GPU, backward runs on a thread of its own.
    stacks = sys._current_frames()
    tops: list[FrameType] = list(stacks.values()) if library.in_backward() else [stacks[threading.get_ident()]]
    steps = [step for top in tops for step in _torch_internals.running_steps(top)]
    closures = [(args[0], _closure_among(args, kwargs)[1]) for args, kwargs in steps]
    return [optimizer for optimizer, closure in closures if closure and not isinstance(closure, _GuardedClosure)]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    if not _is_armed:
        return None
    position, closure = _closure_among(args, kwargs)
    # Also before a closure, for optimizers that first move along the gradients they were left.
    _stop_if_faulty(optimizer, are_gradients_final=closure is None)
    if observer := _observer:
        observer.begin(optimizer)
    if closure is None:
        return None
    guarded = _GuardedClosure(closure, optimizer)
    if position is None:
        return args, {**kwargs, "closure": guarded}
    return (*args[:position], guarded, *args[position + 1 :]), kwargs


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if observer := _observer:
        observer.end(optimizer)


def _closure_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int | None, Callable[..., Any] | None]:
    """The step's closure, and its position unless it is a keyword. The first argument is the optimizer."""
    position = None if "closure" in kwargs or len(args) == 1 else _closure_position(type(args[0]))
    closure = args[position] if position and position < len(args) else kwargs.get("closure")
    return position, closure if callable(closure) else None


@_torch_internals.constant_when_traced
def _closure_position(kind: type) -> int | None:
    """A step that takes `*args` is taken to pass them on to its base class's."""
    for step in (vars(cls)["step"] for cls in kind.__mro__ if "step" in vars(cls)):
        for position, parameter in enumerate(inspect.signature(step).parameters.values()):
            if parameter.kind is parameter.VAR_POSITIONAL and position <= 1:
                break
            if parameter.name == "closure":
                return position if parameter.kind is not parameter.KEYWORD_ONLY else None
        else:
            return None
    return None


class _GuardedClosure:
    """Looks for faults after each call. Its attributes are the closure's own."""

    def __init__(self, closure: Callable[..., Any], optimizer: Optimizer) -> None:
        self.__dict__.update(__wrapped__=closure, _safeops_optimizer=optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _observer.around_closure(self._safeops_optimizer) if _observer else contextlib.nullcontext():
            loss = self.__wrapped__(*args, **kwargs)
            _stop_if_faulty(self._safeops_optimizer)
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)


def _guard_scaler_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """The hook alone would be too late, and too rare.

    By then the scaler has noted that it unscaled, and would apply the next gradient still scaled.
    And it never calls the optimizer when a gradient is NaN, which is when a fault is most likely.
    """

    @functools.wraps(step)
    def guarded(self: torch.amp.GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        _stop_if_faulty(optimizer, self)
        return step(self, optimizer, *args, **kwargs)

    return guarded


def _stop_if_faulty(
    optimizer: Optimizer, scaler: torch.amp.GradScaler | None = None, are_gradients_final: bool = True
) -> None:
    # A compiled step has to leave its graph for this, which only a program that defers pays for.
    run = torch.compiler.disable(_wait_and_raise) if torch.compiler.is_dynamo_compiling() else _wait_and_raise
    run(optimizer, scaler, are_gradients_final)


def _wait_and_raise(optimizer: Optimizer, scaler: torch.amp.GradScaler | None, are_gradients_final: bool) -> None:
    own_fault = _observer.before_check(optimizer, scaler) if are_gradients_final and _observer else None
    if deferred.is_unsettled():
        deferred.settle()
    owner = scopes.current_owner()
    error = pending_faults.take_pending(owner) or (own_fault() if own_fault else None)
    if error:
        _suspect_every_optimizer(error, owner)
    if (error or are_gradients_final) and optimizer in owner.suspect_optimizers:
        earlier, suspect_gradients = owner.suspect_optimizers.pop(optimizer)
        if not error and any(suspect_gradients.get(id(grad)) is grad for grad in _gradients(optimizer)):
            error = copy.copy(earlier)
    if error:
        _clear_gradients(optimizer)
        if scaler is not None and scaler.is_enabled():
            _torch_internals.restart_scaler_step(scaler)
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other, and the caller's tensors


def _clear_gradients(optimizer: Optimizer) -> None:
    optimizer.zero_grad(set_to_none=not library.has_graphs())  # a graph holds the gradients' addresses


def _suspect_every_optimizer(error: SafeOpsError, owner: scopes.Owner) -> None:
    """The fault may be in any gradient that exists now, so it stays pending for whoever holds one.

    Torch keeps no list of optimizers, and one that has yet to step has never been seen here.
    """
    traceless = copy.copy(error)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer) and (gradients := _gradients(candidate)):
            held = weakref.WeakValueDictionary({id(grad): grad for grad in gradients})
            owner.suspect_optimizers[candidate] = (traceless, held)


def _gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = getattr(optimizer, "param_groups", ())  # one that is half built has none
    return [parameter.grad for group in groups for parameter in group["params"] if parameter.grad is not None]
