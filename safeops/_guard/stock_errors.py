"""Puts stock's own error at the head of a fault, for test suites that match its text and its type.

The text differs by op, path and release, so it is not written down here: stock is run on the same arguments.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator

from safeops._faults.errors import NonFiniteError, SafeOpsError, add_note
from safeops._native import library
from safeops._torch_internals import hidden_from_dynamo

_holders: set[Hashable] = set()


def start_quoting(holder: Hashable) -> None:
    _holders.add(holder)
    library.set_quotes_stock(True)


@contextlib.contextmanager
def quoting() -> Iterator[None]:
    holder = object()
    try:
        start_quoting(holder)
        yield
    finally:
        _holders.discard(holder)
        library.set_quotes_stock(bool(_holders))


@hidden_from_dynamo
def quoted(error: BaseException, aten_name: str, run_stock: Callable[[], None]) -> BaseException:
    """The exception to raise in place of `error`, which the guard raised."""
    if not isinstance(error, SafeOpsError) or not _is_checked_by_stock(error, aten_name):
        return error
    try:
        run_stock()
    except Exception as stock:
        if not isinstance(error, type(stock)):
            add_note(stock, f"{type(error).__name__}: {error}")
            return stock.with_traceback(None)
        if not str(error).startswith(f"{stock}\n"):  # a call passes several of the guard's entries
            error.args = (f"{stock}\n{error}",)
    return error


def _is_checked_by_stock(fault: SafeOpsError, aten_name: str) -> bool:
    if isinstance(fault, NonFiniteError):
        return False
    if fault.argument == "offsets":  # of bags, stock looks at the first and the last. Of segments, at none
        is_at_an_end = fault.position in ((0,), ((fault.total or 0) - 1,))
        return fault.op == "embedding_bag" and is_at_an_end and fault.count == 1
    return aten_name in _ops_checked_by_stock()


@functools.cache
def _ops_checked_by_stock() -> frozenset[str]:
    """The others trust their data, and so have no error to quote. So does a backward op that shares such a rule."""
    names = (each["name"].partition(".")[0] for each in library.guarded_overloads() if each["is_checked_by_stock"])
    return frozenset(name for name in names if not name.endswith("_backward"))
