"""What the open watches have seen for one owner of faults, and the moment at which it becomes a fault."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn import Module

from safeops import _nested, _torch_internals
from safeops._faults import location, pending_faults, scopes
from safeops._faults.errors import SafeOpsError, add_note
from safeops._faults.pending_faults import Destination
from safeops._native import library
from safeops._watch import tape
from safeops._watch.blame import Blame
from safeops._watch.buffers import BufferRecorder
from safeops._watch.model import WatchedModel
from safeops._watch.records import Sink, Suspect
from safeops._watch.steps import StepRecorder

# A loop with no optimizer never waits by itself, and would keep the record of every pass.
_MOST_PASSES = 64
# Below float16's smallest normal number, a scale no longer explains an overflow.
_HOPELESS_SCALE = 2.0**-14
_NOTE = "safeops.watch: when this was raised,"


_everywhere: list[Watch] = []
_sessions: dict[scopes.Owner, Session] = {}


class Watch:
    """One block."""

    def __init__(self, model: Module | None, scaler: GradScaler | None) -> None:
        self.model, self.scaler = model, scaler
        self.is_open = True
        self.sessions: set[Session] = set()

    def begin_everywhere(self) -> None:
        _everywhere.append(self)
        _publish()

    def end(self) -> None:
        """The caller has settled its own session. Others may still be running."""
        try:
            for session in list(self.sessions):
                if session.owner is not scopes.current_owner():
                    session.before_wait()()
        finally:
            self.is_open = False
            if self in _everywhere:
                _everywhere.remove(self)
                _publish()
            for session in list(self.sessions):
                session.drop_what_has_ended()


def _publish() -> None:
    """Another thread may change the list between the look and the call, so whoever ends last looks again."""
    published = None
    while published != (published := bool(_everywhere)):
        library.set_observes_everywhere(published)


def _watches_around(scope: scopes.Scope | None) -> list[Watch]:
    own = [each.watch for each in scope.outwards() if each.watch and each.watch.is_open] if scope else []
    return [*_everywhere, *reversed(own)]


def current() -> Session | None:
    """That of this thread or task, unless it is not watched."""
    scope = scopes.current()
    owner = scope.owner if scope else scopes.PROCESS
    if session := _sessions.get(owner):
        return session
    if not _watches_around(scope):
        return None
    session = _sessions.setdefault(owner, Session(owner))
    if owner is not scopes.PROCESS:
        owner.at_end.callback(_end_session_of, owner)
    if session.watches():
        return session
    _end_session_of(owner)  # another thread has just ended the watch
    return None


def _end_session_of(owner: scopes.Owner) -> None:
    if session := _sessions.pop(owner, None):
        session.close()


def forget_all() -> None:
    """In a forked child, whose parent's blocks are none of its business."""
    inherited = [watch for owner in scopes.owners() for scope in owner.scopes for watch in _watches_around(scope)]
    for watch in (*inherited, *_everywhere):
        watch.is_open = False
    _everywhere.clear()
    _publish()
    for owner in list(_sessions):
        _end_session_of(owner)


class Session:
    def __init__(self, owner: scopes.Owner) -> None:
        self.owner = owner
        self.steps, self.buffers = StepRecorder(self), BufferRecorder()
        self._watches: set[Watch] = set()  # all that know of it
        self._models: dict[int, WatchedModel] = {}
        self.is_at_step = False  # the coming wait is an optimizer's
        self._seen_scalers: dict[GradScaler, int] = {}  # with the backward passes that had ended by then
        self.backward_passes = 0
        self._suspects: list[Suspect] = []
        self._passes = self._passes_at_last_wait = 0
        self._blame = Blame()
        self._lock = threading.Lock()

    def watches(self) -> list[Watch]:
        """Those that cover it now. Each will tell it when it ends."""
        watches = _watches_around(self._innermost_scope())
        for watch in watches:
            watch.sessions.add(self)
        self._watches.update(watches)
        return watches

    @property
    def watches_all(self) -> bool:
        return any(watch.model is None for watch in self.watches())

    @property
    def models(self) -> list[WatchedModel]:
        watched = (self.watched(watch.model) for watch in self.watches() if watch.model is not None)
        return list(dict.fromkeys(filter(None, watched)))

    def watched(self, model: Module) -> WatchedModel | None:
        """None if its hooks are there for some other thread."""
        if id(model) not in self._models and any(watch.model is model for watch in self.watches()):
            self.buffers.track(model)
            return self._models.setdefault(id(model), WatchedModel(model, self))
        return self._models.get(id(model))

    def drop_what_has_ended(self) -> None:
        watches = self.watches()
        if not watches:
            _end_session_of(self.owner)
            return
        self._watches = {watch for watch in list(self._watches) if watch.is_open}
        for key in self._models.keys() - {id(watch.model) for watch in watches}:
            if watched := self._models.pop(key, None):
                watched.close()
        if not self.watches_all:
            self.buffers.keep_only([watch.model for watch in watches if watch.model is not None])

    def close(self) -> None:
        for watch in list(self._watches):
            watch.sessions.discard(self)
        while self._models:
            self._models.popitem()[1].close()
        for take in (library.take_gradients, library.take_leaves, library.take_last_tested):
            take(self.owner.id)

    def _innermost_scope(self) -> scopes.Scope | None:
        return next(iter(self.owner.scopes[-1:]), None)

    def _destination(self) -> Destination:
        """Another thread may run the backward of this owner's ops, or end a watch that covers it."""
        if scopes.current_owner() is self.owner:
            return Destination(*library.destination_of_watch())
        scope = self._innermost_scope()
        return Destination("collect", scope=scope.id) if scope else Destination("defer")

    def suspect(self, sink: Sink, value: tape.Value, **details: Any) -> Suspect:
        suspect = Suspect(sink, value, self._destination(), self.backward_passes, self._passes, **details)
        with self._lock:
            self._suspects.append(suspect)
        return suspect

    def deferred_fault_of(self, suspects: Sequence[Suspect]) -> SafeOpsError | None:
        """After a wait, and whoever else has reported them."""
        deferred = [each for each in suspects if each.destination.kind == "defer" and each.value.is_resolved()]
        if not (bad := [each for each in deferred if not each.value.is_clean()]):
            return None
        faults = Blame().faults_of(bad, BufferRecorder(), self.models, self.watches_all, self._may_overflow)
        return faults[0][0].to_error() if faults else None

    def notice(self, scaler: GradScaler) -> None:
        self._seen_scalers[scaler] = self.backward_passes

    def begin_pass(self) -> None:
        self._passes += 1
        if self._passes - self._passes_at_last_wait > _MOST_PASSES:
            self.before_wait(is_interim=True)()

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
        if not pending_faults.has_faulted and not self._suspects and (found := self._first_bad(())):
            print(f"safeops.watch: at exit, {found[0]} held a NaN or +inf:\n{found[1]}", file=sys.stderr)

    def _first_bad(self, tensors: Iterable[tuple[str, Tensor]]) -> tuple[str, SafeOpsError] | None:
        with contextlib.suppress(RuntimeError):  # the program may have ended the CUDA context
            tested = library.take_last_tested(self.owner.id)
            held = [(f"`{name}`", value) for name, tensor in tensors if (value := tape.look(tensor))]
            held += [("the last tensor that the program tested", tested)] if tested else []
            if held and library.settle_tape() and (found := self._blame.in_hand(held, self.models)):
                return found[0], found[1].to_error()
        return None

    def run_backward(self, run: Callable[[], Any], roots: Sequence[object]) -> Any:
        if library.in_backward():  # a reentrant checkpoint's, which starts from activations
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

    def _take_gradients(self, line: Callable[[], location.SourceLine | None]) -> None:
        for value, leaf in library.take_gradients(self.owner.id):
            self.suspect(Sink.GRADIENT, value, line=line(), leaf=tape.Memory(*leaf))

    def see_output(self, module: Module, output: object) -> None:
        is_inference = not torch.is_grad_enabled()
        if module.training and not is_inference:
            return
        if torch.compiler.is_compiling() or is_tracing() or not location.is_in_one_module():
            return
        if library.in_backward() or _torch_internals.is_replica(module) or library.is_in_function():
            return
        if not self.watches_all:  # the hook is there for some other thread
            return
        self.begin_pass()
        line = _users_line()
        for name, tensor in _nested.tensors_in(output, "output"):
            if value := tape.look(tensor):
                self.suspect(Sink.OUTPUT if is_inference else Sink.OUTPUT_IN_EVAL, value, line=line(), name=name)

    def before_wait(self, is_interim: bool = False) -> Callable[[], None]:
        """Takes the suspects that the coming wait will settle: another thread may add more during it."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # nothing can be read
            return lambda: None
        self._take_gradients(lambda: None)
        is_at_step, self.is_at_step = self.is_at_step, False
        for leaf in () if is_interim or is_at_step else library.take_leaves(self.owner.id):
            if value := tape.look(leaf):
                self.suspect(Sink.LEAF, value, leaf=tape.memory_of(value))
        for name, module, value in self.buffers.written():
            models = tuple(each.label for each in self.models if module in each.labels)
            is_saved = _torch_internals.is_persistent(module, name.rpartition(".")[2])
            self.suspect(Sink.BUFFER if is_saved else Sink.CACHE, value, name=name, models=models)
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
        faults = self._blame.faults_of(suspects, self.buffers, self.models, self.watches_all, self._may_overflow)
        if not is_interim:
            self._blame.forget_reports()
            self._seen_scalers = {each: at for each, at in self._seen_scalers.items() if at == self.backward_passes}
        pending_faults.file(faults)

    def _may_overflow(self) -> bool:
        scalers = [*(watch.scaler for watch in self.watches() if watch.scaler), *self._seen_scalers]
        return any(scaler.is_enabled() and scaler.get_scale() >= _HOPELESS_SCALE for scaler in scalers)


def _users_line() -> Callable[[], location.SourceLine | None]:
    """Looks only if it is asked, and only once."""

    @functools.cache
    def line() -> location.SourceLine | None:
        here = location.current_location()
        return here.user_line or here.line

    return line


def _tensors_in_hand(error: BaseException) -> Iterator[tuple[str, Tensor]]:
    """The variables of the frames that raised it, out to the first that is not torch's or ours."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        yield from ((name, value) for name, value in list(frame.f_locals.items()) if isinstance(value, Tensor))
        if not location.is_internal(frame):
            return
