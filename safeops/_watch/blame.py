"""Follows a bad value back to where it first appeared, and writes the fault."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from safeops._faults.fault import Fault, subscript
from safeops._faults.finding import Finding, Site
from safeops._faults.pending_faults import Destination
from safeops._faults.place import Place
from safeops._watch.probes import Probe
from safeops._watch.records import Crossing, Label, ModuleCall, Sighting, Suspect

_MOST_NAMED = 4
_TWICE = "or, after create_graph=True, in a second derivative or a loss on a gradient, which watch does not follow"
Cause = tuple[Destination, Label | None, str, str]  # the last two: phase and argument


class _Birth(NamedTuple):
    call: ModuleCall | None
    phase: str
    sighting: Sighting
    notes: tuple[str, ...]
    is_from_outside: bool = False  # of the model


def faults_of(suspects: Sequence[Suspect], model: Label, causes: set[Cause]) -> list[tuple[Fault, Destination]]:
    """One fault for each cause. The suspects are in order of time. `causes` holds those known, and gains the rest."""
    faults: dict[Cause, tuple[Fault, Destination]] = {}
    explained: set[ModuleCall] = set()  # the passes that have their report
    for subject, destination in suspects:
        if isinstance(subject, ModuleCall):
            root, birth = subject, _behind_output(subject)
        else:
            root = subject.source and subject.source.call.root  # type: ignore[assignment]
            birth = _behind_gradient(subject) if subject.probe.finding and root not in explained else None
        if birth is None:
            continue
        # Submodules that are called directly are each a pass, and a gradient runs through all of them.
        birth_root = birth.call and birth.call.root
        is_explained = isinstance(subject, Crossing) and birth_root in explained
        explained.update(filter(None, (root, birth_root)))
        if is_explained:
            continue
        cause = (destination, birth.call.module if birth.call else None, birth.phase, birth.sighting.name)
        if cause in faults:
            faults[cause][0].repeats += isinstance(subject, ModuleCall) or not birth.is_from_outside
        # What comes back in, as a recurrent state or as the gradient of a shared loss, has the earlier cause.
        elif cause in causes or not (birth.is_from_outside and any(known[0] == destination for known in causes)):
            causes.add(cause)
            faults[cause] = (_fault(birth, model), destination)
    return list(faults.values())


def fault_in_hand(call: ModuleCall) -> Fault | None:
    """The birth of the last bad value that an unfinished call was handed."""
    seen = _harmful([*(each for child in reversed(call.children) for each in child.outputs), *call.inputs])
    return _fault(_trace(call, seen, None), call.root.module) if seen else None


def _harmful(sightings: Iterable[Sighting]) -> Sighting | None:
    return next((each for each in sightings if each.probe.harm()), None)


def _behind_output(root: ModuleCall) -> _Birth | None:
    output = _harmful(root.outputs)
    if output is None:
        return None
    birth = _trace(root, output, None)
    notes = [f"it reached {_shown(output, output.probe.harm())}"] if birth.sighting.probe is not output.probe else []
    others = [call.module.path for call in _birthplaces(root) if call.module != (birth.call and birth.call.module)]
    if others:
        notes.append(f"NaN or +inf was also born in {_listed(list(dict.fromkeys(map(str, others))))}")
    return birth._replace(notes=(*birth.notes, *notes))


def _birthplaces(call: ModuleCall) -> Iterator[ModuleCall]:
    for child in call.children:
        sources = [*child.inputs, *(each for inner in child.children for each in inner.inputs + inner.outputs)]
        if _harmful(child.outputs) and not _harmful(sources):
            yield child
        yield from _birthplaces(child)


def _trace(call: ModuleCall, seen: Sighting, receiver: ModuleCall | None) -> _Birth:
    """`seen` is a bad tensor in `call`'s own code: an input of its child `receiver`, or else its output.

    Which tensors that code combined is not known. A tensor that was passed on as it is can be
    followed exactly; otherwise the likeliest source is the last bad one that the code was handed.
    """
    while True:
        earlier = [child for child in call.children if receiver is None or _precedes(child, receiver)]
        # Replicas end in any order, so of those the first is chosen.
        handed = [(child, each) for child in sorted(earlier, key=_lateness, reverse=True) for each in child.outputs]
        handed += [(call, each) for each in call.inputs + call.state]
        harmful = [pair for pair in handed if pair[1].probe.harm()]
        source = next((pair for pair in harmful if pair[1].probe is seen.probe), harmful[0] if harmful else None)
        if source is None:
            return _born_in(call, seen, receiver)
        giver, seen = source
        if giver is not call:
            call, receiver = giver, None
        elif seen in call.state:
            return _bad_state(call, seen)
        elif call.parent is None:
            return _bad_input(call, seen)
        else:
            call, receiver = call.parent, call


def _bad_state(call: ModuleCall, seen: Sighting) -> _Birth:
    return _Birth(call, "forward", seen, (f"this parameter or buffer was bad before {_name(call)} ran",))


def _bad_input(root: ModuleCall, seen: Sighting) -> _Birth:
    return _Birth(root, "forward", seen, (f"this input was bad before {_name(root)} ran",), is_from_outside=True)


def _precedes(call: ModuleCall, other: ModuleCall) -> bool:
    return call.started < other.started and (call.thread, call.replica) == (other.thread, other.replica)


def _lateness(call: ModuleCall) -> tuple[int, int]:
    return -(call.replica or 0), call.started


def _born_in(call: ModuleCall, seen: Sighting, receiver: ModuleCall | None) -> _Birth:
    for given in _non_finite_given(call):
        maker = _maker(call.root, given.probe)
        if maker and (parameter := _harmful(maker.state)):  # then that -inf was no mask
            return _bad_state(maker, parameter)
    notes = _masks_given(call) or ["its inputs, parameters and buffers were finite"]
    if receiver:
        notes.insert(0, f"born in the code of {_name(call)}, which passed it to {_name(receiver)} as {seen.name}")
        return _Birth(call, "forward", seen._replace(name=f"{_name(receiver)}: {seen.name}"), tuple(notes))
    return _Birth(call, "forward", seen, (f"born in the forward of {_name(call)}", *notes))


def _non_finite_given(call: ModuleCall) -> list[Sighting]:
    returned = [each._replace(name=f"{_name(child)}: {each.name}") for child in call.children for each in child.outputs]
    return [each for each in call.inputs + call.state + returned if each.probe.finding][:_MOST_NAMED]


def _masks_given(call: ModuleCall) -> list[str]:
    """-inf is harmless until it meets a zero, another infinity, or a softmax with nothing else in its row."""
    notes = []
    for each in _non_finite_given(call):
        maker = _maker(call.root, each.probe)
        notes.append(f"it was given {_shown(each, each.probe.finding)}" + (f", from {_name(maker)}" if maker else ""))
    return notes


def _maker(root: ModuleCall, probe: Probe) -> ModuleCall | None:
    """The earliest module in an unbroken line of those that passed a non-finite tensor on."""
    maker = _first_to_return(root, probe)
    while maker:
        givers = (_first_to_return(root, each.probe) for each in maker.inputs if each.probe.finding)
        giver = next((giver for giver in givers if giver and giver.started < maker.started), None)
        if giver is None:
            break
        maker = giver
    return maker


def _first_to_return(call: ModuleCall, probe: Probe) -> ModuleCall | None:
    inner = next(filter(None, (_first_to_return(child, probe) for child in call.children)), None)
    return inner or (call if any(each.probe is probe for each in call.outputs) else None)


def _behind_gradient(harmed: Crossing) -> _Birth:
    crossing, segment = harmed, harmed.source
    if segment is None:
        note = "no module's backward made it: look at the loss's own use of this parameter, such as a penalty"
        return _Birth(None, "backward", Sighting(harmed.name, harmed.probe), (note,), True)
    while arrivals := _bad_before(crossing, segment.arrivals):
        # An output's gradient looks as if it came from outside even if the model's own loss sent it.
        crossing = max(arrivals, key=lambda each: (each.source is not None, each.time))
        if crossing.source is None:
            break
        segment = crossing.source

    call = segment.call if crossing.source else segment.call.root
    reached = f"it reached {_shown(Sighting(harmed.name, harmed.probe), harmed.probe.finding)}"
    # A NaN that was masked out of the output still spoils the gradients of whatever computed with it.
    if output := _harmful(call.outputs):
        birth = _trace(call, output, None)
    elif crossing.source and (given := _harmful(call.inputs)) and call.parent:
        birth = _trace(call.parent, given, call)
    elif crossing.source and (given := _harmful(call.inputs)):
        birth = _bad_input(call, given)
    else:
        sighting = Sighting(crossing.name, crossing.probe)
        if crossing.source is None:
            note = "this gradient was bad before it entered the model: look at the loss"
            birth = _Birth(call, "backward", sighting, (note, *_masks_returned(call)), True)
        elif totals := _bad_before(crossing, segment.totals):
            note = (
                f"this gradient was bad before it reached {_name(call)}, and no module's backward made it: look at a "
                "loss or a hook that uses this intermediate value, or at an overflow where its gradients are summed"
            )
            crossing = totals[-1]
            birth = _Birth(call, "backward", Sighting(crossing.name, crossing.probe), (note,))
        else:
            note = f"born in the backward of {_name(call)}, in {_listed(list(dict.fromkeys(segment.operations)), 'or')}"
            given_note = _TWICE if segment.has_second_derivative else "the gradients it was given were finite"
            birth = _Birth(call, "backward", sighting, (note, given_note, *_masks_given(call)))
    return birth if crossing is harmed and birth.phase == "backward" else birth._replace(notes=(*birth.notes, reached))


def _bad_before(crossing: Crossing, others: list[Crossing]) -> list[Crossing]:
    return [each for each in others if each.probe.finding and each.time < crossing.time]


def _masks_returned(call: ModuleCall) -> list[str]:
    return [f"the model returned {_shown(each, each.probe.finding)}" for each in call.outputs if each.probe.finding]


def _fault(birth: _Birth, model: Label) -> Fault:
    call, (name, probe) = birth.call, birth.sighting
    finding = probe.harm() if birth.phase == "forward" else probe.finding
    assert finding is not None
    finding = finding._replace(argument=name + finding.argument, notes=(*birth.notes, *finding.notes))
    place = Place(call.line, call.user_line, call.module.described()) if call else Place(None, None, model.described())
    site = Site("watch", finding.argument, birth.phase, place, probe.device)
    return Fault(site, finding.in_replica(call.replica if call else None), probe.sequence_number)


def _name(call: ModuleCall) -> str:
    return call.module.path or "the model"


def _shown(sighting: Sighting, finding: Finding | None) -> str:
    assert finding is not None
    return f"{subscript(sighting.name + finding.argument, finding.position)} = {finding.value}"


def _listed(names: list[str], conjunction: str = "and") -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {conjunction} {names[-1]}"
