"""Python's values as a schema takes them, with stock's TypeErrors. The rules beyond types are in csrc/torch/ops/."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.fx
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from safeops import _torch_internals
from safeops._faults import location
from safeops._faults.settings import validated
from safeops._native import library

TENSOR_LIKE = (Tensor, torch.fx.Proxy)
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)


def options_and_call_site(on_fault: str | None, finite: str | None) -> tuple[str | None, str | None, str | None]:
    """A compiled graph keeps the options that it was traced under. An exported one follows them as it runs."""
    if on_fault is not None or finite is not None:
        validated(on_fault=on_fault, finite=finite)
    if not is_compiling():
        return on_fault, finite, None
    if _is_exporting():
        return on_fault, finite, _traced_call_site()
    return on_fault or library.on_fault_to_trace, finite or library.finite, _traced_call_site()


@_torch_internals.constant_when_traced
def _is_exporting() -> bool:
    """Run, and not traced: in torch 2.11 Dynamo answers True under torch.compile as well."""
    return is_exporting()


@_torch_internals.constant_when_traced
def _traced_call_site() -> str:
    return location.traced_location_as_json()


def _wrong_type(op: str, name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{op}(): argument '{name}' must be {expected}, not {type(value).__name__}")


def as_tensor(op: str, name: str, value: Any) -> Any:
    if not isinstance(value, TENSOR_LIKE):
        raise _wrong_type(op, name, "Tensor", value)
    if _torch_internals.is_dtensor(value):
        raise NotImplementedError(
            f"{op}(): '{name}' is a DTensor, and this op would see only one rank's part of it. Pass "
            "its to_local() or full_tensor(), or use torch's op"
        )
    if isinstance(value, Tensor) and value.is_nested:
        raise NotImplementedError(f"{op}(): safeops takes dense tensors, but '{name}' is nested, as {value.layout}")
    return value


def _as_indices(op: str, name: str, value: Any) -> list[Any]:
    if not isinstance(value, (tuple, list)):
        raise _wrong_type(op, name, "tuple of Tensors", value)
    return [as_tensor(op, name, index) for index in value]


def _as_int(op: str, name: str, value: Any) -> Any:
    is_integer = isinstance(value, (int, torch.SymInt))
    if not (is_integer or hasattr(value, "__index__")) or (name == "dim" and isinstance(value, bool)):
        raise _wrong_type(op, name, "int", value)
    integer = value if is_integer else operator.index(value)
    if not is_compiling() and isinstance(integer, int) and not -(2**63) <= integer < 2**63:
        raise ValueError(f"{op}(): argument '{name}' must fit int64, but is {integer}")
    return integer


def _as_number(op: str, name: str, value: Any) -> Any:
    """Stock also takes a tensor with no dimensions, and NumPy's numbers."""
    if isinstance(value, _NUMBERS):
        return value
    if getattr(value, "ndim", None) != 0 or getattr(value, "requires_grad", False):
        raise _wrong_type(op, name, "Number", value)
    return value.item()


def _as_float(op: str, name: str, value: Any) -> float:
    if value is None and name == "norm_type":  # which stock reads only beside `max_norm`
        return 2.0
    return float(value if isinstance(value, Tensor) else _as_number(op, name, value))


def _as_bool(op: str, name: str, value: Any) -> bool:
    return bool(value)


def _as_str(op: str, name: str, value: Any) -> str:
    """Whatever else it is, the op refuses it as it would a misspelling."""
    return value if isinstance(value, str) else str(value)


CONVERTERS: dict[str, Callable[[str, str, Any], Any]] = {
    "Tensor": as_tensor,
    "List[Tensor]": _as_indices,
    "int": _as_int,
    "number": _as_number,
    "float": _as_float,
    "bool": _as_bool,
    "str": _as_str,
}
