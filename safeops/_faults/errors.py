"""The exceptions, and their stored forms."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from safeops._faults import workers

_JSON_FORMAT = 1


class CallSite(NamedTuple):
    """The line that called an op.

    Attributes:
        filename: The file, as Python names it in a traceback.
        lineno: The line, counted from 1.
    """

    filename: str
    lineno: int


class Origin(NamedTuple):
    """Where a NaN or an infinity that `watch` reports was made.

    Attributes:
        op: The op as it was written, or None if the value came from outside, such as with the batch.
        phase: `"forward"`, `"backward"` or `"step"`.
        call_site: The op's line. In backward it is the line of the forward op.
        module: The name of the module that was running there, or None.
        operands: An element-wise op's inputs at the bad position, or None.
    """

    op: str | None
    phase: str
    call_site: CallSite | None
    module: str | None
    operands: tuple[float, ...] | None


class SafeOpsError(RuntimeError):
    """The base class of every fault in the data that an op was given.

    Its fields say what was wrong and where, and the manual's page on faults describes each. Every fault has them all,
    with defaults if it comes from an older pickle or was rebuilt from its message.

    Examples:
        >>> try:
        ...     safeops.embedding(torch.tensor([1, 7]), torch.ones(3, 2))
        ... except safeops.SafeOpsError as fault:
        ...     print(fault.op, fault.argument, fault.position, fault.value, fault.valid)
        embedding input (1,) 7 range(0, 3)
    """

    op: str | None = None
    argument: str | None = None
    position: tuple[int, ...] | None = None
    value: int | float | complex | None = None
    valid: range | None = None
    dim: int | None = None
    count: int | None = None
    total: int | None = None
    lowest: int | None = None
    highest: int | None = None
    lowest_valid: int | None = None
    highest_valid: int | None = None
    positions: tuple[tuple[int, ...], ...] = ()
    samples: tuple[Any, ...] = ()
    repeats: int = 0
    device: torch.device | None = None
    rank: int | None = None
    replica: int | None = None
    phase: str | None = None
    module: str | None = None
    call_site: CallSite | None = None
    origin: Origin | None = None
    hints: tuple[str, ...] = ()
    others: tuple[SafeOpsError, ...] = ()
    saved_to: str | None = None
    # Only a fault from `safeops.load` has these.
    tensors: Mapping[str, torch.Tensor] = MappingProxyType({})
    tensors_start: tuple[int, ...] | None = None
    shapes: Mapping[str, tuple[int, ...]] = MappingProxyType({})
    batch: Mapping[str, torch.Tensor] = MappingProxyType({})

    def __init__(self, message: str = "", **fields: Any) -> None:
        super().__init__(message)
        if unknown := fields.keys() - set(FIELDS):
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        self.__dict__.update(fields)
        workers.carry_fields_of(SafeOpsError, FIELDS)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fault as strict JSON, so that `json.dumps(fault.to_dict(), allow_nan=False)` works."""
        fields = {name: _to_json(getattr(self, name)) for name in FIELDS}
        return {"format": _JSON_FORMAT, "type": type(self).__name__, "message": str(self), **fields}


FIELDS = tuple(
    name for name in SafeOpsError.__annotations__ if name not in ("tensors", "tensors_start", "shapes", "batch")
)


class OutOfBoundsError(SafeOpsError, IndexError):
    """An index is outside the dimension that it selects in. It is also an `IndexError`.

    Examples:
        >>> try:
        ...     safeops.one_hot(torch.tensor([3]), 3)
        ... except IndexError as fault:
        ...     print(fault.value, fault.valid)
        3 range(0, 3)
    """


class NonFiniteError(SafeOpsError, FloatingPointError):
    """An op moved, summed or produced a NaN or an infinity. It is also a `FloatingPointError`.

    Examples:
        >>> try:
        ...     safeops.index_add(torch.zeros(1), 0, torch.tensor([0, 0]), torch.tensor([3e38, 3e38]))
        ... except FloatingPointError as fault:
        ...     print(fault.argument, fault.value)
        output inf
    """


class InvalidValueError(SafeOpsError, ValueError):
    """A value breaks a rule of its argument other than bounds and finiteness. It is also a `ValueError`.

    Examples:
        >>> try:
        ...     safeops.embedding_bag(torch.tensor([0, 1]), torch.ones(3, 2), torch.tensor([0, 2, 1]))
        ... except ValueError as fault:
        ...     print(fault.argument, fault.position)
        offsets (2,)
    """


class ReplicaMismatchError(SafeOpsError):
    """Replicas returned outputs that cannot be joined.

    Examples:
        >>> try:
        ...     safeops.parallel.gather([torch.ones(1, 2), torch.ones(1, 2), torch.ones(1, 3)], "cpu")
        ... except safeops.ReplicaMismatchError as fault:
        ...     print(fault.replica)
        2
    """


class SafeOpsWarning(RuntimeWarning):
    """The warning that a fault gives under `on_fault="warn"`.

    Attributes:
        fault: The fault, with its fields, or None if the warning is not about one.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(record=True) as caught, safeops.options(on_fault="warn"):
        ...     rows = safeops.embedding(torch.tensor([7]), torch.ones(3, 2))
        >>> caught[0].message.fault.value
        7
    """

    fault: SafeOpsError | None = None


# Pickles and tracebacks then use the public names, which never move.
for _class in (CallSite, Origin, SafeOpsWarning, SafeOpsError, *SafeOpsError.__subclasses__()):
    _class.__module__ = "safeops"


def add_note(error: BaseException, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
        return
    error.__notes__ = [*getattr(error, "__notes__", ()), note]
    # Python 3.10 prints no notes, but does print the exception that came before.
    earlier = RuntimeError(note)
    earlier.__cause__, earlier.__context__ = error.__cause__, error.__context__
    error.__cause__ = earlier


def _to_json(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case complex():
            return {"real": _to_json(value.real), "imag": _to_json(value.imag)}
        case range():
            return {"start": value.start, "stop": value.stop}
        case CallSite() | Origin():
            return {name: _to_json(field) for name, field in value._asdict().items()}
        case tuple() | list():
            return [_to_json(item) for item in value]
        case torch.device():
            return str(value)
        case SafeOpsError():
            return value.to_dict()
        case None | int() | float() | str():
            return value
    return repr(value)  # a sample's key may be anything


def from_dict(stored: dict[str, Any]) -> SafeOpsError:
    """Undoes `to_dict`."""
    kinds = {kind.__name__: kind for kind in SafeOpsError.__subclasses__() if kind.__module__ == "safeops"}
    fields = {name: _from_json(name, stored[name]) for name in FIELDS if stored.get(name) is not None}
    return kinds.get(stored["type"], SafeOpsError)(str(stored["message"]), **fields)


def _from_json(name: str, value: Any) -> Any:
    match name, value:
        case "value" | "operands", str():
            return float(value)
        case "value", {"real": real, "imag": imag}:
            return complex(float(real), float(imag))
        case "valid", dict():
            return range(value["start"], value["stop"])
        case "call_site" | "origin", dict():
            kind = CallSite if name == "call_site" else Origin
            return kind._make(_from_json(field, value[field]) for field in kind._fields)
        case "device", str():
            return torch.device(value)
        case "others", dict():
            return from_dict(value)
        case _, list():
            return tuple(_from_json(name, item) for item in value)
    return value
