"""Holds the faults that the host knows of, until each is raised, warned of or collected."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable

from safeops._faults import ranks
from safeops._faults.errors import CallSite, SafeOpsError, SafeOpsWarning
from safeops._faults.fault import Fault
from safeops._faults.finding import Site
from safeops._faults.forks import in_forked_child
from safeops._native import library

# "raise", "defer", "warn", or the depth of the collect() block that takes the fault.
Destination = str | int
Merged = dict[Site, Fault]

logger = logging.getLogger("safeops")
logger.addHandler(logging.NullHandler())

collectors: list[Merged] = []
# One for each open watch() block. It is called before a wait, and what it returns is called after.
watches: list[Callable[[], Callable[[], None]]] = []
is_closed = False  # the process is exiting, and the last look for pending faults is past
_pending: Merged = {}
_counts: Counter[CallSite | None] = Counter()
_warned: set[tuple[str, CallSite | None]] = set()
_lock = threading.RLock()


def fault_counts() -> dict[CallSite | None, int]:
    """How many calls have faulted at each call site of this process, in any mode.

    Call `check()` first to include the calls that are still running on a GPU.
    """
    with _lock:
        return dict(_counts)


def about_to_raise(error: SafeOpsError) -> SafeOpsError:
    with _lock:
        _counts[error.call_site] += 1
    _log(error, logging.ERROR)
    ranks.announce(error)
    return error


def file(faults: Iterable[tuple[Fault, Destination]]) -> None:
    """Takes faults that are not raised on the spot, earliest first."""
    news: list[tuple[SafeOpsError, bool]] = []  # with whether it is pending
    milestones: list[tuple[int, SafeOpsError]] = []
    to_warn_of: list[SafeOpsError] = []
    with _lock:
        for fault, destination in faults:
            library.set_has_survived(True)
            call_site = fault.site.call_site
            before = _counts[call_site]
            _counts[call_site] = total = before + 1 + fault.repeats
            if destination != "warn":
                holder = _holder(destination)
                if _merge(fault, holder):
                    news.append((fault.to_error(), holder is _pending))
            elif (fault.site.op, call_site) not in _warned:
                _warned.add((fault.site.op, call_site))
                to_warn_of.append(fault.to_error())
            elif len(str(total)) > len(str(before)):
                milestones.append((total, fault.to_error()))
    # Outside the lock: a handler may wait for a thread that is in an op, such as one that prints a tensor.
    for error, is_pending in news:
        _log(error, logging.ERROR)
        if is_pending:
            ranks.announce(error)
    for total, error in milestones:
        logger.warning("%d faults so far at this call site. The latest:\n%s", total, error)
    for error in to_warn_of:
        _log(error, logging.WARNING)
    # Last, because a warning filter may turn one into an exception.
    for error in to_warn_of:
        warning = SafeOpsWarning(str(error))
        warning.fault = error
        warnings.warn_explicit(warning, SafeOpsWarning, *(error.call_site or ("safeops", 0)))


def open_collector(faults: Merged) -> None:
    with _lock:
        collectors.append(faults)
        library.set_collect_depth(len(collectors))


def close_collector(faults: Merged) -> None:
    """From here on, no thread adds to `faults`."""
    with _lock:
        collectors[:] = [other for other in collectors if other is not faults]
        library.set_collect_depth(len(collectors))


def has_pending() -> bool:
    return bool(_pending)


def take_pending() -> SafeOpsError | None:
    """The earliest pending fault, with the rest as its `others`: one bad batch is one exception."""
    with _lock:
        faults = earliest_first(_pending)
        error = faults[0].to_error(faults[1:]) if faults else None
        _pending.clear()
    return error


def earliest_first(faults: Merged) -> list[Fault]:
    return sorted(faults.values(), key=lambda fault: fault.sequence_number)


def _holder(destination: Destination) -> Merged:
    # Another thread may have ended the block since the call.
    open_blocks = collectors[:destination] if isinstance(destination, int) else []
    return open_blocks[-1] if open_blocks else _pending


def _merge(fault: Fault, holder: Merged) -> bool:
    """Whether it is the first of its site."""
    first = holder.setdefault(fault.site, fault)
    if first is not fault:
        first.repeats += 1 + fault.repeats
    return first is fault


def _log(error: SafeOpsError, level: int) -> None:
    # Not the exception itself: a handler that kept it would keep its traceback's tensors too.
    logger.log(level, "%s: %s", type(error).__name__, str(error), extra={"fault": error.to_dict()})


def reset() -> None:
    """A forked child answers for its own faults alone."""
    global _lock
    _lock = threading.RLock()
    _pending.clear()
    _counts.clear()
    _warned.clear()
    collectors.clear()
    library.set_collect_depth(0)
    library.set_has_survived(False)
    watches.clear()


in_forked_child(reset)
