"""The autograd engine."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from safeops._torch_internals.compiler import passed_over_by_dynamo

ENGINE_CALL: CodeType = torch.autograd.graph._engine_run_backward.__code__


_BackwardWrapper = Callable[[Callable[[], Any], Any], Any]


class _Engine:
    """One patch serves every wrapper, since threads add and remove theirs in any order."""

    def __init__(self) -> None:
        self.wrappers: dict[object, _BackwardWrapper] = {}
        self.lock = threading.RLock()
        self.stock: Any = None  # while it is patched

    @passed_over_by_dynamo
    def run(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self.stock or torch.autograd.graph._engine_run_backward, roots, *args, **kwargs)
        for wrapper in dict.fromkeys(list(self.wrappers.values())):
            run = functools.partial(wrapper, run, roots)
        return run()

    def update_patch(self) -> None:
        autograd: Any = torch.autograd
        with self.lock:
            if self.wrappers and self.stock is None:
                self.stock, autograd._engine_run_backward = autograd._engine_run_backward, self.run
            elif not self.wrappers and autograd._engine_run_backward == self.run:
                autograd._engine_run_backward, self.stock = self.stock, None


_engine = _Engine()
if hasattr(os, "register_at_fork"):  # another thread may hold the lock
    os.register_at_fork(after_in_child=lambda: setattr(_engine, "lock", threading.RLock()))


@contextlib.contextmanager
def around_backward(wrapper: _BackwardWrapper) -> Iterator[None]:
    """`backward` and `grad` then call `wrapper` with what runs the engine, and with the tensors that it starts from.

    One that several blocks have given is called once.
    """
    block = object()
    try:
        _engine.wrappers[block] = wrapper
        _engine.update_patch()
        yield
    finally:
        _engine.wrappers.pop(block, None)
        _engine.update_patch()


def running_node() -> Any:
    """The autograd node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def node_of_base(view: torch.Tensor) -> Any:
    return None if view._base is None else view._base.grad_fn
