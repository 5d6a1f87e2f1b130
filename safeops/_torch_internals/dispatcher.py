"""The dispatcher that tracers use."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_KEY = torch._C.DispatchKey


def intercept_while_tracing(op: Any, handler: Callable[..., Any], above_vmap: bool = False) -> None:
    """Under a compiler's tracers, and above autograd, `handler` takes stock's kernel and then the arguments."""
    key = _KEY.FuncTorchVmapMode if above_vmap else _KEY.PythonTLSSnapshot
    if key not in op.py_kernels:
        op.py_impl(key)(functools.partial(handler, functools.partial(op._op_dk, key)))
