"""Who owns a fault: the process, or one thread or task. See Note [Scopes] in csrc/runtime/scopes.h."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from safeops import _torch_internals
from safeops._native import library

if TYPE_CHECKING:
    from safeops._faults.pending_faults import Merged

_ids = itertools.count(1)
_open: dict[int, Scope] = {}


class Owner:
    """A thread or a task is one from its first block with `scope="thread"` to the end of that block."""

    def __init__(self, id: int) -> None:
        self.id = id
        self.scopes: list[Scope] = []  # innermost last
        self.pending: Merged = {}
        self.suspect_optimizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.at_end = contextlib.ExitStack()


PROCESS = Owner(0)


class Scope:
    """One block, as the thread or task that opened it sees it. Inside one that has an owner, each has one."""

    def __init__(
        self,
        has_owner: bool,
        options: dict[str, str] | None = None,
        folder: str | None = None,
        guards: bool = False,
        watch: Any = None,
        collector: Merged | None = None,
    ) -> None:
        self.id, parent = next(_ids), current()
        self._outer_ids = [each.id for each in parent.outwards()] if parent else []
        self.folder, self.watch, self.collector = folder, watch, collector
        self._context = library.running_context()
        self._task: int = parent._task if parent and parent._context is self._context else self.id
        outer = parent.owner if parent else PROCESS
        self.owner: Owner = outer if self._task != self.id or outer is PROCESS else Owner(self.id)
        if has_owner and self.owner is PROCESS:
            self.owner = Owner(self.id)
        self._native: Any = library.Scope(
            parent and parent._native, self.id, self.owner.id, self._task, **(options or {}),
            guards=guards, watches=watch is not None, collects=collector is not None,
        )  # fmt: skip
        self._stack = contextlib.ExitStack()

    def open(self) -> None:
        self._stack.enter_context(_torch_internals.around_backward(_carry_scope))
        _open[self.id] = self
        if self.owner is not PROCESS:
            self.owner.scopes.append(self)
        self._native.set_open(True)
        library.make_current(self._native)

    def close(self) -> None:
        """Also after an `open` that was interrupted. A context may keep it, since closed ones are skipped."""
        self._native.set_open(False)
        _open.pop(self.id, None)
        self._context = None
        self._stack.close()
        if self in self.owner.scopes:
            self.owner.scopes.remove(self)
            if not self.owner.scopes:
                self.owner.at_end.close()

    def outwards(self) -> Iterator[Scope]:
        """Those that are open, of itself and the scopes around it."""
        return filter(None, map(_open.get, (self.id, *self._outer_ids)))

    def nearest_collector(self) -> Merged | None:
        collectors = (each.collector for each in self.outwards() if each._task == self._task)
        return next((each for each in collectors if each is not None), None)

    def nearest_folder(self) -> str | None:
        return next((each.folder for each in self.outwards() if each.folder is not None), None)


def current() -> Scope | None:
    return _open.get(library.current_scope()) if _open else None


def current_owner() -> Owner:
    scope = current()
    return scope.owner if scope else PROCESS


def with_id(id: int) -> Scope | None:
    """None once it has closed."""
    return _open.get(id)


def owners() -> set[Owner]:
    return {PROCESS, *(scope.owner for scope in list(_open.values()))}


def stop_collecting() -> None:
    for scope in list(_open.values()):
        scope.collector = None
        scope._native.stop_collecting()


@_torch_internals.passed_over_by_dynamo
def _carry_scope(run: Callable[[], Any], _: object) -> Any:
    return library.call_carrying_scope(run)
