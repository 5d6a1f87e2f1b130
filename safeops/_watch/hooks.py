"""What is in place while any watch is open. Each hook serves the session of the thread or task that runs it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer

from safeops import _torch_internals
from safeops._faults import batches, optimizers, pending_faults
from safeops._native import library
from safeops._watch import locations, session
from safeops._watch.model import Hook, labels_of
from safeops._watch.records import Label


def see_ops(stack: contextlib.ExitStack) -> None:
    stack.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled kernel is many ops at once
    optimizers.arm()
    stack.enter_context(batches.noting())
    stack.enter_context(optimizers.observed_by(_StepObserver()))
    stack.enter_context(_torch_internals.around_backward(_run_backward))
    stack.enter_context(_noticing_scalers())
    pending_faults.watches.append(_before_wait)
    stack.callback(_stop_waiting)
    stack.callback(library.stop_observing)
    library.start_observing(locations.locate, _torch_internals.MODULE_CALL)


def see_every_module(stack: contextlib.ExitStack) -> None:
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(Hook(_see_buffers)))
    stack.enter_context(torch.nn.modules.module.register_module_forward_hook(_see_output))


def see_model(stack: contextlib.ExitStack, model: Module) -> None:
    leave = Hook(functools.partial(_leave, model))
    for module, label in labels_of(model).items():
        if isinstance(module, torch.jit.ScriptModule):  # takes no hooks, so it counts as its caller's code
            continue
        # Innermost on both sides, where FSDP has the parameters gathered.
        enter = Hook(functools.partial(_enter, model, label))
        stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))


def _enter(model: Module, label: Label, *call: Any) -> None:
    """A thread that is not watched may get here without `kwargs`, while another adds or removes the hook."""
    if (own := session.current()) and (watched := own.watched(model)):
        watched.forward.enter(label, *call)


def _leave(model: Module, *call: Any) -> None:
    if (own := session.current()) and (watched := own.watched(model)):
        watched.forward.leave(*call)


def _see_buffers(module: Module, _: object) -> None:
    own = session.current()
    if own and not own.buffers.knows(module) and own.watches_all and not _torch_internals.is_replica(module):
        own.buffers.track(module)


def _see_output(module: Module, _: object, output: object) -> None:
    if module.training and torch.is_grad_enabled():
        return
    if not torch.compiler.is_compiling() and (own := session.current()):
        own.see_output(module, output)


def _run_backward(run: Callable[[], Any], roots: Sequence[object]) -> Any:
    own = session.current()
    return own.run_backward(run, roots) if own else run()


def _before_wait() -> Callable[[], None]:
    own = session.current()
    return own.before_wait() if own else lambda: None


def _stop_waiting() -> None:
    with contextlib.suppress(ValueError):  # a forked child has none
        pending_faults.watches.remove(_before_wait)


class _StepObserver:
    def before_check(self, optimizer: Optimizer, scaler: GradScaler | None) -> optimizers.FaultOfStep | None:
        own = session.current()
        return own.steps.before_check(optimizer, scaler) if own else None

    def begin(self, optimizer: Optimizer) -> None:
        if not torch.compiler.is_compiling() and (own := session.current()):
            own.steps.begin(optimizer)

    def end(self, optimizer: Optimizer) -> None:
        if not torch.compiler.is_compiling() and (own := session.current()):
            own.steps.end(optimizer)

    def around_closure(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        own = session.current()
        return own.steps.around_closure(optimizer) if own else contextlib.nullcontext()


@contextlib.contextmanager
def _noticing_scalers() -> Iterator[None]:
    scale = GradScaler.scale

    @functools.wraps(scale)
    def noticed(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if own := session.current():
            own.notice(scaler)
        return scale(scaler, *args, **kwargs)

    GradScaler.scale = noticed  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        if GradScaler.scale is noticed:
            GradScaler.scale = scale  # type: ignore[method-assign]
