"""Reads what the runtime reports: a kernel's flat record, and the JSON that was noted of its launch.

Operands are a list of the name of an explainer and its fields, or an object for an Indexing. They hold no tensor.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple, TypeVar

import torch

from safeops._faults.fault import Fault
from safeops._faults.indexing import Indexing
from safeops._faults.location import Location
from safeops._faults.pending_faults import Destination
from safeops._faults.record import Site


class RawFault(NamedTuple):
    kind: int
    position: int  # row-major, in the space that the kernel visited
    index: int  # type: ignore[assignment]
    value: bytes
    count: int  # type: ignore[assignment]
    lowest: int
    highest: int
    sequence_number: int
    repeats: int


# A RawFault's fields, the destination, the site and the operands.
Report = tuple[tuple[Any, ...], tuple[str, int, int], bytes, bytes]
_Class = TypeVar("_Class", bound=type)
_explainers: dict[str, type] = {}


def explainer(cls: _Class) -> _Class:
    """Lets operands name this NamedTuple."""
    _explainers[cls.__name__] = cls
    return cls


def as_operands(instance: Any) -> str:
    def encoded(value: Any) -> Any:
        return [type(value).__name__, *map(encoded, value)] if type(value).__name__ in _explainers else value

    return json.dumps(encoded(instance))


def _decoded(value: Any) -> Any:
    match value:
        case dict():
            return Indexing(**value)
        case [str(name), *fields]:
            return _explainers[name](*map(_decoded, fields))
        case list():
            return tuple(map(_decoded, value))
    return value


def read(report: Report) -> tuple[Fault, Destination]:
    fields, destination, site, operands = report
    raw = RawFault(*fields)
    record = _decoded(json.loads(operands)).explain(raw) if operands else None
    op, subject, phase, location, device = json.loads(site)
    where = torch.device("cpu") if device < 0 else torch.device("cuda", device)
    return Fault(
        Site(op, subject, phase, Location.from_json(location), where), record, raw.sequence_number, raw.repeats
    ), Destination(*destination)
