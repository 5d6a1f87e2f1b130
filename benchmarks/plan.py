"""What one run measures, and the pieces of work that it is split into."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from benchmarks.inputs import Maker
from benchmarks.timing import Rounds, Row

_QUICK_SHRINK = 64


@dataclass(frozen=True)
class Plan:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtypes: tuple[str, ...] = ("float32", "bfloat16")
    phases: tuple[str, ...] = ("forward", "backward")
    ops: tuple[str, ...] = ()  # empty: all of them, here and below
    patterns: tuple[str, ...] = ()
    contenders: tuple[str, ...] = ()
    on_fault: str = "raise"
    quick: bool = False
    fixed_rounds: int | None = None
    shapes_seed: int | None = None
    is_repeat: bool = False  # with huge pages, of a case that has been verified

    def maker(self, dtype: str, grow: int = 1) -> Maker:
        return Maker(getattr(torch, dtype), self.device, _QUICK_SHRINK if self.quick else 1, grow, self.shapes_seed)

    def rounds(self, usual: Rounds | None = None) -> Rounds:
        fixed = self.fixed_rounds or (1 if self.quick else None)
        return Rounds(fixed, fixed) if fixed else usual or Rounds()

    def wants(self, op: str, case: str) -> bool:
        matches = (re.search(pattern, f"{op} {case}", re.IGNORECASE) for pattern in self.patterns)
        return (not self.ops or op.rstrip("_") in self.ops or op in self.ops) and (not self.patterns or any(matches))


class Task(NamedTuple):
    label: str
    run: Callable[[], list[Row]]


class WrongResultError(Exception):
    """A result failed verification, so its time would mean nothing."""


class UnavailableError(Exception):
    """A case cannot be measured on this machine. The report says why."""
