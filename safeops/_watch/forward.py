"""Probes what each module takes and returns."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import DataParallel, Module

from safeops import _nested, _torch_internals
from safeops._faults import deferred, place
from safeops._faults.errors import add_note
from safeops._torch_internals import in_backward, is_replica, own_buffers, own_parameters
from safeops._watch import blame, probes
from safeops._watch.backward import GradientRecorder
from safeops._watch.records import Label, ModuleCall, Sighting

_NOTE = "The module that raised this had been handed a NaN or +inf:"
# Between enter() and a module's caller, at the least: itself, its hook, and two of torch's.
_INTERNAL_CALLS = 4


class _Running:
    __slots__ = ("call", "called", "module", "prober")

    def __init__(self, module: Module, call: ModuleCall, prober: probes.Prober) -> None:
        self.module, self.call, self.prober = module, call, prober
        self.called: set[int] = set()  # the ids of the modules that it has called

    def sight(self, tensors: list[tuple[str, Tensor]], prefix: str = "", may_be_mask: bool = True) -> list[Sighting]:
        sightings = []
        for name, tensor in tensors:
            if probe := self.prober.probe(tensor, may_be_mask):
                sightings.append(Sighting(prefix + name, probe))
        return sightings


class _Stack(threading.local):
    def __init__(self) -> None:
        self.running: list[_Running] = []


class ForwardRecorder:
    def __init__(
        self,
        model: Module,
        gradients: GradientRecorder,
        before_pass: Callable[[], None],
        suspect: Callable[[ModuleCall], None],
    ) -> None:
        self._model, self._gradients, self._before_pass, self._suspect = model, gradients, before_pass, suspect
        self._stack = _Stack()
        self._data_parallel: _Running | None = None  # the caller of replicas, which run on other threads

    def enter(self, label: Label, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running, is_recomputed, is_copy = self._stack.running, in_backward(), is_replica(module)
        if module is self._model and running and not is_recomputed and place.times_running(module) < 2:
            running.clear()  # a KeyboardInterrupt skips leave()
        outer = running[-1] if running else self._data_parallel if is_copy else None
        parent = outer.call if outer else self._gradients.running_call() if is_recomputed else None
        inputs = _nested.tensor_arguments(module, args, kwargs)
        replica, thread = place.replica.number, threading.get_ident()
        if parent:
            line = place.nearest_line(_INTERNAL_CALLS) or parent.line
            call = ModuleCall(
                label, parent, line, parent.replica if replica is None else replica, thread, is_recomputed
            )
            if not is_recomputed:
                parent.children.append(call)
        else:
            self._before_pass()
            here = place.current_place()
            call = ModuleCall(label, None, here.line, replica, thread, is_recomputed)
            call.root_user_line = here.user_line
        if outer:
            outer.called.add(id(module))
        if is_copy and not (running and is_replica(running[-1].module)):
            self._gradients.note_replica(module, label)
        this = _Running(module, call, running[-1].prober if running else probes.Prober())
        running.append(this)
        if isinstance(module, DataParallel):
            self._data_parallel = this
        if parent:
            self._gradients.claim(parent, module, inputs)
        else:
            self._gradients.begin_pass(inputs)
        if not is_recomputed:
            call.inputs = this.sight(inputs)
            if buffers := own_buffers(module):  # now, since forward may write to them
                call.state = this.sight(buffers)

    def leave(self, module: Module, _: object, output: object) -> None:
        running = self._stack.running
        if not running or running[-1].module is not module:  # an earlier hook raised, or the watch began mid-call
            return
        this = running.pop()
        call = this.call
        has_replicas = False  # with their own copies of the state
        if this is self._data_parallel:
            self._data_parallel, has_replicas = None, len(module.device_ids) > 1  # type: ignore[arg-type]
        outputs = _nested.tensors_in(output, "output")
        self._gradients.claim(call, module, outputs)
        if not running and (call.is_recomputed or not call.parent):
            self._gradients.end_pass(call, outputs)
        if call.is_recomputed:
            return
        if output is None and (error := place.error_leaving(module)):
            _note_birthplace(error, call)
        call.outputs = this.sight(outputs)
        if not has_replicas and (call.outputs or (call.children and any(child.inputs for child in call.children))):
            call.state += _state_used(this, module)
        if call.parent is None:
            self._suspect(call)


def _note_birthplace(error: BaseException, call: ModuleCall) -> None:
    """A check inside the model may raise at a NaN, which then never reaches the output."""
    if any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):  # by an inner module
        return
    with contextlib.suppress(RuntimeError):  # the error may be the end of the CUDA context
        deferred.wait()
        if fault := blame.fault_in_hand(call):
            add_note(error, f"{_NOTE}\n{fault.to_error()}")


def _state_used(this: _Running, module: Module, prefix: str = "") -> list[Sighting]:
    """Its parameters, and the state of children that it did not call: MultiheadAttention reads `out_proj.weight`."""
    sightings = this.sight(own_parameters(module), prefix, may_be_mask=False)
    if prefix:
        sightings += this.sight(own_buffers(module), prefix)
    for name, child in _torch_internals.children(module).items():
        if child is not None and id(child) not in this.called:
            sightings += _state_used(this, child, f"{prefix}{name}.")
    return sightings
