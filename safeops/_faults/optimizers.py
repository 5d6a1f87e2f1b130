"""Keeps a deferred fault from reaching the weights."""

from __future__ import annotations

import copy
import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safeops import _torch_internals
from safeops._faults import ledger
from safeops._faults.blocks import settle
from safeops._faults.channel import channel
from safeops._faults.errors import SafeOpsError

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Gradients = weakref.WeakValueDictionary[int, torch.Tensor]

_suspects: weakref.WeakKeyDictionary[Optimizer, tuple[SafeOpsError, _Gradients]] = weakref.WeakKeyDictionary()


def install() -> None:
    """At import, because the first deferred call may come from inside a step's closure."""
    register_optimizer_step_pre_hook(_before_step)
    torch.amp.GradScaler.step = _guard_scaler_step(torch.amp.GradScaler.step)  # type: ignore[method-assign]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # args[0] is the optimizer
    # Also before a closure, for optimizers that first move along the gradients they were left.
    _stop_if_faulty(optimizer, are_gradients_final=not callable(closure))
    if not callable(closure):
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _guard_closure(closure, optimizer)}
    return (args[0], _guard_closure(closure, optimizer), *args[2:]), kwargs


def _guard_closure(closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _stop_if_faulty(optimizer)
        return loss

    return guarded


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
    if not channel.is_used:
        return
    # A compiled step has to leave its graph for this, which only a program that defers pays for.
    run = torch.compiler.disable(_wait_and_raise) if torch.compiler.is_dynamo_compiling() else _wait_and_raise
    run(optimizer, scaler, are_gradients_final)


def _wait_and_raise(optimizer: Optimizer, scaler: torch.amp.GradScaler | None, are_gradients_final: bool) -> None:
    if channel.guards_weights or channel.is_waiting or ledger.watches:
        settle()
    error = ledger.take_pending()
    if error:
        _suspect_every_optimizer(error)
    if (error or are_gradients_final) and optimizer in _suspects:
        earlier, suspect_gradients = _suspects.pop(optimizer)
        if not error and any(suspect_gradients.get(id(grad)) is grad for grad in _gradients(optimizer)):
            error = copy.copy(earlier)
    if error:
        optimizer.zero_grad(set_to_none=not channel.has_graphs)  # a graph holds the gradients' addresses
        if scaler is not None and scaler.is_enabled():
            _torch_internals.restart_scaler_step(scaler)
        try:
            raise error
        finally:
            del error  # or this frame and the traceback would keep each other, and the caller's tensors


def _suspect_every_optimizer(error: SafeOpsError) -> None:
    """The fault may be in any gradient that exists now, so it stays pending for whoever holds one.

    Torch keeps no list of optimizers, and one that has yet to step has never been seen here.
    """
    traceless = copy.copy(error)
    for candidate in gc.get_objects():
        if issubclass(type(candidate), Optimizer) and (gradients := _gradients(candidate)):
            _suspects[candidate] = (traceless, weakref.WeakValueDictionary({id(grad): grad for grad in gradients}))


def _gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = getattr(optimizer, "param_groups", ())  # one that is half built has none
    return [parameter.grad for group in groups for parameter in group["params"] if parameter.grad is not None]
