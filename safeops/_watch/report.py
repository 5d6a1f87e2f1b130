"""Writes the fault of a watch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from safeops._faults import location
from safeops._faults.errors import NonFiniteError, Origin
from safeops._faults.explain import unravel
from safeops._faults.fault import Fault, listed, show_line, subscript
from safeops._faults.location import Location
from safeops._faults.record import FaultRecord, Site
from safeops._watch import hints
from safeops._watch.records import ModuleCall, Side, Sighting, Sink, Suspect
from safeops._watch.tape import Birth, Found, Memory, WatchedCall, found_in, memory_of

if TYPE_CHECKING:
    from safeops._watch.model import WatchedModel

_PHASES = {
    **dict.fromkeys((Sink.LOSS, Sink.BUFFER, Sink.CACHE), "forward"),
    **dict.fromkeys((Sink.PARAMETER, Sink.LEAF), "step"),
}


def is_step(birth: Birth) -> bool:
    return not birth.is_foreign and birth.call.op.endswith(".step")


def for_origin(suspect: Suspect | None, found: Found) -> Fault:
    """Its fields are those of the birth."""
    birth = found.birth.origin
    origin, call, total = _origin(birth), _blamed(birth), math.prod(birth.memory.shape)
    name = _name_of_state(birth.memory, suspect) if birth.is_foreign or is_step(birth) else None
    summary = [f"{birth.count:,} of {total:,} values"] * (total > 1) + ([_reached(suspect, found)] if suspect else [])
    record = FaultRecord(
        NonFiniteError,
        name or ("input" if birth.is_foreign else "grad" if origin.phase == "backward" else "output"),
        unravel(birth.position, birth.memory.shape),
        birth.value,
        birth.count,
        total,
        "",
        tuple(filter(None, ("; ".join(summary), *_history(found, name)))),
        headline=_made(birth, name),
        origin=origin,
        hints=hints.hints_for(found.birth, suspect),
    )
    site = Site(origin.op or "watch", record.argument, origin.phase, call.where.location, birth.memory.device)
    return Fault(site, record.in_replica(call.where.replica), birth.call.sequence_number)


def for_model(model: WatchedModel, sighting: Sighting | None, suspect: Suspect | None, found: Found) -> Fault:
    """Its fields are those of the first boundary where the value showed, or else of where it did harm."""
    birth = found.birth.origin
    if sighting:
        call, name, notes = _at_boundary(sighting)
        value, shown, phase = sighting.value, sighting.harm()[0], "backward" if sighting.side.is_backward else "forward"
        where, replica = Location(call.line, call.user_line, call.module.described()), call.replica
    else:
        assert suspect is not None
        value, shown, notes, name = suspect.value, found, [], _name_of_sink(suspect, model)
        phase = _PHASES.get(suspect.sink, "backward")
        where, replica = _blamed(birth).where.location._replace(module=model.label.described()), None
    state = _name_of_state(birth.memory, suspect, model) if birth.is_foreign or is_step(birth) else None
    notes += [f"{_made(birth, state)}{_at(_blamed(birth))}", *_history(found, state)]
    if suspect and suspect.value is not value:
        notes.append(_reached(suspect, found, model))
    memory = memory_of(value)
    count, total = sum(each.count for each in found_in(value)), math.prod(memory.shape)
    record = FaultRecord(
        NonFiniteError,
        name,
        unravel(shown.position, memory.shape),
        shown.value,
        count,
        total,
        "",
        (*notes, f"{count:,} of {total:,} values read {'is' if count == 1 else 'are'} not finite"),
        origin=_origin(birth),
        hints=hints.hints_for(found.birth, suspect),
    )
    site = Site("watch", name, phase, where, memory.device)
    return Fault(site, record.in_replica(replica), birth.call.sequence_number)


def name_buffers(fault: Fault, names: list[str]) -> None:
    assert fault.record is not None
    note = f"poisoned {listed('buffer', names)}; skipping the step does not undo that, but collect(restore=model) does"
    fault.record = fault.record._replace(notes=(*fault.record.notes, note))


def _blamed(birth: Birth) -> WatchedCall:
    """In backward that is the forward op, unless a hook made the value."""
    call, forward = birth.call, birth.forward
    if birth.is_foreign or forward is None or call.kind == "collective":
        return call
    return call if call.where.is_called_back and forward.kind != "function" else forward


def _op(birth: Birth) -> str:
    call = _blamed(birth)
    is_unknown = call is birth.call and call.node and not call.where.is_called_back and call.kind == "op"
    return str(call.node).removeprefix("torch::autograd::") if is_unknown else call.name


def _origin(birth: Birth) -> Origin:
    call = _blamed(birth)
    phase = "step" if is_step(birth) else "backward" if birth.call.node else "forward"
    site = Site("", None, phase, call.where.location, birth.memory.device)
    module = call.where.location.module
    known = tuple(each for each in birth.operands if each is not None)
    operands = known if known and known == birth.operands and call is birth.call and _op(birth) == call.op else None
    return Origin(None if birth.is_foreign else _op(birth), phase, site.call_site, module and module.path, operands)


def _made(birth: Birth, name: str | None = None) -> str:
    position = unravel(birth.position, birth.memory.shape)
    at = f" at {subscript('', position)}" if position else ""
    if birth.is_foreign:
        return f"{subscript(name, position)} was {birth.value} already" if name else f"{birth.value} came in{at}"
    if is_step(birth):
        return f"{birth.call.op} made {birth.value} in {subscript(name or 'parameter', position)}"
    op = _op(birth)
    if birth.call.kind == "collective":
        return f"{birth.value} came from another rank through {op}{at}"
    if _blamed(birth) is birth.forward:
        op = f"the {'second derivative' if birth.is_second_derivative else 'backward'} of {op}"
    return f"{op} made {birth.value}{_from(birth) if op == birth.call.op else ''}{at}"


def _from(birth: Birth) -> str:
    if all(operand is None for operand in birth.operands):
        return ""
    return f" from ({', '.join('?' if each is None else str(float(f'{each:.7g}')) for each in birth.operands)})"


def _at(call: WatchedCall) -> str:
    line, _, module, _ = call.where.location
    return (f", at {show_line(line)}" if line else "") + (f", in {module.path}" if module and module.path else "")


def _history(found: Found, name: str | None) -> list[str]:
    """`name` is that of the parameter or buffer where it began."""
    last, birth, notes = found.birth, found.birth.origin, []
    call = birth.call
    if birth.is_foreign:
        notes.append(_from_outside(birth, name))
    elif call.kind == "unwritten":
        notes.append("no torch op wrote this memory, so it is uninitialized, or a custom kernel wrote it")
    elif call.node and call.where.is_called_back and _blamed(birth) is not call:
        notes.append(f"there, {call.name} made it{_from(birth)}{_at(call)}")
    elif call.op != _op(birth) and call.kind == "op" and _from(birth):
        notes.append(f"inside it, {call.op} made it{_from(birth)}")
    if last is not birth:
        notes.append(
            f"that became {'NaN' if math.isnan(last.value) else last.value} later: {_made(last)}{_at(_blamed(last))}"
        )
    elif given := last.infinity:
        maker = "that came in from outside" if given.is_foreign else f"from {_op(given)}{_at(_blamed(given))}"
        notes.append(f"it was given {given.value} {maker}")
    if found.rival and (rival := found.rival.origin).cause != birth.cause:
        notes.append(f"another value may have reached it too: {_made(rival)}{_at(_blamed(rival))}")
    return notes


def _from_outside(birth: Birth, name: str | None) -> str:
    reader = f", and {birth.call.name} was the first to read it" if birth.call.op else ""
    if birth.call.where.is_loading:
        return "it came in with the checkpoint that was loaded here"
    if name:
        return f"no watched op made it, so it came with a checkpoint or from before the watch{reader}"
    return f"no watched op made it, so it came in with the batch or other input, of shape {birth.memory.shape}{reader}"


def _reached(suspect: Suspect, found: Found, model: WatchedModel | None = None) -> str:
    name = _name_of_sink(suspect, model)
    if suspect.sink is not Sink.LOSS:
        name = f"{subscript(name, unravel(found.position, memory_of(suspect.value).shape))} = {found.value}"
    return f"it reached {name}" + (f" at {show_line(suspect.line)}" if suspect.line else "")


def _name_of_sink(suspect: Suspect, model: WatchedModel | None) -> str:
    if suspect.leaf is None:
        return str(suspect.name)
    name = _name_of_state(suspect.leaf, suspect, model) or "leaf"
    return name if suspect.sink in (Sink.PARAMETER, Sink.LEAF) else f"{name}.grad"


def _name_of_state(memory: Memory, suspect: Suspect | None, model: WatchedModel | None = None) -> str | None:
    """Of the parameter or buffer that lies there."""
    owners = [("", model.model)] if model else sorted(location.named_modules(), key=lambda pair: -len(pair[0]))
    for path, module in owners:
        named: list[tuple[str, Tensor]] = [*module.named_parameters(path), *module.named_buffers(path)]
        if name := next((name for name, tensor in named if memory.is_in(tensor)), None):
            return name
    optimizer = suspect and suspect.optimizer and suspect.optimizer()
    for number, group in enumerate(optimizer.param_groups if optimizer else ()):
        for at, parameter in enumerate(group["params"]):
            if memory.is_in(parameter):
                return (
                    str(group["param_names"][at])
                    if "param_names" in group
                    else f'param_groups[{number}]["params"][{at}]'
                )
            for key, state in optimizer.state.get(parameter, {}).items() if optimizer else ():
                if isinstance(state, Tensor) and memory.is_in(state):
                    return f'optimizer.state[...]["{key}"]'
    return None


def _at_boundary(sighting: Sighting) -> tuple[ModuleCall, str, list[str]]:
    """The call that is blamed, the fault's argument, and what the boundary tells."""
    _, side, call, name, _ = sighting
    own = _name(call)
    if side is Side.INPUT and call.parent:
        return call.parent, f"{own}: {name}", [f"the code of {_name(call.parent)} passed it to {own} as {name}"]
    notes = {
        Side.INPUT: f"this input was bad before {own} ran",
        Side.BUFFER: f"this buffer was bad before {own} ran",
        Side.PARAMETER: f"this parameter was bad before {own} ran",
        Side.OUTPUT: f"born in the forward of {own}",
        Side.GRADIENT_MADE: f"born in the backward of {own}",
        Side.GRADIENT_GIVEN: f"this gradient was bad before it reached {own}, and no module's backward made it: look "
        "at a loss or a hook that uses this intermediate value",
        Side.GRADIENT_OF_LOSS: "this gradient was bad before it entered the model: look at the loss",
    }
    return call, name, [notes[side]]


def _name(call: ModuleCall) -> str:
    return call.module.path or "the model"
