"""Treats an optimizer's step as one op, which makes each parameter from its old value and its gradient.

A census of each of the step's own ops would cost about as much as the step.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from safeops._faults.optimizers import FaultOfStep
from safeops._native import library
from safeops._torch_internals import PLAIN_TYPES, local_part
from safeops._watch import tape
from safeops._watch.records import Sink

if TYPE_CHECKING:
    from safeops._watch.session import Session


# It outlasts a block, since a program may open one for each step, and the state is twice the size of the model.
_known_states: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()


class _Before(NamedTuple):
    sequence_number: int
    values: list[list[tape.Value]]  # each list has one for each parameter


class _Thread(threading.local):
    def __init__(self) -> None:
        self.before: weakref.WeakKeyDictionary[Optimizer, _Before] = weakref.WeakKeyDictionary()


class StepRecorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread = _Thread()

    def before_check(self, optimizer: Optimizer, scaler: GradScaler | None) -> FaultOfStep | None:
        """Clipping, for one, comes after backward."""
        if scaler is not None:
            self._session.notice(scaler)
        self._session.is_at_step = True
        if scaler is not None or hasattr(optimizer, "found_inf"):  # with which a fused step skips itself
            return None
        parameters, suspects, owner = _parameters(optimizer), [], weakref.ref(optimizer)
        for parameter, value in zip(parameters, _look_at_gradients(parameters), strict=True):
            if value:
                leaf = tape.memory_of_tensor(parameter)
                suspects.append(self._session.suspect(Sink.GRADIENT_AT_STEP, value, leaf=leaf, optimizer=owner))
        return functools.partial(self._session.deferred_fault_of, suspects) if suspects else None

    @contextlib.contextmanager
    def around_closure(self, optimizer: Optimizer) -> Iterator[None]:
        if library.exchange_stepping(None):  # a line search has moved the parameters
            self._record(optimizer)
        yield
        self.begin(optimizer)

    def begin(self, optimizer: Optimizer) -> None:
        parameters = _parameters(optimizer)
        before = _Before(
            values=[library.look_at_each(_local_parts(parameters))], sequence_number=library.sequence_number()
        )
        if _known_states.get(optimizer) is not optimizer.state:  # loading a checkpoint replaces it
            _known_states[optimizer] = optimizer.state
            states = [optimizer.state.get(each, {}).values() for each in parameters]
            for column in itertools.zip_longest(*states):
                tensors = [each if isinstance(each, Tensor) else None for each in column]
                before.values.append(library.look_at_each(_local_parts(tensors)))
        self._thread.before[optimizer] = before
        library.exchange_stepping(0)

    def end(self, optimizer: Optimizer) -> None:
        library.exchange_stepping(None)
        self._record(optimizer)

    def _record(self, optimizer: Optimizer) -> None:
        parameters, before = _parameters(optimizer), self._thread.before.get(optimizer)
        if before is None:  # the watch began inside the step
            return
        written = _local_parts(parameters)
        if before.values and len(before.values[0]) == len(parameters):
            inputs = [*before.values, _look_at_gradients(parameters)]
            values = library.record_step(f"{type(optimizer).__name__}.step", written, inputs)
        else:  # a subclass has gone on after its base's step, and those ops were watched one by one
            values = library.look_at_each(written)
        before.values.clear()
        for value in filter(None, values):
            leaf, owner = tape.memory_of(value), weakref.ref(optimizer)
            self._session.suspect(Sink.PARAMETER, value, leaf=leaf, optimizer=owner, since=before.sequence_number)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]


def _local_parts(tensors: list[Any]) -> list[Tensor]:
    return [each if type(each) in PLAIN_TYPES else local_part(each) for each in tensors]


def _look_at_gradients(parameters: list[Tensor]) -> list[tape.Value]:
    values: list[tape.Value] = library.look_at_each(_local_parts([each.grad for each in parameters]))
    return values
