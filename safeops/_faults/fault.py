"""A fault as data, and the exception that it becomes."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from safeops import _torch_internals
from safeops._faults.errors import FIELDS, SafeOpsError
from safeops._faults.hints import hints_for
from safeops._faults.location import SourceLine
from safeops._faults.ranks import own_rank
from safeops._faults.record import FaultRecord, Site

_MOST_SHOWN = 32


class Source(NamedTuple):
    """The batch that the offenders came in."""

    dataset: str
    dataset_id: int
    batch: int
    samples: tuple[Any, ...] = ()
    rows: tuple[int, ...] = ()  # where there are no keys
    candidates: tuple[Any, ...] = ()  # the whole batch, where it is not known which

    def __str__(self) -> str:
        if self.samples:
            return f"{listed('sample', self.samples)} of {self.dataset}, in batch {self.batch}"
        if self.rows:
            return f"{listed('row', self.rows)} of batch {self.batch} of {self.dataset}"
        return f"batch {self.batch} of {self.dataset}, which was made from {listed('sample', self.candidates)}"


def listed(noun: str, keys: Sequence[object]) -> str:
    words = [repr(key) for key in keys[:_MOST_SHOWN]] + [f"{len(keys) - _MOST_SHOWN:,} more"] * (
        len(keys) > _MOST_SHOWN
    )
    return f"{noun}s {', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else f"{noun} {''.join(words)}"


@dataclass
class Kept:
    """For the fault's file. It is dropped once the fault has been filed or raised."""

    argument: Tensor | None = None
    ignore_index: int | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    batch: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Fault:
    site: Site
    record: FaultRecord | None  # None if the call's shapes were forgotten before it ran
    sequence_number: int
    repeats: int = 0
    rank: int | None = field(default_factory=own_rank)  # now, since the group may be gone when it is raised
    source: Source | None = None
    later_sources: tuple[Source, ...] = ()  # of its repeats
    kept: Kept = field(default_factory=Kept)
    saved_to: str | None = None
    unlisted: int = 0  # later faults of other sites, for which its holder had no room

    def to_error(self, others: Sequence[Fault] = ()) -> SafeOpsError:
        site, record = self.site, self.record
        fields = {name: value for name, value in record._asdict().items() if name in FIELDS} if record else {}
        fields |= {"hints": self._hints(), "positions": (record.positions or (record.position,)) if record else ()}
        lines = [self._headline(), *self._details(), *(f"  also: {other._summary()}" for other in others)]
        if unlisted := sum(fault.unlisted for fault in (self, *others)):
            lines.append(f"  also: {unlisted:,} more from other call sites, which are too many to list")
        return (record.kind if record else SafeOpsError)(
            "\n".join(lines),
            **fields,
            op=site.op,
            repeats=self.repeats,
            device=site.device,
            rank=self.rank,
            phase=site.phase,
            module=site.location.module and site.location.module.path,
            call_site=site.call_site,
            samples=self.source.samples if self.source else (),
            saved_to=self.saved_to,
            others=tuple(other.to_error() for other in others),
        )

    def _headline(self) -> str:
        site, record, rank = self.site, self.record, self.rank
        op = site.op if site.phase == "forward" else f"{site.op} ({site.phase})"
        where = f"on {site.device}" if rank is None else f"on {site.device} of rank {rank}"
        if record is None:
            return f"{op}: a fault {where}; too many other calls came before it ran to say where in its arguments"
        if record.headline:
            return ", ".join(filter(None, [record.headline, record.complaint, where]))
        offender = f"{subscript(record.argument, record.position)} {record.verb} {record.value}"
        return f"{op}: {', '.join(filter(None, [offender, record.complaint, where]))}"

    def _summary(self) -> str:
        line = self.site.location.line
        return f"{self._headline()}, at {show_line(line)}" if line else self._headline()

    def _details(self) -> list[str]:
        line, user_line, module, _ = self.site.location
        details = []
        if module:
            details.append(
                f"  in:   {module.path} ({module.description})" if module.path else f"  in:   {module.description}"
            )
        if line:
            details.append(f"  at:   {show_line(line)}")
        if user_line:
            details.append(f"  from: {show_line(user_line)}")
        details += [f"  data: {self.source}"] if self.source else []
        details += [f"  data: later also {source}" for source in self.later_sources]
        notes = list(self.record.notes) if self.record else []
        if self.repeats:
            notes.append(f"{self.repeats:,} later {'call' if self.repeats == 1 else 'calls'} from here faulted too")
        details += [f"  note: {note}" for note in notes] + [f"  help: {hint}" for hint in self._hints()]
        return details + [f"  file: {self.saved_to}"] * bool(self.saved_to)

    def _hints(self) -> tuple[str, ...]:
        if self.record is None:
            return ()
        return hints_for(self.site, self.record) if self.record.hints is None else self.record.hints


def subscript(name: str, position: Sequence[object]) -> str:
    return f"{name}[{', '.join(map(str, position))}]" if position else name


def show_line(line: SourceLine) -> str:
    function = _torch_internals.name_as_written(line.function)
    if cell := _notebook_cell(line.filename):
        return f"{cell}, line {line.lineno} in {function}"
    try:
        filename = line.filename.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the folder was deleted
        filename = line.filename
    return f"{filename}:{line.lineno} in {function}"


def _notebook_cell(filename: str) -> str | None:
    """As IPython's own tracebacks name it. Its file's name is a hash."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    name_of = get_shell and getattr(getattr(get_shell(), "compile", None), "format_code_name", None)
    return " ".join(name_of(filename) or ()) if name_of else None
