"""What a watch remembers until the next wait. It holds no activation."""

from __future__ import annotations

import enum
import itertools
import weakref
from typing import NamedTuple

from torch.nn import Module
from torch.optim import Optimizer

from safeops._faults.location import ModuleName, SourceLine, describe, is_users
from safeops._faults.pending_faults import Destination
from safeops._watch.tape import Found, Memory, Value, found_in

clock = itertools.count(1)


class Label(NamedTuple):
    """A module's name, which is described only if it is blamed."""

    path: str
    module: weakref.ref[Module]  # a module may hold a graph, which holds this
    root: str

    def described(self) -> ModuleName:
        module = self.module()
        return ModuleName(self.path, "" if module is None else describe(module), self.root)


class ModuleCall:
    __slots__ = ("is_recomputed", "line", "module", "parent", "replica", "root_user_line", "started")

    def __init__(
        self,
        module: Label,
        parent: ModuleCall | None,
        line: SourceLine | None,
        replica: int | None,  # its number, if safeops' DataParallel made it
        is_recomputed: bool,  # by a checkpoint, in backward
    ) -> None:
        self.module, self.parent, self.line = module, parent, line
        self.replica, self.is_recomputed = replica, is_recomputed
        self.root_user_line: SourceLine | None = None
        self.started = next(clock)

    @property
    def user_line(self) -> SourceLine | None:
        """The user's nearest, if `line` is a library's."""
        if self.parent is None:
            return self.root_user_line
        if self.line is None or is_users(self.line):
            return None
        return self.parent.line if self.parent.line and is_users(self.parent.line) else self.parent.user_line


class Side(enum.Enum):
    """Of the module that was called."""

    INPUT = enum.auto()
    BUFFER = enum.auto()
    PARAMETER = enum.auto()
    OUTPUT = enum.auto()
    GRADIENT_MADE = enum.auto()  # by its backward
    GRADIENT_GIVEN = enum.auto()  # the whole of it, whoever sent it
    GRADIENT_OF_LOSS = enum.auto()  # at the model's output

    @property
    def is_backward(self) -> bool:
        return self.value >= Side.GRADIENT_MADE.value


class Sighting(NamedTuple):
    """A tensor at a module's boundary that is, or may turn out to be, non-finite."""

    time: int
    side: Side
    call: ModuleCall
    name: str
    value: Value

    def harm(self) -> list[Found]:
        return found_in(self.value, may_be_mask=self.side in (Side.INPUT, Side.BUFFER, Side.OUTPUT))


class Sink(enum.Enum):
    OUTPUT = enum.auto()
    OUTPUT_IN_EVAL = enum.auto()  # it was inference unless a backward pass follows
    LOSS = enum.auto()
    GRADIENT = enum.auto()
    GRADIENT_AT_STEP = enum.auto()
    PARAMETER = enum.auto()  # after a step
    LEAF = enum.auto()  # that was given a gradient, and may have been updated by hand
    BUFFER = enum.auto()  # that an op wrote to
    CACHE = enum.auto()  # the same, but not persistent. It is named in a fault, and is none itself


class Suspect(NamedTuple):
    """If it turns out to be bad, that is a fault."""

    sink: Sink
    value: Value
    destination: Destination
    backward_passes: int  # that had ended by then
    passes: int  # forward or backward, that had begun by then
    line: SourceLine | None = None
    name: str | None = None
    leaf: Memory | None = None  # whose gradient or new value this is
    models: tuple[Label, ...] = ()  # the watched ones that it belongs to, other than through `leaf`
    optimizer: weakref.ref[Optimizer] | None = None
    since: int = 0  # the sequence number at which its step began

    def harm(self) -> list[Found]:
        is_output = self.sink in (Sink.OUTPUT, Sink.OUTPUT_IN_EVAL)
        return found_in(self.value, is_output or (self.sink is Sink.LOSS and self.name != "the loss"))
