"""The two ways from a public function to its op: see Note [Public ops] in csrc/torch/registration.h.

Each is a namespace of functions that take an op's arguments in order, then the two options, then `out` if it has one.
`eager` is C++. It takes the everyday types, and hands any other call to `traced`, which is also what Dynamo follows.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.fx
from torch.compiler import is_compiling

from safeops._faults.errors import SafeOpsError
from safeops._native import library
from safeops._ops import schemas, sizes_from_data, subclasses, unchecked
from safeops._ops.arguments import CONVERTERS, as_tensor, options_and_call_site
from safeops._ops.exporters import in_onnx_export

_ADDED_BY_SAFEOPS = ("on_fault", "finite", "call_site", "out")


def _through_dispatcher(name: str) -> Callable[..., Any]:
    packet, shown_name = getattr(torch.ops.safeops, name), name.removeprefix("grouped_")
    op, op_with_out = packet.checked, getattr(packet, "checked_out", None)
    read_sizes = sizes_from_data.step_for(name)
    parameters = tuple(
        (parameter, CONVERTERS[kind], is_optional)
        for parameter, kind, is_optional in schemas.parameters_of(op)
        if parameter not in _ADDED_BY_SAFEOPS
    )
    for overload in filter(None, (op, op_with_out)):
        torch.fx.node.has_side_effect(overload)  # a check counts even if its result goes unused

    def call(*values: Any) -> Any:
        arguments = [
            value
            if (value is None and is_optional) or isinstance(value, torch.fx.Proxy)
            else convert(shown_name, parameter, value)
            for (parameter, convert, is_optional), value in zip(parameters, values, strict=False)
        ]
        if in_onnx_export():
            result = unchecked.call_stock(name, *arguments)
            return result if op_with_out is None or values[-1] is None else values[-1].copy_(result)
        if read_sizes is not None and is_compiling() and (op_with_out is None or values[-1] is None):
            arguments = read_sizes(*arguments)
        arguments += options_and_call_site(values[len(parameters)], values[len(parameters) + 1])
        try:
            if op_with_out is None or values[-1] is None:
                return op(*arguments)
            return op_with_out(*arguments, out=as_tensor(shown_name, "out", values[-1]))
        except SafeOpsError as fault:  # so that its traceback ends near the user's line
            raise fault.with_traceback(None)

    return call


class _Ops(Protocol):
    def __getattr__(self, name: str) -> Callable[..., torch.Tensor]: ...


# Modules, since Python looks up their attributes fastest.
traced: _Ops = types.ModuleType("traced")
eager: _Ops = types.ModuleType("eager")
for _name in library.PUBLIC_OPS:
    setattr(traced, _name, subclasses.extended(_name, _through_dispatcher(_name)))
    setattr(eager, _name, library.entry(_name, getattr(traced, _name)))
