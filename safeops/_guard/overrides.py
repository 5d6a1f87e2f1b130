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
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from safeops import _torch_internals
from safeops._faults.errors import SafeOpsError
from safeops._faults.settings import interception
from safeops._guard import batched
from safeops._guard.intercept import intercept
from safeops._guard.table import RULES

_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")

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
    # Every original first: an override at one key can change what another resolves to.
    kernels = [
        (op, key, _kernel(functools.partial(intercept, rule, name.endswith("_")), original))
        for rule in RULES
        for name in rule.aten_names
        for op in _torch_internals.aten_overloads(name)
        for key, original in _torch_internals.kernels_of(op, _KEYS)
    ]
    for op, handler in batched.HANDLERS.items():
        kernels.append((op, batched.KEY, _kernel(handler, torch.library.get_kernel(op, batched.KEY).call_boxed)))
    library = _torch_internals.permanent_library("aten")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, key, kernel in kernels:
            library.impl(op, kernel, key, with_keyset=True)
    return library


def _kernel(handler: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not _holders or interception.is_on:
            return original(keys, *args, **kwargs)
        try:
            with _torch_internals.no_torch_function():
                return handler(functools.partial(original, keys), keys, args, kwargs)
        except SafeOpsError as fault:
            raise fault.with_traceback(None)  # noqa: B904  (the same exception, without our frames)

    return _torch_internals.hidden_from_dynamo(guarded)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
