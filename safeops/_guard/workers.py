"""Carries an open guard into processes that multiprocessing starts by spawn or forkserver, such as DataLoader workers.

Note [A spawned child inherits the guard]

Each Process object copies its parent's config, and `start()` pickles it for the child. We leave one entry there, which
decides what it is as it is pickled: a call that switches the guard on with the options in force, or else a plain None,
for which the child imports nothing. The child unpickles it after importing the main module, and before its target and
arguments. A forkserver passes the pickle on unread, so it does not matter when the server started. A forked child
has the guard in its memory, and pickles nothing.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any

from safeops import _torch_internals
from safeops._faults import batches, saving
from safeops._faults.blocks import configure
from safeops._faults.settings import Finite, OnFault
from safeops._guard import switch
from safeops._native import library


def inherit() -> None:
    """From now on, a process that is made and started while the guard is on is guarded for its whole life."""
    _torch_internals.inherited_by_children(multiprocessing.current_process())[__name__] = _Inheritance()


class _Inheritance:
    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if not switch.is_on():
            return type(None), ()
        return _guard_this_child, (library.on_fault, library.finite, saving.folder_in_force())


def _guard_this_child(on_fault: OnFault, finite: Finite, folder: str) -> _Inheritance:
    """Returns the entry for the child's own config, which is about to replace the one that `inherit` can reach."""
    configure(on_fault=on_fault, finite=finite, save_to=folder or None)
    batches.start_noting(__name__)
    switch.switch_on(__name__)
    return _Inheritance()
