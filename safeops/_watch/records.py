"""What a watch remembers of a pass. It holds no activation, and goes when the pass's graph does."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.utils.hooks import RemovableHandle

from safeops._faults.ledger import Destination
from safeops._faults.place import Line, ModuleName
from safeops._watch.probes import Probe

clock = itertools.count(1)


class Sighting(NamedTuple):
    name: str
    probe: Probe


@dataclass(eq=False)
class ModuleCall:
    module: ModuleName
    parent: ModuleCall | None
    line: Line | None
    user_line: Line | None
    replica: int | None  # its number, if safeops' DataParallel made it
    thread: int
    is_recomputed: bool  # by a checkpoint, in backward
    started: int = field(default_factory=clock.__next__)
    inputs: list[Sighting] = field(default_factory=list)
    state: list[Sighting] = field(default_factory=list)  # its own buffers and parameters
    outputs: list[Sighting] = field(default_factory=list)
    children: list[ModuleCall] = field(default_factory=list)

    @property
    def root(self) -> ModuleCall:
        return self.parent.root if self.parent else self


@dataclass(eq=False)
class Segment:
    """The autograd nodes that one module's own code made, between two module boundaries."""

    call: ModuleCall
    operations: list[str] = field(default_factory=list)
    handles: list[RemovableHandle] = field(default_factory=list)
    arrivals: list[Crossing] = field(default_factory=list)


class Crossing(NamedTuple):
    """A gradient that left a segment, or came from outside the model."""

    source: Segment | None
    name: str
    probe: Probe
    time: int


class Suspect(NamedTuple):
    """An output of the model, or a gradient that left it. If it turns out to be bad, that is a fault."""

    subject: ModuleCall | Crossing
    destination: Destination
