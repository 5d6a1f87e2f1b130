"""What a watch remembers of a pass. It holds no activation, and goes when the pass's graph does."""

from __future__ import annotations

import itertools
import weakref
from typing import NamedTuple

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from safeops._faults.pending_faults import Destination
from safeops._faults.place import Line, ModuleName, describe, is_users
from safeops._watch.probes import Probe

clock = itertools.count(1)


class Sighting(NamedTuple):
    name: str
    probe: Probe


class Label(NamedTuple):
    """A module's name, which is described only if it is blamed."""

    path: str
    module: weakref.ref[Module]  # a module may hold a graph, which holds this
    root: str

    def described(self) -> ModuleName:
        module = self.module()
        return ModuleName(self.path, "" if module is None else describe(module), self.root)


class ModuleCall:
    """Its sightings are of the tensors that are, or may turn out to be, non-finite."""

    __slots__ = (
        "children", "inputs", "is_recomputed", "line", "module", "outputs", "parent", "replica", "root_user_line",
        "started", "state", "thread",
    )  # fmt: skip

    def __init__(
        self,
        module: Label,
        parent: ModuleCall | None,
        line: Line | None,
        replica: int | None,  # its number, if safeops' DataParallel made it
        thread: int,
        is_recomputed: bool,  # by a checkpoint, in backward
    ) -> None:
        self.module, self.parent, self.line = module, parent, line
        self.replica, self.thread, self.is_recomputed = replica, thread, is_recomputed
        self.root_user_line: Line | None = None
        self.started = next(clock)
        self.inputs: list[Sighting] = []
        self.state: list[Sighting] = []  # its own buffers and parameters
        self.outputs: list[Sighting] = []
        self.children: list[ModuleCall] = []

    @property
    def root(self) -> ModuleCall:
        return self.parent.root if self.parent else self

    @property
    def user_line(self) -> Line | None:
        """The user's nearest, if `line` is a library's."""
        if self.parent is None:
            return self.root_user_line
        if self.line is None or is_users(self.line):
            return None
        return self.parent.line if self.parent.line and is_users(self.parent.line) else self.parent.user_line


class Segment:
    """The autograd nodes that one module's own code made, between two module boundaries."""

    __slots__ = ("__weakref__", "arrivals", "call", "handles", "has_second_derivative", "operations", "totals")

    def __init__(self, call: ModuleCall) -> None:
        self.call = call
        self.has_second_derivative = False  # whose nodes nobody claims
        self.operations: list[str] = []
        self.handles: list[RemovableHandle] = []
        self.arrivals: list[Crossing] = []  # from other segments, or at the model's output
        self.totals: list[Crossing] = []  # the whole gradient of its result, whoever sent it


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
