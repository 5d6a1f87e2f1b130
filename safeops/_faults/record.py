"""What was found, and where."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

from safeops._faults.errors import CallSite, Origin, SafeOpsError
from safeops._faults.location import Location


class Pattern(enum.Enum):
    """Where all the offenders lie."""

    NONE = enum.auto()
    WHOLE_ROWS = enum.auto()
    ROW_ENDS = enum.auto()
    ROW_STARTS = enum.auto()
    ONE_COLUMN = enum.auto()


class FaultRecord(NamedTuple):
    """What an op found, in its own terms."""

    kind: type[SafeOpsError]
    argument: str
    position: tuple[int, ...]
    value: int | float | complex
    count: int  # type: ignore[assignment]
    total: int
    complaint: str  # follows the value in the headline, such as "outside [0, 5)"
    notes: tuple[str, ...]
    valid: range | None = None
    dim: int | None = None
    lowest: int | None = None
    highest: int | None = None
    replica: int | None = None
    verb: str = "is"  # comes before the value in the headline
    # Known only if the call still had the argument.
    positions: tuple[tuple[int, ...], ...] = ()
    lowest_valid: int | None = None
    highest_valid: int | None = None
    # A watch knows more than an argument and a position.
    origin: Origin | None = None
    headline: str | None = None
    hints: tuple[str, ...] | None = None
    # Evidence for hints alone.
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    ignore_index: int | None = None
    pattern: Pattern = Pattern.NONE

    def in_replica(self, replica: int | None) -> FaultRecord:
        if replica is None:
            return self
        return self._replace(
            complaint=", ".join(filter(None, [self.complaint, f"in replica {replica}"])), replica=replica
        )


class Site(NamedTuple):
    """Faults of one site are merged while they wait."""

    op: str
    subject: str | None  # tells apart the kernels of one call
    phase: str
    location: Location
    device: torch.device

    @property
    def call_site(self) -> CallSite | None:
        return self.location.line and CallSite(self.location.line.filename, self.location.line.lineno)
