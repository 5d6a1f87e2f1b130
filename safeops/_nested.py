"""Finds and names the tensors inside a module's arguments and outputs."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

_DEEPEST = 16  # also ends the walk of a container that holds itself


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_asdict") and hasattr(value, "_fields")


def key_step(key: object) -> str:
    return f'["{key}"]' if isinstance(key, str) else f"[{key!r}]"


def parts(value: Any) -> list[tuple[str, Any]]:
    """What a container holds, each with the subscript or attribute that reaches it."""
    if isinstance(value, (tuple, list)):
        if is_namedtuple(value):
            return [(f".{name}", part) for name, part in value._asdict().items()]  # type: ignore[union-attr]
        return [(f"[{number}]", part) for number, part in enumerate(value)]
    if isinstance(value, Mapping):
        return [(key_step(key), part) for key, part in value.items()]
    if dataclasses.is_dataclass(type(value)):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


@functools.lru_cache(maxsize=1024)
def _has_parts(kind: type) -> bool:
    return issubclass(kind, (tuple, list, Mapping)) or dataclasses.is_dataclass(kind)


def tensors_in(value: object, path: str) -> list[tuple[str, Tensor]]:
    return [(path, value)] if isinstance(value, Tensor) else _tensors_among([("", value)], path, 0)


def tensor_arguments(module: Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):  # most calls
        names, _ = _positional_names(type(module))  # type: ignore[arg-type]
        if names:
            return [(names[0], args[0])]
    return _tensors_among(named_arguments(module, args, kwargs).items(), "", 0)


def _tensors_among(steps: Iterable[tuple[str, Any]], path: str, depth: int) -> list[tuple[str, Tensor]]:
    found = []
    for step, part in steps:
        if _has_parts(type(part)):  # type: ignore[arg-type]
            if depth < _DEEPEST:
                found += _tensors_among(parts(part), path + step, depth + 1)
        elif part is not None and isinstance(part, Tensor):
            found.append((path + step, part))
    return found


def named_arguments(module: Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The arguments of a call, under the names that the module's `forward` gives them."""
    names, rest = _positional_names(type(module))  # type: ignore[arg-type]
    named = dict(zip(names, args, strict=False))
    for number, value in enumerate(args[len(names) :]):
        named[f"{rest}[{number}]"] = value
    named.update(kwargs or {})
    return named


@functools.lru_cache(maxsize=1024)
def _positional_names(kind: type[Module]) -> tuple[list[str], str]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):  # TorchScript
        return [], "args"
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names[1:], next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
