"""Turns the guard on for as long as anything holds it. csrc/torch/guard/entries.h says how it gets between calls."""

from __future__ import annotations

from collections.abc import Hashable

from safeops import _compile
from safeops._native import library

_holders: set[Hashable] = set()


def is_on() -> bool:
    return bool(_holders)


def switch_on(holder: Hashable) -> None:
    _compile.install()
    _holders.add(holder)
    _publish()


def switch_off(holder: Hashable) -> None:
    _holders.discard(holder)
    _publish()


def _publish() -> None:
    """Another thread may change the holders between the look and the call, so whoever ends last looks again."""
    published = None
    while published != (published := is_on()):
        library.set_guard(published)
