"""Decides what becomes of a stock call under the guard. See Note [The guard's two keys]."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from safeops import _torch_internals
from safeops._faults.errors import SafeOpsError
from safeops._guard import batched, inductor
from safeops._guard.rule import Call, IndexArg, Rule
from safeops._native import library

_ARGUMENT_ERRORS = (RuntimeError, IndexError, TypeError, ValueError)

interception = library.interception  # this thread's: see csrc/runtime/options.h


@contextlib.contextmanager
def _intercepting(phase: str) -> Iterator[None]:
    before = interception.is_on, interception.is_backward, interception.must_raise
    try:
        interception.is_on, interception.is_backward = True, phase == "backward"
        yield
    finally:
        interception.is_on, interception.is_backward, interception.must_raise = before


def intercept(
    rule: Rule, is_in_place: bool, stock: Callable[..., Any], keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    phase = "backward" if _torch_internals.in_backward() and not torch.is_grad_enabled() else "forward"
    is_values_turn = library.finite == "all" or (library.finite == "nan" and phase == "forward")
    finite = library.finite if is_values_turn or (rule.is_lookup and phase == "forward") else "off"
    call = Call(rule.op, stock, is_in_place, library.on_fault, finite)

    if not _torch_internals.are_real(keys, _tensors(args, kwargs)):
        inductor.warn_if_tracing_for_it()
        with _intercepting(phase):
            _scan_inside_wrappers(rule, call, args, kwargs)
        return call.stock(*args, **kwargs)

    waits = library.destination_of_call(call.on_fault) == "raise" and not _is_capturing(args[0])
    stands_in = rule.always_stands_in or is_values_turn or not waits
    above_autograd = _torch_internals.is_above_autograd(keys)
    if stands_in and above_autograd and not rule.always_stands_in and _torch_internals.saved_tensors_are_hooked():
        # Checkpointing wants a recomputation to save what the first run did, whatever the options are by then.
        for use in (_uses(rule, args, kwargs) or ()) if rule.stock_hides_faults else ():
            with _torch_internals.hidden_from_dispatch_modes():
                use.scan(call)
        return call.stock(*args, **kwargs)

    with _intercepting(phase):
        uses = _uses(rule, args, kwargs)
        if uses is None or not _has_work(rule, call, uses):
            return call.stock(*args, **kwargs)
        try:
            if stands_in:
                with torch.set_grad_enabled(above_autograd and torch.is_grad_enabled()):
                    return _stand_in(rule, call, args, kwargs)
            if rule.inspect is not None:
                with torch.no_grad(), _torch_internals.hidden_from_dispatch_modes():
                    rule.inspect(call, *args, **_without_out(kwargs))
                uses = []
        except (SafeOpsError, torch.OutOfMemoryError):
            raise
        except _ARGUMENT_ERRORS:
            # Stock has the last word on arguments. If it takes these, its kernel cannot go on past a fault.
            call, interception.must_raise = call._replace(on_fault="raise"), True
        with _torch_internals.hidden_from_dispatch_modes():
            for use in uses:
                use.scan(call)
        return call.stock(*args, **kwargs)


def _has_work(rule: Rule, call: Call, uses: list[IndexArg]) -> bool:
    if rule.inspect is not None or rule.always_stands_in:
        return True
    return not any(use.is_unread for use in uses) if uses else call.finite != "off"


def _stand_in(rule: Rule, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if rule.calls_stock or "out" not in kwargs:
        return rule.stand_in(call, *args, **kwargs)
    result = rule.stand_in(call, *args, **_without_out(kwargs))
    return library.write_out(kwargs["out"], result, call.check(None))


def _without_out(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "out"}


def _uses(rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[IndexArg] | None:
    """None if the arguments name a dimension that is not there: stock says so before it reads an index."""
    uses = list(rule.uses(*args, **kwargs))
    ranks = [max(use.table.dim(), 1) for use in uses]
    return uses if all(-rank <= (use.dim or 0) < rank for use, rank in zip(uses, ranks, strict=True)) else None


def _scan_inside_wrappers(rule: Rule, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The real tensors will be checked in the inner ops. This adds what those cannot see or say."""
    if _torch_internals.is_traced() or torch.compiler.is_compiling():
        return
    if _torch_internals.is_dtensor(args[0]):  # it masks the ids that are not in its shard
        for use in _uses(rule, args, kwargs) or ():
            if use.dim is not None and _torch_internals.is_sharded(use.table, use.dim):
                use._replace(index=_torch_internals.local_part(use.index)).scan(call)
    elif _torch_internals.in_transform() and (
        rule.stock_hides_faults or library.destination_of_call(call.on_fault) == "raise"
    ):
        uses = _uses(rule, args, kwargs) or []
        for use in () if any(use.is_unread for use in uses) else uses:
            batched.scan_unwrapped(use, call)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif type(value) is list:
            yield from (item for item in value if isinstance(item, Tensor))


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
