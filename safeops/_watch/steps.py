"""Treats an optimizer's step as one op, which makes each parameter from its old value and its gradient.

A census of each of the step's own ops would cost about as much as the step.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safeops._faults import optimizers
from safeops._native import library
from safeops._torch_internals import PLAIN_TYPES, local_part
from safeops._watch import tape
from safeops._watch.model import Hook
from safeops._watch.records import Sink

if TYPE_CHECKING:
    from safeops._watch.session import Session


class _Thread(threading.local):
    def __init__(self) -> None:
        self.before: weakref.WeakKeyDictionary[Optimizer, list[tape.Value]] = weakref.WeakKeyDictionary()


class StepRecorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread = _Thread()

    def open(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(register_optimizer_step_pre_hook(Hook(self._begin)))
        stack.enter_context(register_optimizer_step_post_hook(Hook(self._end)))
        stack.enter_context(optimizers.observed_by(self))

    def before_check(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        """Clipping, for one, comes after backward."""
        if scaler is not None:
            self._session.seen_scalers.add(scaler)
        if scaler is not None or hasattr(optimizer, "found_inf"):  # with which a fused step skips itself
            return
        parameters = _parameters(optimizer)
        for parameter, value in zip(parameters, _look_at_gradients(parameters), strict=True):
            if value:
                self._session.suspect(Sink.GRADIENT_AT_STEP, value, leaf=tape.memory_of_tensor(parameter))

    @contextlib.contextmanager
    def around_closure(self, optimizer: Optimizer) -> Iterator[None]:
        if library.exchange_stepping(None):  # a line search has moved the parameters
            self._record(optimizer)
        yield
        self._begin(optimizer)

    def _begin(self, optimizer: Optimizer, *_: Any) -> None:
        self._thread.before[optimizer] = library.look_at_each(_local_parts(_parameters(optimizer)))
        library.exchange_stepping(0)

    def _end(self, optimizer: Optimizer, *_: Any) -> None:
        library.exchange_stepping(None)
        self._record(optimizer)

    def _record(self, optimizer: Optimizer) -> None:
        parameters, before = _parameters(optimizer), self._thread.before.pop(optimizer, None)
        if before is None or len(before) != len(parameters):  # it was a subclass's call of its base's step
            return
        op, written = f"{type(optimizer).__name__}.step", _local_parts(parameters)
        for value in filter(None, library.record_step(op, written, before, _look_at_gradients(parameters))):
            self._session.suspect(Sink.PARAMETER, value, leaf=tape.memory_of(value), optimizer=weakref.ref(optimizer))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]


def _local_parts(tensors: list[Any]) -> list[Tensor]:
    return [each if type(each) in PLAIN_TYPES else local_part(each) for each in tensors]


def _look_at_gradients(parameters: list[Tensor]) -> list[tape.Value]:
    values: list[tape.Value] = library.look_at_each(_local_parts([each.grad for each in parameters]))
    return values
