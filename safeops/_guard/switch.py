"""Turns the guard on for the process while anything holds it. csrc/torch/guard/entries.h says how it gets in."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from safeops import _compile
from safeops._faults.forks import in_forked_child
from safeops._native import library

_holders: set[Hashable] = set()
_installing = threading.RLock()


def _reset() -> None:
    global _installing
    _installing = threading.RLock()


in_forked_child(_reset)


def is_on() -> bool:
    """For this thread or task."""
    return bool(library.guard_finite)


def install() -> None:
    with _installing:  # a server's first requests come together
        _compile.install()


def switch_on(holder: Hashable) -> None:
    install()
    _holders.add(holder)
    _publish()


def switch_off(holder: Hashable) -> None:
    _holders.discard(holder)
    _publish()


def _publish() -> None:
    """Another thread may change the holders between the look and the call, so whoever ends last looks again."""
    published = None
    while published != (published := bool(_holders)):
        library.set_guard(published)
