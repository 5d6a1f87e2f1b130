"""The watch block: its hooks, and the moment at which what they saw becomes a fault."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from safeops import _torch_internals
from safeops._faults import deferred, optimizers, pending_faults
from safeops._faults.blocks import check
from safeops._native import library
from safeops._watch import blame, probes
from safeops._watch.backward import GradientRecorder
from safeops._watch.forward import ForwardRecorder
from safeops._watch.records import Crossing, Label, ModuleCall, Suspect

# A loop with no optimizer never waits by itself, and would keep the record of every pass.
_MOST_PASSES = 64
# Below float16's smallest normal number, a scale no longer explains an overflow.
_HOPELESS_SCALE = 2.0**-14

_open: list[_Watch] = []


def watch(model: Module, *, scaler: torch.amp.GradScaler | None = None) -> contextlib._GeneratorContextManager[None]:
    """Names the module where a NaN or an infinity was born, if one reaches `model`'s output or a gradient.

    The fault is raised where a deferred one is: at `check()`, an optimizer step, or the end of the
    block. Pass the `scaler` that scales the loss, or its overflows count as faults.
    """
    if not isinstance(model, Module):
        raise TypeError(f"watch(): argument 'model' must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("watch(): a TorchScript module takes no hooks; pass the module that it was made from")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"watch(): argument 'scaler' must be a torch.amp.GradScaler, not {type(scaler).__name__}")
    return _watching(model, scaler)


def is_watched(module: Module) -> bool:
    return any(module in each.modules for each in _open)


@contextlib.contextmanager
def _watching(model: Module, scaler: torch.amp.GradScaler | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code has no module boundaries
        watch = next((each for each in _open if each.model is model), None)
        if watch is None:
            watch = _Watch(model)
            watch.open(stack)
        if scaler is not None:
            watch.scalers.append(scaler)
            stack.callback(watch.scalers.remove, scaler)
        stack.callback(deferred.settle)
        yield
    check()  # not while another exception is on its way out: the fault then stays pending


class _Hook:
    """A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not is_compiling() and self._function and not _torch_internals.is_jit_tracing():
            self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class _Watch:
    def __init__(self, model: Module) -> None:
        self.model = model
        self.scalers: list[torch.amp.GradScaler] = []  # of each block that is open on this model
        self.modules = {module: _label(path, module, model) for path, module in model.named_modules()}
        self._suspects: list[Suspect] = []
        self._passes = 0
        self._causes: set[blame.Cause] = set()  # found since the user last asked
        self._lock = threading.Lock()

    def open(self, stack: contextlib.ExitStack) -> None:
        optimizers.arm()
        _open.append(self)
        stack.callback(_open.remove, self)
        pending_faults.watches.append(self._before_wait)
        handles: list[RemovableHandle] = []
        stack.callback(self._close, handles)
        parameters = list(self.model.named_parameters())
        gradients = GradientRecorder(parameters, self._suspect)
        stack.callback(gradients.close)
        forward = ForwardRecorder(self.model, gradients, self._before_pass, self._suspect)
        leave = _Hook(forward.leave)
        for module, label in self.modules.items():
            if isinstance(module, torch.jit.ScriptModule):  # takes no hooks, so it counts as its caller's code
                continue
            # Innermost on both sides, where FSDP has the parameters gathered.
            enter = _Hook(functools.partial(forward.enter, label))
            handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
            handles.append(module.register_forward_hook(leave, prepend=True, always_call=True))
        for path, parameter in parameters:
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                handles.append(parameter.register_hook(_Hook(functools.partial(gradients.see_parameter, path))))

    def _close(self, handles: list[RemovableHandle]) -> None:
        with contextlib.suppress(ValueError):  # one step, since another thread may be opening a block
            pending_faults.watches.remove(self._before_wait)
        for handle in handles:
            handle.remove()

    def _before_pass(self) -> None:
        if self._passes >= _MOST_PASSES:
            conclude = self._before_wait(is_interim=True)
            try:
                deferred.wait()
            finally:
                conclude()

    def _suspect(self, subject: ModuleCall | Crossing) -> None:
        destination = library.destination_of_watch(library.on_fault)
        with self._lock:
            self._passes += isinstance(subject, ModuleCall)
            self._suspects.append(Suspect(subject, destination))

    def _before_wait(self, is_interim: bool = False) -> Callable[[], None]:
        """Takes the suspects that the coming wait will settle: another thread may add more during it."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # nothing can be read
            return lambda: None
        with self._lock:
            suspects, self._suspects, self._passes = self._suspects, [], 0
            causes, self._causes = self._causes, self._causes if is_interim else set()
        return functools.partial(self._conclude, suspects, causes, probes.before_wait())

    def _conclude(self, suspects: list[Suspect], causes: set[blame.Cause], release_records: Callable[[], None]) -> None:
        release_records()
        gradients = (subject for subject, _ in suspects if isinstance(subject, Crossing))
        if any(gradient.probe.finding for gradient in gradients) and self._may_overflow():
            suspects = [each for each in suspects if isinstance(each.subject, ModuleCall)]
        pending_faults.file(blame.faults_of(suspects, self.modules[self.model], causes))

    def _may_overflow(self) -> bool:
        return any(scaler.is_enabled() and scaler.get_scale() >= _HOPELESS_SCALE for scaler in self.scalers)


def _label(path: str, module: Module, model: Module) -> Label:
    path = ".".join(part for part in path.split(".") if part not in _torch_internals.WRAPPER_ATTRIBUTES)
    return Label(path, weakref.ref(module), type(model).__name__)
