"""`%load_ext safeops`: the guard for an IPython session. It imports nothing of IPython's."""

from __future__ import annotations

import contextlib
import linecache
from types import TracebackType
from typing import Any

from safeops import _guard
from safeops._faults import blocks, location
from safeops._faults.errors import SafeOpsError

_loaded: dict[int, contextlib.ExitStack] = {}  # by shell


def load(shell: Any) -> None:
    """Guards the session, and calls `check()` at the end of each cell."""
    if id(shell) in _loaded:
        return
    with contextlib.ExitStack() as stack:
        if not _guard.is_enabled():
            _guard.enable()
        stack.callback(_guard.disable)
        _check_each_cell(shell, stack)
        _end_tracebacks_at_the_caller(shell, stack)
        _loaded[id(shell)] = stack.pop_all()


def unload(shell: Any) -> None:
    if stack := _loaded.pop(id(shell), None):
        stack.close()


def _check_each_cell(shell: Any, stack: contextlib.ExitStack) -> None:
    def check(result: Any) -> None:
        """IPython only prints what a callback raises, and "run all" must stop here."""
        try:
            blocks.check_the_process()
        except SafeOpsError as fault:
            if result is not None and not result.success:  # `%debug` is still for the cell's own exception
                shell.InteractiveTB.ostream.write(
                    f"The cell also had a deferred fault:\n{type(fault).__name__}: {fault}\n"
                )
                return
            if result is not None:
                result.error_in_exec = fault
            shell.last_execution_succeeded = False
            _show_deferred(shell, fault)

    shell.events.register("post_run_cell", check)
    stack.callback(shell.events.unregister, "post_run_cell", check)


def _show_deferred(shell: Any, fault: SafeOpsError) -> None:
    """`%debug` and `%pdb` need a frame. The call's are gone, so they get one with the session's variables."""
    name, source = "<the end of the cell>", "raise fault  # which was deferred\n"
    linecache.cache[name] = (len(source), None, [source], name)
    try:
        exec(compile(source, name, "exec"), shell.user_global_ns, {"fault": fault.with_traceback(None)})
    except SafeOpsError:
        trace = fault.__traceback__ and fault.__traceback__.tb_next
        shell.showtraceback((type(fault), fault.with_traceback(trace), trace), tb_offset=0)


def _end_tracebacks_at_the_caller(shell: Any, stack: contextlib.ExitStack) -> None:
    """A shell has one custom handler, so the one that it had still gets its own exceptions."""
    their_types, their_handler = shell.custom_exceptions, shell.CustomTB

    def show(_: Any, kind: type, error: BaseException, trace: TracebackType, tb_offset: int | None = None) -> Any:
        if isinstance(error, SafeOpsError):
            _drop_internal_frames(trace)
        if isinstance(error, their_types):
            return their_handler(kind, error, trace, tb_offset=tb_offset)
        return shell.showtraceback((kind, error, trace), tb_offset=tb_offset)

    def restore() -> None:
        if shell.CustomTB is ours:
            shell.custom_exceptions, shell.CustomTB = their_types, their_handler

    shell.set_custom_exc((*their_types, SafeOpsError), show)
    ours = shell.CustomTB
    stack.callback(restore)


def _drop_internal_frames(trace: TracebackType) -> None:
    """`%debug` opens in the last frame, and the fault says all that those of torch and safeops would."""
    last: TracebackType = trace
    each: TracebackType | None = trace
    while each is not None:
        if not location.is_internal(each.tb_frame) and each.tb_frame.f_globals is not vars(contextlib):
            last = each
        each = each.tb_next
    last.tb_next = None
