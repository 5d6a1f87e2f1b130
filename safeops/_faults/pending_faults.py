"""Holds the faults that the host knows of, until each is raised, warned of or collected."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable

from safeops._faults import ranks, saving
from safeops._faults.errors import CallSite, SafeOpsError, SafeOpsWarning
from safeops._faults.fault import Fault, Kept
from safeops._faults.finding import Site
from safeops._faults.forks import in_forked_child
from safeops._native import library

# "raise", "defer", "warn", or the depth of the collect() block that takes the fault.
Destination = str | int
Merged = dict[Site, Fault]

_MOST_LATER_SOURCES = 16
_MOST_WARNED_SAMPLES = 100_000

logger = logging.getLogger("safeops")
logger.addHandler(logging.NullHandler())

collectors: list[Merged] = []
# One for each open watch() block. It is called before a wait, and what it returns is called after.
watches: list[Callable[[], Callable[[], None]]] = []
is_closed = False  # the process is exiting, and the last look for pending faults is past
_pending: Merged = {}
_counts: Counter[CallSite | None] = Counter()
_warned: set[tuple[str, CallSite | None]] = set()
_warned_samples: set[tuple[str, CallSite | None, int, str]] = set()
_lock = threading.RLock()


def fault_counts() -> dict[CallSite | None, int]:
    """How many calls have faulted at each call site of this process, in any mode.

    Call `check()` first to include the calls that are still running on a GPU.
    """
    with _lock:
        return dict(_counts)


def kept(fault: Fault) -> SafeOpsError:
    """Saves a fault that is about to be reported, if that was asked for."""
    tensors, fault.kept = fault.kept, Kept()
    if saving.folder_in_force():
        fault.saved_to = saving.save(fault.to_error(), tensors)
    return fault.to_error()


def about_to_raise(error: SafeOpsError) -> SafeOpsError:
    with _lock:
        _counts[error.call_site] += 1
    _log(error, logging.ERROR)
    ranks.announce(error)
    return error


def file(faults: Iterable[tuple[Fault, Destination]]) -> None:
    """Takes faults that are not raised on the spot, earliest first."""
    news: list[tuple[Fault, bool]] = []  # with whether it is pending
    milestones: list[tuple[int, SafeOpsError]] = []
    to_warn_of: list[Fault] = []
    with _lock:
        for fault, destination in faults:
            library.set_has_survived(True)
            call_site = fault.site.call_site
            before = _counts[call_site]
            _counts[call_site] = total = before + 1 + fault.repeats
            if destination != "warn":
                holder = _holder(destination)
                if _merge(fault, holder):
                    news.append((fault, holder is _pending))
            elif _deserves_a_warning(fault):
                to_warn_of.append(fault)
            elif len(str(total)) > len(str(before)):
                milestones.append((total, fault.to_error()))
    # Outside the lock: a handler may wait for a thread that is in an op, such as one that prints a tensor.
    for fault, is_pending in news:
        _log(error := kept(fault), logging.ERROR)
        if is_pending:
            ranks.announce(error)
    for total, error in milestones:
        logger.warning("%d faults so far at this call site. The latest:\n%s", total, error)
    warned_of = list(map(kept, to_warn_of))
    for error in warned_of:
        _log(error, logging.WARNING)
    # Last, because a warning filter may turn one into an exception.
    for error in warned_of:
        warning = SafeOpsWarning(str(error))
        warning.fault = error
        warnings.warn_explicit(warning, SafeOpsWarning, *(error.call_site or ("safeops", 0)))


def _deserves_a_warning(fault: Fault) -> bool:
    """The first of its call site does, and so does one with a sample that is new there."""
    site, source = (fault.site.op, fault.site.call_site), fault.source
    keys = map(repr, source.samples or [source]) if source else ()
    samples = {(*site, source.dataset_id, key) for key in keys if source}
    is_news = site not in _warned or not samples <= _warned_samples
    _warned.add(site)
    if len(_warned_samples) >= _MOST_WARNED_SAMPLES:
        _warned_samples.clear()
    _warned_samples.update(samples)
    return is_news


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
        if fault.source not in (None, first.source, *first.later_sources):
            first.later_sources = (*first.later_sources, *filter(None, [fault.source]))[:_MOST_LATER_SOURCES]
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
    _warned_samples.clear()
    collectors.clear()
    library.set_collect_depth(0)
    library.set_has_survived(False)
    watches.clear()


in_forked_child(reset)
