"""The two options, and what one call checks under them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from torch.compiler import is_exporting

from safeops._faults.forks import in_forked_child
from safeops._faults.place import Place, current_place

OnFault = Literal["raise", "defer", "warn"]
Finite = Literal["auto", "all", "nan", "off"]

_CHOICES: dict[str, tuple[str, ...]] = {"on_fault": get_args(OnFault), "finite": get_args(Finite)}


def validated(**options: Any) -> dict[str, str]:
    """The options that are set. Refuses a misspelt name or value, and lists the right ones."""
    for name, value in options.items():
        if name not in _CHOICES:
            raise TypeError(f"safeops has no option {name!r}; the options are {', '.join(_CHOICES)}")
        if value is not None and value not in _CHOICES[name]:
            raise ValueError(f"{name} cannot be {value!r}; choose from {', '.join(map(repr, _CHOICES[name]))}")
    return {name: value for name, value in options.items() if value is not None}


class _Settings:
    """Process-wide, because backward, recomputation and replicas run on other threads."""

    on_fault: str = "raise"
    finite: str = "auto"

    def __init__(self) -> None:
        self._defaults = {"on_fault": self.on_fault, "finite": self.finite}
        self._blocks: dict[object, dict[str, str]] = {}  # threads may leave them in any order
        self._lock = threading.RLock()
        in_forked_child(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def configure(self, options: dict[str, str]) -> None:
        self._defaults.update(options)
        self._refresh()

    def enter(self, block: object, options: dict[str, str]) -> None:
        self._blocks[block] = options
        self._refresh()

    def leave(self, block: object) -> None:
        self._blocks.pop(block, None)
        self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            merged = dict(self._defaults)
            for options in list(self._blocks.values()):
                merged.update(options)
            self.on_fault, self.finite = merged["on_fault"], merged["finite"]


settings = _Settings()


class _Interception(threading.local):
    """Whether this thread is inside a call that has been checked, which the guard then leaves alone."""

    is_on = False
    phase = "forward"
    must_raise = False  # even inside collect()

    @contextlib.contextmanager
    def of(self, phase: str) -> Iterator[None]:
        before = self.is_on, self.phase, self.must_raise
        try:
            self.is_on, self.phase = True, phase
            yield
        finally:
            self.is_on, self.phase, self.must_raise = before


interception = _Interception()


class Check(NamedTuple):
    """What one kernel call looks for, and how its faults are named and delivered."""

    op: str
    index_name: str | None  # None: skip bad indices in silence, since another call reports them
    value_name: str | None  # None: do not look at the values
    on_fault: str | None  # None only in an exported program, which follows the settings as it runs
    finite: str | None
    phase: str = "forward"
    place: Place | None = None  # None: wherever the stack says

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Check:
        return cls(**{**fields, "place": fields["place"] and Place.from_json(fields["place"])})

    def settled(self) -> Check:
        if self.on_fault and self.finite:
            return self
        return self._replace(on_fault=self.on_fault or settings.on_fault, finite=self.finite or settings.finite)

    def placed(self) -> Check:
        return self if self.place else self._replace(place=current_place())

    def backward(self) -> Check:
        value_name = "grad" if self.finite == "all" else None
        return Check(self.op, None, value_name, self.on_fault, self.finite, "backward", self.place)

    def named(self, index_name: str | None, value_name: str | None) -> Check:
        return Check(self.op, index_name, value_name, self.on_fault, self.finite, self.phase, self.place)

    def silent(self) -> Check:
        """For more work on data that has been checked. Its backward is checked as usual."""
        return self.named(None, None)


class Checks:
    """One op's Check under each choice of options, built once, since every call needs one."""

    def __init__(self, op: str, index_name: str | None, value_name: str | None) -> None:
        self._names = (op, index_name, value_name)
        self._built = {
            on_fault: {finite: Check(*self._names, on_fault, finite) for finite in _CHOICES["finite"]}
            for on_fault in _CHOICES["on_fault"]
        }

    def under(self, on_fault: str | None, finite: str | None) -> Check:
        if on_fault is not None or finite is not None:
            validated(on_fault=on_fault, finite=finite)
        if is_exporting():
            return Check(*self._names, on_fault, finite)
        return self._built[on_fault or settings.on_fault][finite or settings.finite]
