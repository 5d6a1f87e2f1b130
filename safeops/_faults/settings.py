"""The two options as Python names them. The runtime keeps those in force."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from safeops._native import library

OnFault = Literal["raise", "defer", "warn"]
Finite = Literal["auto", "all", "nan", "off"]
ScopeName = Literal["process", "thread"]

_CHOICES: dict[str, tuple[str, ...]] = library.OPTION_CHOICES


def validated(**options: Any) -> dict[str, str]:
    """The options that are set. Refuses a misspelt value, and lists the right ones."""
    for name, value in options.items():
        if value is not None and value not in _CHOICES[name]:
            raise ValueError(f"{name} cannot be {value!r}; choose from {', '.join(map(repr, _CHOICES[name]))}")
    return {name: value for name, value in options.items() if value is not None}


def is_for_one_thread(scope: object) -> bool:
    if scope not in ("process", "thread"):
        raise ValueError(f"scope cannot be {scope!r}; choose from 'process', 'thread' (which is also for a task)")
    return scope == "thread"


class CheckConfig(NamedTuple):
    """What one kernel call looks for, and how its faults are named: see csrc/torch/check_config.h."""

    op: str
    index_name: str | None
    value_name: str | None
    on_fault: str | None = None
    finite: str | None = None
