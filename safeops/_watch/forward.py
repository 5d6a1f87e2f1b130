"""Notes what each module of a watched model takes and returns."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import DataParallel, Module

from safeops import _nested, _torch_internals
from safeops._faults import location
from safeops._native import library
from safeops._torch_internals import is_replica, own_buffers, own_parameters
from safeops._watch.backward import GradientRecorder
from safeops._watch.records import Label, ModuleCall, Side, Sighting, Sink, clock

if TYPE_CHECKING:
    from safeops._watch.model import WatchedModel

# Between enter() and a module's caller, at the least: itself, its hook, and two of torch's.
_INTERNAL_CALLS = 4


class _Running:
    __slots__ = ("call", "called", "module", "passed_on")

    def __init__(self, module: Module, call: ModuleCall) -> None:
        self.module, self.call = module, call
        self.called: set[int] = set()  # the ids of the modules that it has called
        self.passed_on = False  # something that may be bad, to one of them


class _Stack(threading.local):
    def __init__(self) -> None:
        self.running: list[_Running] = []


class ForwardRecorder:
    def __init__(self, watched: WatchedModel, gradients: GradientRecorder) -> None:
        self._watched, self._gradients = watched, gradients
        self._stack = _Stack()
        self._data_parallel: _Running | None = None  # the caller of replicas, which run on other threads

    def enter(self, label: Label, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running, is_recomputed, is_copy = self._stack.running, library.in_backward(), is_replica(module)
        if module is self._watched.model and running and not is_recomputed and location.times_running(module) < 2:
            running.clear()  # a KeyboardInterrupt skips leave()
        outer = running[-1] if running else self._data_parallel if is_copy else None
        parent = outer.call if outer else self._gradients.running_call() if is_recomputed else None
        inputs = _nested.tensor_arguments(module, args, kwargs)
        replica = location.replica.number
        if parent:
            line = location.nearest_line(_INTERNAL_CALLS) or parent.line
            call = ModuleCall(label, parent, line, parent.replica if replica is None else replica, is_recomputed)
        else:
            self._watched.begin_pass()
            here = location.current_location()
            call = ModuleCall(label, None, here.line, replica, is_recomputed)
            call.root_user_line = here.user_line
        if is_copy and not (running and is_replica(running[-1].module)):
            self._gradients.note_replica(module, label)
        this = _Running(module, call)
        running.append(this)
        if isinstance(module, DataParallel):
            self._data_parallel = this
        if parent:
            self._gradients.claim(parent, module, inputs)
        else:
            self._gradients.begin_pass(inputs)
        if is_recomputed:
            return
        given = self._watched.sight(call, Side.INPUT, inputs, call.started)
        if outer:
            outer.called.add(id(module))
            outer.passed_on |= bool(given)
        if buffers := own_buffers(module):  # now, since forward may write to them
            self._watched.sight(call, Side.BUFFER, buffers, call.started)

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
        if output is None and (error := location.error_leaving(module)):
            self._watched.session.note_birthplace(error)
        returned: list[Sighting] = self._watched.sight(call, Side.OUTPUT, outputs, next(clock))
        if not has_replicas and (returned or this.passed_on):
            self._sight_state(this, module)
        if call.parent is None:
            self._watched.suspect(Sink.OUTPUT, returned)

    def _sight_state(self, this: _Running, module: Module, prefix: str = "") -> None:
        """Also that of children that it did not call: MultiheadAttention reads `out_proj.weight`."""

        def sight(side: Side, tensors: list[tuple[str, Tensor]]) -> None:
            self._watched.sight(this.call, side, [(prefix + name, each) for name, each in tensors], this.call.started)

        sight(Side.PARAMETER, own_parameters(module))
        if prefix:
            sight(Side.BUFFER, own_buffers(module))
        for name, child in _torch_internals.children(module).items():
            if child is not None and id(child) not in this.called:
                self._sight_state(this, child, f"{prefix}{name}.")
