"""Probes what each module takes and returns."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from safeops import _nested, _torch_internals
from safeops._faults import place
from safeops._faults.channel import channel
from safeops._faults.errors import add_note
from safeops._torch_internals import is_replica, own_buffers, own_parameters
from safeops._watch import blame, probes
from safeops._watch.backward import GradientRecorder
from safeops._watch.records import ModuleCall, Sighting

_NOTE = "The module that raised this had been handed a NaN or +inf:"


class _Running(NamedTuple):
    module: Module
    call: ModuleCall
    prober: probes.Prober
    called: set[int]  # the ids of the modules that it has called


class _Stack(threading.local):
    def __init__(self) -> None:
        self.running: list[_Running] = []


class ForwardRecorder:
    def __init__(self, model: Module, gradients: GradientRecorder, suspect: Callable[[ModuleCall], None]) -> None:
        self._model, self._gradients, self._suspect = model, gradients, suspect
        self._stack = _Stack()
        self._data_parallel: _Running | None = None  # the caller of replicas, which run on other threads

    def enter(self, name: place.ModuleName, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running = self._stack.running
        if module is self._model and not _torch_internals.in_backward():
            running.clear()  # a KeyboardInterrupt skips leave()
        outer = running[-1] if running else self._data_parallel if is_replica(module) else None
        call = self._new_call(name, outer)
        if outer:
            outer.called.add(id(module))
        this = _Running(module, call, running[-1].prober if running else probes.Prober(), set())
        if is_replica(module) and not (running and is_replica(running[-1].module)):
            self._gradients.note_replica(module, name)
        running.append(this)
        if isinstance(module, torch.nn.DataParallel):
            self._data_parallel = this
        named = _nested.named_arguments(module, args, kwargs)
        inputs = [pair for path, value in named.items() for pair in _nested.tensors_in(value, path)]
        self._gradients.enter(call, module, inputs)
        if not call.is_recomputed:
            call.inputs = _sight(this, inputs)
            call.state = _sight(this, own_buffers(module))  # now, since forward may write to them

    def leave(self, module: Module, output: object) -> None:
        running = self._stack.running
        if not running or running[-1].module is not module:  # an earlier hook raised, or the watch began mid-call
            return
        this = running.pop()
        call = this.call
        if this is self._data_parallel:
            self._data_parallel = None
        outputs = list(_nested.tensors_in(output, "output"))
        self._gradients.leave(
            call, module, outputs, is_outermost=not running and (call.is_recomputed or not call.parent)
        )
        if call.is_recomputed:
            return
        if output is None and (error := sys.exc_info()[1]):
            _note_birthplace(error, call)
        call.outputs = _sight(this, outputs)
        sightings = call.outputs + [each for child in call.children for each in child.inputs]
        has_replicas = isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1  # with their own copies
        if not has_replicas and any(each.probe.is_queued or each.probe.finding for each in sightings):
            call.state += _state_used(this, module)
        if call.parent is None:
            self._suspect(call)

    def _new_call(self, name: place.ModuleName, outer: _Running | None) -> ModuleCall:
        is_recomputed = _torch_internals.in_backward()
        parent = outer.call if outer else self._gradients.running_call() if is_recomputed else None
        if parent:
            line, user_line = place.nearest_line() or parent.line, None
            if line and not place.is_users(line):
                user_line = parent.line if parent.line and place.is_users(parent.line) else parent.user_line
        else:
            line, user_line, _, _ = place.current_place()
        replica = parent.replica if parent and place.replica.number is None else place.replica.number
        call = ModuleCall(name, parent, line, user_line, replica, threading.get_ident(), is_recomputed)
        if parent and not is_recomputed:
            parent.children.append(call)
        return call


def _note_birthplace(error: BaseException, call: ModuleCall) -> None:
    """A check inside the model may raise at a NaN, which then never reaches the output."""
    if any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):  # by an inner module
        return
    with contextlib.suppress(RuntimeError):  # the error may be the end of the CUDA context
        channel.wait()
        if fault := blame.fault_in_hand(call):
            add_note(error, f"{_NOTE}\n{fault.to_error()}")


def _sight(
    this: _Running, tensors: Iterable[tuple[str, Tensor]], prefix: str = "", may_be_mask: bool = True
) -> list[Sighting]:
    probed = ((name, this.prober.probe(tensor, may_be_mask)) for name, tensor in tensors)
    return [Sighting(prefix + name, probe) for name, probe in probed if probe]


def _state_used(this: _Running, module: Module, prefix: str = "") -> Iterator[Sighting]:
    """Its parameters, and the state of children that it did not call: MultiheadAttention reads `out_proj.weight`."""
    yield from _sight(this, own_parameters(module), prefix, may_be_mask=False)
    if prefix:
        yield from _sight(this, own_buffers(module), prefix)
    for name, child in _torch_internals.children(module).items():
        if child is not None and id(child) not in this.called:
            yield from _state_used(this, child, f"{prefix}{name}.")
