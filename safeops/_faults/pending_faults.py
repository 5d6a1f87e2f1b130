"""Holds the faults that the host knows of, until each is raised, warned of or collected."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from safeops._faults import ranks, saving, scopes
from safeops._faults.errors import CallSite, SafeOpsError, SafeOpsWarning
from safeops._faults.fault import Fault, Kept
from safeops._faults.forks import in_forked_child
from safeops._faults.record import Site
from safeops._native import library

Merged = dict[Site, Fault]


class Destination(NamedTuple):
    kind: str  # "raise", "defer", "warn" or "collect"
    collect_depth: int = 0  # of the process-wide block that takes the fault
    scope: int = 0  # or the id of the Scope that does


MOST_HELD_SITES = 1_000  # that one owner has pending, or that one collect() lists
MOST_COUNTED_SITES = MOST_WARNED_SITES = 8_192
_MOST_LATER_SOURCES = 16
_MOST_WARNED_SAMPLES = 100_000

logger = logging.getLogger("safeops")
logger.addHandler(logging.NullHandler())

collectors: list[Merged] = []  # the process-wide ones
# One for each open watch() block. It is called before a wait, and what it returns is called after.
watches: list[Callable[[], Callable[[], None]]] = []
is_closed = False  # the process is exiting, and the last look for pending faults is past
has_faulted = False
_counts: Counter[CallSite | None] = Counter()
_warned: set[tuple[str, CallSite | None]] = set()
_warned_samples: set[tuple[str, CallSite | None, int, str]] = set()
_lock = threading.RLock()


def fault_counts(*, reset: bool = False) -> dict[CallSite | None, int]:
    """Returns how many calls have faulted at each call site of this process, in any mode.

    Call `check()` first to include the calls that are still running on a GPU. Once 8,192 call sites have a count,
    the faults of any other are counted under None, as are those with no Python on the stack.

    Args:
        reset: Also starts the counts again from nothing. Each fault is in the result of exactly one such call.

    Examples:
        >>> with safeops.collect():
        ...     for _ in range(3):
        ...         rows = safeops.embedding(torch.tensor([7]), torch.ones(3, 2))
        >>> list(safeops.fault_counts(reset=True).values())
        [3]
        >>> safeops.fault_counts()
        {}
    """
    with _lock:
        counts = dict(_counts)
        if reset:
            _counts.clear()
    return counts


def _count(call_site: CallSite | None, faults: int) -> int:
    """Returns the new total. The caller has the lock."""
    global has_faulted
    has_faulted = True
    if call_site not in _counts and len(_counts) - (None in _counts) >= MOST_COUNTED_SITES:
        call_site = None
    _counts[call_site] += faults
    return _counts[call_site]


def kept(fault: Fault, scope: scopes.Scope | None) -> SafeOpsError:
    """Saves a fault that is about to be reported, if that was asked for. Any thread may be the one to read it."""
    tensors, fault.kept = fault.kept, Kept()
    if folder := saving.folder_of(scope):
        fault.saved_to = saving.save(fault.to_error(), tensors, folder)
    return fault.to_error()


def about_to_raise(error: SafeOpsError) -> SafeOpsError:
    with _lock:
        _count(error.call_site, 1)
    _log(error, logging.ERROR)
    ranks.announce(error)
    return error


def file(faults: Iterable[tuple[Fault, Destination]]) -> None:
    """Takes faults that are not raised on the spot, earliest first."""
    news: list[tuple[Fault, scopes.Scope | None, bool]] = []  # with whether it is pending
    milestones: list[tuple[int, SafeOpsError]] = []
    to_warn_of: list[tuple[Fault, scopes.Scope | None]] = []
    with _lock:
        for fault, destination in faults:
            library.set_has_survived(True)
            total = _count(fault.site.call_site, 1 + fault.repeats)
            scope = scopes.with_id(destination.scope)
            if destination.kind != "warn":
                collector = _collector(destination, scope)
                owner = scope.owner if scope else scopes.PROCESS
                if _merge(fault, owner.pending if collector is None else collector):
                    news.append((fault, scope, collector is None))
            elif _deserves_a_warning(fault):
                to_warn_of.append((fault, scope))
            elif len(str(total)) > len(str(total - 1 - fault.repeats)):
                milestones.append((total, fault.to_error()))
    # Outside the lock: a handler may wait for a thread that is in an op, such as one that prints a tensor.
    for fault, scope, is_pending in news:
        _log(error := kept(fault, scope), logging.ERROR)
        if is_pending:
            ranks.announce(error)
    for total, error in milestones:
        logger.warning("%d faults so far at this call site. The latest:\n%s", total, error)
    warned_of = [kept(*each) for each in to_warn_of]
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
    if site not in _warned and len(_warned) >= MOST_WARNED_SITES:
        _warned.clear()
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


def take_pending(*owners: scopes.Owner) -> SafeOpsError | None:
    """The earliest pending fault, with the rest as its `others`: one bad batch is one exception."""
    with _lock:
        faults = earliest_first(*(owner.pending for owner in owners))
        error = faults[0].to_error(faults[1:]) if faults else None
        for owner in owners:
            owner.pending.clear()
    return error


def earliest_first(*holders: Merged) -> list[Fault]:
    return sorted((fault for faults in holders for fault in faults.values()), key=lambda fault: fault.sequence_number)


def _collector(destination: Destination, scope: scopes.Scope | None) -> Merged | None:
    """Another thread may have ended the block since the call."""
    if scope is not None and destination.kind == "collect":
        return scope.nearest_collector()
    open_blocks = collectors[: destination.collect_depth]
    return open_blocks[-1] if open_blocks else None


def _merge(fault: Fault, holder: Merged) -> bool:
    """Whether it is the first of its site, and has room."""
    if len(holder) >= MOST_HELD_SITES and fault.site not in holder:
        next(iter(holder.values())).unlisted += 1 + fault.repeats
        return False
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
    global _lock, has_faulted
    _lock, has_faulted = threading.RLock(), False
    for owner in scopes.owners():
        owner.pending.clear()
    scopes.stop_collecting()
    _counts.clear()
    _warned.clear()
    _warned_samples.clear()
    collectors.clear()
    library.set_collect_depth(0)
    library.set_has_survived(False)
    watches.clear()


in_forked_child(reset)
