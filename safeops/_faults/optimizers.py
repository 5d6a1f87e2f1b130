"""Keeps a deferred fault from reaching the weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safeops import _torch_internals
from safeops._faults import ledger
from safeops._faults.channel import channel

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install() -> None:
    """At import, because the first deferred call may come from inside a step's closure."""
    register_optimizer_step_pre_hook(_before_step)
    torch.amp.GradScaler.step = _guard_scaler_step(torch.amp.GradScaler.step)  # type: ignore[method-assign]


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    # args[0] is the optimizer. A closure computes the gradients, so the wait belongs after it.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _guard_closure(kwargs["closure"], optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _guard_closure(args[1], optimizer), *args[2:]), kwargs
    _stop_if_faulty(optimizer)
    return None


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


def _stop_if_faulty(optimizer: Optimizer, scaler: torch.amp.GradScaler | None = None) -> None:
    if not channel.is_used:
        return
    # A compiled step has to leave its graph for this, which only a program that defers pays for.
    run = torch.compiler.disable(_wait_and_raise) if torch.compiler.is_dynamo_compiling() else _wait_and_raise
    run(optimizer, scaler)


def _wait_and_raise(optimizer: Optimizer, scaler: torch.amp.GradScaler | None) -> None:
    if channel.guards_weights:
        channel.wait()
    if error := ledger.take_pending():
        optimizer.zero_grad(set_to_none=not channel.has_graphs)  # a graph holds the gradients' addresses
        if scaler is not None and scaler.is_enabled():
            _torch_internals.restart_scaler_step(scaler)
        raise error
