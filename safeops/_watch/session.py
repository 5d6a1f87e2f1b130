"""What is in place for as long as any watch is open, and the moment at which what it saw becomes a fault."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module

from safeops import _nested, _torch_internals
from safeops._faults import batches, optimizers, pending_faults, place
from safeops._faults.errors import SafeOpsError, add_note
from safeops._native import library
from safeops._watch import places, tape
from safeops._watch.blame import Blame
from safeops._watch.model import WatchedModel
from safeops._watch.records import Sink, Suspect
from safeops._watch.steps import StepRecorder

# A loop with no optimizer never waits by itself, and would keep the record of every pass.
_MOST_PASSES = 64
# Below float16's smallest normal number, a scale no longer explains an overflow.
_HOPELESS_SCALE = 2.0**-14
_NOTE = "safeops.watch: when this was raised,"


class Session:
    def __init__(self) -> None:
        self.models: list[WatchedModel] = []
        self.watches_all = False  # some block has no model
        self.given_scalers: list[GradScaler] = []
        self.is_at_step = False  # the coming wait is an optimizer's
        self._seen_scalers: dict[GradScaler, int] = {}  # with the backward passes that had ended by then
        self.backward_passes = 0
        self._suspects: list[Suspect] = []
        self._passes = self._passes_at_last_wait = 0
        self._blame = Blame()
        self._lock = threading.Lock()

    def open(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # a compiled kernel is many ops at once
        optimizers.arm()
        stack.enter_context(batches.noting())
        StepRecorder(self).open(stack)
        stack.enter_context(_torch_internals.around_backward(self._run_backward))
        stack.enter_context(self._noticing_scalers())
        pending_faults.watches.append(self._before_wait)
        stack.callback(self._stop_waiting)
        stack.callback(library.stop_observing)
        library.start_observing(places.locate, _torch_internals.MODULE_CALL)

    def see_outputs(self, stack: contextlib.ExitStack) -> None:
        self.watches_all = True
        stack.callback(setattr, self, "watches_all", False)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        stack.enter_context(torch.nn.modules.module.register_module_forward_hook(self._see_output))

    def suspect(self, sink: Sink, value: tape.Value, **details: Any) -> None:
        destination = library.destination_of_watch(library.on_fault)
        with self._lock:
            self._suspects.append(Suspect(sink, value, destination, self.backward_passes, self._passes, **details))

    def notice(self, scaler: GradScaler) -> None:
        self._seen_scalers[scaler] = self.backward_passes

    def begin_pass(self) -> None:
        self._passes += 1
        if self._passes - self._passes_at_last_wait > _MOST_PASSES:
            self._before_wait(is_interim=True)()

    def note_birthplace(self, error: BaseException) -> None:
        """A check may raise at a NaN, which then never reaches the loss."""
        has_note = any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ()))
        if has_note or not isinstance(error, Exception) or (isinstance(error, SafeOpsError) and error.origin):
            return
        if found := self._first_bad(_tensors_in_hand(error)):
            name, birthplace = found
            add_note(error, f"{_NOTE} {name} held a NaN or +inf:\n{birthplace}")
            if isinstance(error, SafeOpsError):
                error.origin = birthplace.origin

    def explain_exit(self) -> None:
        """A script often looks at its loss, and exits before backward."""
        if not pending_faults.fault_counts() and not self._suspects and (found := self._first_bad(())):
            print(f"safeops.watch: at exit, {found[0]} held a NaN or +inf:\n{found[1]}", file=sys.stderr)

    def _first_bad(self, tensors: Iterable[tuple[str, Tensor]]) -> tuple[str, SafeOpsError] | None:
        with contextlib.suppress(RuntimeError):  # the program may have ended the CUDA context
            tested = library.take_last_tested()
            held = [(f"`{name}`", value) for name, tensor in tensors if (value := tape.look(tensor))]
            held += [("the last tensor that the program tested", tested)] if tested else []
            if held and library.settle_tape() and (found := self._blame.in_hand(held, self.models)):
                return found[0], found[1].to_error()
        return None

    def _stop_waiting(self) -> None:
        with contextlib.suppress(ValueError):  # a forked child has none
            pending_faults.watches.remove(self._before_wait)

    @contextlib.contextmanager
    def _noticing_scalers(self) -> Iterator[None]:
        scale = GradScaler.scale

        @functools.wraps(scale)
        def noticed(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            self.notice(scaler)
            return scale(scaler, *args, **kwargs)

        GradScaler.scale = noticed  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            if GradScaler.scale is noticed:
                GradScaler.scale = scale  # type: ignore[method-assign]

    def _run_backward(self, run: Callable[[], Any], roots: Sequence[object]) -> Any:
        if _torch_internals.in_backward():  # a reentrant checkpoint's, which starts from activations
            return run()
        self.begin_pass()
        line = _users_line()
        models = tuple(each.label for each in self.models if each.last_pass == self.backward_passes)
        for root in roots:
            if isinstance(root, Tensor) and (value := tape.look(root)):
                name = "the loss" if root.numel() == 1 else "the tensor that backward started from"
                self.suspect(Sink.LOSS, value, line=line(), name=name, models=models)
        try:
            gradients = run()
            for gradient in gradients or ():
                if gradient is not None and (value := tape.look(gradient)):
                    self.suspect(Sink.GRADIENT, value, line=line(), name="a result of torch.autograd.grad")
            return gradients
        finally:
            self._take_gradients(line)
            self.backward_passes += 1

    def _take_gradients(self, line: Callable[[], place.Line | None]) -> None:
        for value, leaf in library.take_gradients():
            self.suspect(Sink.GRADIENT, value, line=line(), leaf=tape.Memory(*leaf))

    def _see_output(self, module: Module, _: object, output: object) -> None:
        is_inference = not torch.is_grad_enabled()
        if module.training and not is_inference:
            return
        if torch.compiler.is_compiling() or _torch_internals.is_jit_tracing() or not place.is_in_one_module():
            return
        if _torch_internals.in_backward() or _torch_internals.is_replica(module) or library.is_in_function():
            return
        self.begin_pass()
        line = _users_line()
        for name, tensor in _nested.tensors_in(output, "output"):
            if value := tape.look(tensor):
                self.suspect(Sink.OUTPUT if is_inference else Sink.OUTPUT_IN_EVAL, value, line=line(), name=name)

    def _before_wait(self, is_interim: bool = False) -> Callable[[], None]:
        """Takes the suspects that the coming wait will settle: another thread may add more during it."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # nothing can be read
            return lambda: None
        self._take_gradients(lambda: None)
        is_at_step, self.is_at_step = self.is_at_step, False
        for leaf in () if is_interim or is_at_step else library.take_leaves():
            if value := tape.look(leaf):
                self.suspect(Sink.LEAF, value, leaf=tape.memory_of(value))
        with self._lock:
            suspects, self._suspects, self._passes_at_last_wait = self._suspects, [], self._passes
        return functools.partial(self._conclude, suspects, is_interim)

    def _conclude(self, suspects: list[Suspect], is_interim: bool) -> None:
        if not library.settle_tape():
            with self._lock:
                self._suspects[:0] = suspects
            return
        suspects = [
            each
            for each in suspects
            if not each.value.is_clean()
            and not (each.sink is Sink.OUTPUT_IN_EVAL and each.backward_passes < self.backward_passes)
        ]
        if is_interim:  # a backward pass may yet follow the latest of these
            recent = self._passes - _MOST_PASSES // 2
            undecided = [each for each in suspects if each.sink is Sink.OUTPUT_IN_EVAL and each.passes > recent]
            suspects = [each for each in suspects if each.sink is not Sink.OUTPUT_IN_EVAL or each.passes <= recent]
            with self._lock:
                self._suspects[:0] = undecided
        faults = self._blame.faults_of(suspects, self.models, self.watches_all, self._may_overflow)
        if not is_interim:
            self._blame.forget_reports()
            self._seen_scalers = {each: at for each, at in self._seen_scalers.items() if at == self.backward_passes}
        pending_faults.file(faults)

    def _may_overflow(self) -> bool:
        scalers = [*self.given_scalers, *self._seen_scalers]
        return any(scaler.is_enabled() and scaler.get_scale() >= _HOPELESS_SCALE for scaler in scalers)


def _users_line() -> Callable[[], place.Line | None]:
    """Looks only if it is asked, and only once."""

    @functools.cache
    def line() -> place.Line | None:
        here = place.current_place()
        return here.user_line or here.line

    return line


def _tensors_in_hand(error: BaseException) -> Iterator[tuple[str, Tensor]]:
    """The variables of the frames that raised it, out to the first that is not torch's or ours."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        yield from ((name, value) for name, value in list(frame.f_locals.items()) if isinstance(value, Tensor))
        if not place.is_internal(frame):
            return
