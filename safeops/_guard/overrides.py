"""Puts a kernel in front of each covered aten op, and decides what becomes of a call.

Note [The guard's two keys]

Each op is overridden at its Autograd key and at its backend key. The first sees a call as the user
made it, and before autograd saves its index. The second sees what gets past the first: calls under
inference_mode, and the real tensors inside subclasses and transforms. There stock autograd has
already saved the index, which is why the backward ops have rules too.

Changing the dispatcher while another thread is inside an op can crash the process. So the kernels
are installed once and never removed; leaving the guard only makes them pass each call on.
"""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from safeops import _torch_internals
from safeops._faults import ledger
from safeops._faults.errors import SafeOpsError
from safeops._faults.settings import interception, settings
from safeops._guard import inductor
from safeops._guard.rule import Call, Rule, Use
from safeops._guard.table import RULES
from safeops._ops import destination

_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")
_ARGUMENT_ERRORS = (RuntimeError, IndexError, TypeError, ValueError)

_holders: set[object] = set()
_library: torch.library.Library | None = None
_lock = threading.Lock()


def switch_on(holder: object) -> None:
    global _library
    with _lock:
        _library = _library or _install()
    _holders.add(holder)


def switch_off(holder: object) -> None:
    _holders.discard(holder)


def _install() -> torch.library.Library:
    # Every original first: an override at one key changes what a composite op resolves to at another.
    originals = [
        (rule, op, key, torch.library.get_kernel(op, key).call_boxed)
        for rule in RULES
        for name in rule.aten_names
        for op in _torch_internals.aten_overloads(name)
        for key in _KEYS
        if _torch_internals.has_kernel(op, key)
    ]
    library = _torch_internals.permanent_library("aten")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for rule, op, key, original in originals:
            is_in_place = op.overloadpacket.__name__.endswith("_")
            library.impl(op, _kernel(rule, original, is_in_place, key.startswith("Autograd")), key, with_keyset=True)
    return library


def _kernel(rule: Rule, original: Callable[..., Any], is_in_place: bool, above_autograd: bool) -> Callable[..., Any]:
    def guarded(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not _holders or interception.is_on:
            return original(keys, *args, **kwargs)
        try:
            with _torch_internals.no_torch_function():
                return _intercept(rule, original, is_in_place, above_autograd, keys, args, kwargs)
        except SafeOpsError as fault:
            raise fault.with_traceback(None)  # noqa: B904  (the same exception, without our frames)

    return _torch_internals.hidden_from_dynamo(guarded)


def _intercept(
    rule: Rule,
    original: Callable[..., Any],
    is_in_place: bool,
    above_autograd: bool,
    keys: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    phase = "backward" if _torch_internals.in_backward() and not torch.is_grad_enabled() else "forward"
    is_values_turn = settings.finite == "all" or (settings.finite == "nan" and phase == "forward")
    finite = settings.finite if is_values_turn or (rule.is_lookup and phase == "forward") else "off"
    call = Call(rule.op, functools.partial(original, keys), is_in_place, settings.on_fault, finite)

    if not _torch_internals.are_real(keys, _tensors(args, kwargs)):
        inductor.warn_if_tracing_for_it()
        with interception.of(phase):
            _scan_against_whole_tables(rule, call, args, kwargs)
        return call.stock(*args, **kwargs)

    waits = ledger.destination_for(call.on_fault) == "raise" and not _is_capturing(args[0])
    stands_in = rule.always_stands_in or is_values_turn or not waits
    if stands_in and above_autograd and not rule.always_stands_in and _torch_internals.saved_tensors_are_hooked():
        # Checkpointing wants a recomputation to save what the first run did, whatever the options are by then.
        return call.stock(*args, **kwargs)

    with interception.of(phase):
        uses = _uses(rule, args, kwargs)
        if uses is None or not _has_work(rule, call, uses):
            return call.stock(*args, **kwargs)
        try:
            if stands_in:
                with torch.set_grad_enabled(above_autograd and torch.is_grad_enabled()):
                    return _stand_in(rule, call, args, kwargs)
            if rule.inspect is not None:
                with torch.no_grad(), _torch_internals.no_dispatch_modes():
                    rule.inspect(call, *args, **_without_out(kwargs))
                uses = []
        except (SafeOpsError, torch.OutOfMemoryError):
            raise
        except _ARGUMENT_ERRORS:
            # Stock has the last word on arguments. If it takes these, its kernel cannot go on past a fault.
            call, interception.must_raise = call._replace(on_fault="raise"), True
        with _torch_internals.no_dispatch_modes():
            for use in uses:
                use.scan(call)
        return call.stock(*args, **kwargs)


def _has_work(rule: Rule, call: Call, uses: list[Use]) -> bool:
    if rule.inspect is not None or rule.always_stands_in:
        return True
    return not any(use.is_unread for use in uses) if uses else call.finite != "off"


def _stand_in(rule: Rule, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if rule.calls_stock or "out" not in kwargs:
        return rule.stand_in(call, *args, **kwargs)
    result = rule.stand_in(call, *args, **_without_out(kwargs))
    destination.prepare_out(rule.op, kwargs["out"], result.shape, result)
    return kwargs["out"].copy_(result)


def _without_out(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "out"}


def _uses(rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Use] | None:
    """None if the arguments name a dimension that is not there: stock says so before it reads an index."""
    uses = list(rule.uses(*args, **kwargs))
    ranks = [max(use.table.dim(), 1) for use in uses]
    return uses if all(-rank <= (use.dim or 0) < rank for use, rank in zip(uses, ranks, strict=True)) else None


def _scan_against_whole_tables(rule: Rule, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A DTensor masks the ids that are not in its shard, so the local op never sees a bad one."""
    if _torch_internals.is_dtensor(args[0]) and not _torch_internals.is_traced():
        for use in _uses(rule, args, kwargs) or ():
            if use.dim is not None and _torch_internals.is_sharded(use.table, use.dim):
                use._replace(index=_torch_internals.local_part(use.index)).scan(call)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif type(value) is list:
            yield from (item for item in value if isinstance(item, Tensor))


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
