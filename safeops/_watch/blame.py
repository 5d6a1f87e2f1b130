"""Picks one report for each cause from the values that did harm."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from safeops._faults import batches, investigation, samples
from safeops._faults.fault import Fault
from safeops._faults.pending_faults import Destination
from safeops._native import library
from safeops._watch import report
from safeops._watch.buffers import BufferRecorder
from safeops._watch.records import Label, Sighting, Sink, Suspect
from safeops._watch.tape import Birth, Cause, Found, Value, found_in, look

if TYPE_CHECKING:
    from safeops._watch.model import WatchedModel

_MOST_CAUSES = 256  # of each model, while no one asks for faults
_OUTPUTS = (Sink.OUTPUT, Sink.OUTPUT_IN_EVAL)
_BUFFERS = (Sink.BUFFER, Sink.CACHE)


class Blame:
    """It remembers from one wait to the next, until the user asks for faults."""

    def __init__(self) -> None:
        self._first_sightings: dict[Label, dict[Cause, Sighting]] = defaultdict(dict)
        self._has_reported = False
        # By model and destination: the latest step that had a report, and the last pass that each cause harmed.
        self._reported: dict[tuple[Label | None, Destination], tuple[int, dict[Cause, int]]] = {}

    def faults_of(
        self,
        suspects: Sequence[Suspect],
        buffers: BufferRecorder,
        models: Sequence[WatchedModel],
        watches_all: bool,
        may_overflow: Callable[[], bool],
    ) -> list[tuple[Fault, Destination]]:
        """The suspects are in order of time."""
        may_overflow = functools.cache(may_overflow)
        gradients = {model.label: self._take_sightings(model) for model in models}
        faults = []
        causes: set[Cause] = set()
        for suspect in (each for each in suspects if each.sink not in _BUFFERS):
            harm = [found for found in suspect.harm() if _counts(found.birth, suspect, may_overflow)]
            if not harm or (suspect.sink is Sink.LEAF and self._has_reported):  # then it is taken to follow from that
                continue
            self._has_reported = True
            causes.update(each.birth.cause for each in harm)
            found = min(harm, key=lambda each: each.birth.cause)
            owners = [model for model in models if _is_owner(model, suspect)]
            for model in owners:
                if self._is_news(model.label, suspect, found.birth):
                    sighting = self._first_sightings[model.label].get(found.birth.cause)
                    if sighting is None and suspect.sink is Sink.LOSS:  # it shows in the gradient that comes back
                        sighting = next((each for each in gradients[model.label] if _is_after(each, found)), None)
                    faults.append(
                        (_traced(report.for_model(model, sighting, suspect, found), found), suspect.destination)
                    )
            if watches_all and self._is_news(None, suspect, found.birth) and not owners:
                faults.append((_traced(report.for_origin(suspect, found), found), suspect.destination))
        poisoned = buffers.poisoned([each for each in suspects if each.sink in _BUFFERS], causes)
        if poisoned and not faults:  # an infinite variance, for one, leaves the output finite
            suspect, found = poisoned[0]
            owner = next((each for each in models if _is_owner(each, suspect)), None)
            fault = report.for_model(owner, None, suspect, found) if owner else report.for_origin(suspect, found)
            faults.append((_traced(fault, found), suspect.destination))
        for fault, _ in faults if poisoned else ():
            report.name_buffers(fault, [str(suspect.name) for suspect, _ in poisoned])
        return faults

    def forget_reports(self) -> None:
        """Sightings outlast a wait that reported nothing, which may have come in the middle of a pass."""
        if self._reported:
            self._reported.clear()
            self._first_sightings.clear()

    def in_hand(self, held: Sequence[tuple[str, Value]], models: Sequence[WatchedModel]) -> tuple[str, Fault] | None:
        """The first of these that is bad, and its birth."""
        for name, value in held:
            for found in found_in(value, may_be_mask=True):
                is_on_purpose = math.isinf(found.birth.value) and (found.birth.is_constant or found.birth.is_foreign)
                if found.birth.call.kind == "unwritten" or is_on_purpose or not found.birth.call.op:
                    continue
                for model in models:
                    self._take_sightings(model)
                    if sighting := self._first_sightings[model.label].get(found.birth.cause):
                        return name, report.for_model(model, sighting, None, found)
                return name, report.for_origin(None, found)
        return None

    def _take_sightings(self, model: WatchedModel) -> list[Sighting]:
        """Returns those of gradients that were bad."""
        taken, model.sightings = model.sightings, []
        model.sightings += [each for each in taken if not each.value.is_resolved()]  # another thread's
        first, gradients = self._first_sightings[model.label], []
        for sighting in (each for each in taken if not each.value.is_clean()):
            for found in sighting.harm():
                known = first.setdefault(found.birth.cause, sighting)
                if _earliness(sighting) < _earliness(known):
                    first[found.birth.cause] = sighting
                if sighting.side.is_backward:
                    gradients.append(sighting)
        for cause in list(first)[_MOST_CAUSES // 2 : -_MOST_CAUSES // 2]:
            del first[cause]
        return gradients

    def _is_news(self, model: Label | None, suspect: Suspect, birth: Birth) -> bool:
        """Once a step has a report, its loss and its gradients are taken to follow from that."""
        key = (model, suspect.destination)
        if suspect.sink is Sink.GRADIENT_AT_STEP and key in self._reported:
            return False
        step, causes = self._reported.get(key, (None, {}))
        if step != suspect.backward_passes:
            causes = {}
        is_output = suspect.sink in _OUTPUTS
        # A bad weight keeps its birth from pass to pass, and spoils each anew.
        is_again = birth.origin.is_foreign and causes.get(birth.cause) != suspect.passes
        is_news = not causes or (is_output and (birth.cause not in causes or is_again))
        causes[birth.cause] = suspect.passes
        if len(causes) > _MOST_CAUSES:
            del causes[next(iter(causes))]
        self._reported[key] = (suspect.backward_passes, causes)
        return is_news


def _traced(fault: Fault, found: Found) -> Fault:
    """To the samples, if a batch held a value of the same birth."""

    def matches() -> list[samples.Match]:
        floats = [(batch, *named) for batch in batches.recent() for named in batch.tensors.items()]
        held = [(*each, value) for each in floats if (value := look(each[2]))]
        library.settle_tape()
        return [
            samples.Match(batch, path, samples.rows_of(tensor, ~tensor.cpu().isfinite()), samples.is_not_finite)
            for batch, path, tensor, value in held
            if any(each.birth.cause == found.birth.cause for each in found_in(value))
        ]

    investigation.trace_to_samples(fault, matches)
    return fault


def _counts(birth: Birth, suspect: Suspect, may_overflow: Callable[[], bool]) -> bool:
    origin, sink = birth.origin, suspect.sink
    if sink is Sink.PARAMETER:  # or else its gradient has been reported, or it did no harm before this step either
        return (birth if origin.is_foreign else origin).call.sequence_number > suspect.since
    if sink is Sink.LEAF:
        return not (origin.is_foreign or origin.is_constant)
    if sink is Sink.GRADIENT_AT_STEP:  # no scaler is going to skip it
        return True
    is_backward = origin.call.node is not None and not origin.is_foreign
    if is_backward and origin.call.kind == "collective":  # the rank of its birth reports it
        return False
    return not ((is_backward or origin.call.where.is_scaling) and may_overflow())


def _is_owner(model: WatchedModel, suspect: Suspect) -> bool:
    if suspect.leaf is None:
        return model.label in suspect.models
    return any(suspect.leaf.is_in(parameter) for parameter in model.model.parameters())


def _is_after(sighting: Sighting, loss: Found) -> bool:
    return any(found.birth.call.sequence_number > loss.birth.call.sequence_number for found in sighting.harm())


def _earliness(sighting: Sighting) -> tuple[int, int]:
    return sighting.time, sighting.side.value
