"""Adds to a fault what can be learnt only now: the facts of its argument, and its samples."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from safeops._faults import batches, evidence, samples
from safeops._faults.fault import Fault, Kept
from safeops._faults.record import FaultRecord
from safeops._native import library


def investigate(fault: Fault, calls: Sequence[Sequence[tuple[str, Tensor]]] = ()) -> None:
    """`calls` has the tensors of the calls that are still running. A fault that is read later has none."""
    if fault.record is None or is_tracing():  # which would record the search
        return
    if calls:
        _harmlessly(_read_arguments, fault, fault.record, calls)
    trace_to_samples(fault, lambda: samples.matches_of(fault, fault.kept.argument))


def trace_to_samples(fault: Fault, find_matches: Callable[[], list[samples.Match]]) -> None:
    def trace() -> None:
        if found := samples.source_of(find_matches(), fault.site):
            fault.source, fault.kept.batch = found[0], found[1].tensors

    if batches.recent():
        _harmlessly(trace)


def _read_arguments(fault: Fault, record: FaultRecord, calls: Sequence[Sequence[tuple[str, Tensor]]]) -> None:
    argument, shapes = evidence.arguments_of(record, calls)
    fault.kept = Kept(argument, record.ignore_index, shapes)
    if argument is not None:
        fault.record = evidence.with_facts(record, argument)


def _harmlessly(function: Callable[..., None], *args: object) -> None:
    """Running out of memory here, for one, must not take the place of the fault."""
    try:
        library.call_unseen_by_modes(functools.partial(function, *args))
    except Exception:
        logging.getLogger("safeops").warning("could not look further into a fault", exc_info=True)
