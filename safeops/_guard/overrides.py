"""Puts a kernel in front of each covered aten op.

Note [The guard's two keys]

Each op is overridden at its Autograd key and at its backend key. The first sees a call as the user
made it, and before autograd saves its index. The second sees what gets past the first: calls under
inference_mode, and the real tensors inside subclasses and transforms. There stock autograd has
already saved the index, which is why the backward ops have rules too. A composite op is overridden
as a composite, which serves both keys: with a backend kernel, export would stop decomposing it.

Changing the dispatcher while another thread is inside an op can crash the process. So the kernels
are installed once and never removed; leaving the guard only makes them pass each call on.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from safeops import _torch_internals
from safeops._faults.errors import SafeOpsError
from safeops._faults.forks import in_forked_child
from safeops._guard import batched
from safeops._guard.intercept import intercept, interception
from safeops._guard.table import RULES

_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")

_holders: set[object] = set()
_lock = threading.Lock()


def switch_on(holder: object) -> None:
    with _lock:
        _install()
    _holders.add(holder)


def switch_off(holder: object) -> None:
    _holders.discard(holder)


def _install() -> None:
    """Takes up where an interrupted call stopped. Starting again would take our own kernels for the originals."""
    library, kernels = _installation()
    if not kernels:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while kernels:
            op, key, kernel = kernels[-1]
            # Over another library's override, if there is one: that is then the original.
            library.impl(op, kernel, key, with_keyset=True, allow_override=True)
            _torch_internals.forget_traced_dispatch(op)
            kernels.pop()


@functools.cache
def _installation() -> tuple[torch.library.Library, list[tuple[Any, str, Callable[..., Any]]]]:
    """The library, and the kernels that it still lacks."""
    # Every original first: an override at one key can change what another resolves to.
    kernels = [
        (op, key, _kernel(functools.partial(intercept, rule, name.endswith("_")), original))
        for rule in RULES
        for name in rule.aten_names
        for op in _torch_internals.aten_overloads(name)
        for key, original in _torch_internals.kernels_of(op, _KEYS)
    ]
    key = _torch_internals.VMAP_KEY
    for op, handler in batched.HANDLERS.items():
        kernels.append((op, key, _kernel(handler, _torch_internals.kernel_of(op, key))))
    return _torch_internals.permanent_library("aten"), kernels


def _kernel(handler: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not _holders or interception.is_on:
            return original(keys, *args, **kwargs)
        had_grad = torch.is_grad_enabled()
        try:
            with _torch_internals.no_torch_function():
                return handler(functools.partial(original, keys), keys, args, kwargs)
        except SafeOpsError as fault:
            raise fault.with_traceback(None)
        except BaseException:
            # An interrupt can land in a `with` block's own exit, and would leave the guard off for this thread.
            interception.is_on = interception.is_backward = interception.must_raise = False
            torch.set_grad_enabled(had_grad)
            raise

    return _torch_internals.hidden_from_dynamo(guarded)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


in_forked_child(_renew_lock)
