"""What the dispatcher's schema says of an op."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch

from safeops._native import library


class Schema(NamedTuple):
    text: str
    parameters: list[tuple[str, str, bool, bool]]  # as `parameters_of` gives them, and whether each is an `out`


def _schema_of(op: Any) -> Schema:
    """Empty for an overload that only TorchScript has."""
    name, _, overload = op.name().partition(".")
    return Schema(*library.schema_of(name, overload) or ("", []))


def op_named(name: str) -> Any:
    """From a name such as "aten::scatter.src"."""
    namespace, op, overload, *_ = *re.split(r"::|\.", name), "default"
    return getattr(getattr(getattr(torch.ops, namespace), op), overload)


def parameters_of(op: Any) -> list[tuple[str, str, bool]]:
    """Each one's name, its type with a SymInt as "int", and whether it also takes None."""
    return [parameter[:3] for parameter in _schema_of(op).parameters]


def signature_of(op: Any) -> tuple[str, str]:
    """The arguments and the results, as its schema has them."""
    arguments, _, results = _schema_of(op).text.partition("(")[2].rpartition(") -> ")
    return arguments, results


def out_arguments(op: Any) -> list[str]:
    return [name for name, _, _, is_out in _schema_of(op).parameters if is_out]


def functional_form(op: Any) -> Any:
    """The overload that takes the same arguments, less `out`."""
    outs = out_arguments(op)
    wanted = [parameter for parameter in parameters_of(op) if parameter[0] not in outs]
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(overload for overload in overloads if parameters_of(overload) == wanted)
