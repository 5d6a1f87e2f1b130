"""Schemas, and the dispatcher that tracers use."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

_KEY = torch._C.DispatchKey


def parameters_of(op: Any) -> list[tuple[str, str, bool]]:
    """Each one's name, its type with a SymInt as "int", and whether it also takes None."""
    described = []
    for argument in op._schema.arguments:
        is_optional = isinstance(argument.type, torch.OptionalType)
        described.append(
            (argument.name, str(argument.type.getElementType() if is_optional else argument.type), is_optional)
        )
    return described


def op_named(name: str) -> Any:
    """From a name such as "aten::scatter.src"."""
    namespace, op, overload, *_ = *re.split(r"::|\.", name), "default"
    return getattr(getattr(getattr(torch.ops, namespace), op), overload)


def signature_of(op: Any) -> tuple[str, str]:
    """The arguments and the results, as its schema has them."""
    arguments, _, results = str(op._schema).partition("(")[2].rpartition(") -> ")
    return arguments, results


def out_arguments(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def functional_form(op: Any) -> Any:
    """The overload that takes the same arguments, less `out`."""
    outs = out_arguments(op)
    wanted = [parameter for parameter in parameters_of(op) if parameter[0] not in outs]
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(overload for overload in overloads if parameters_of(overload) == wanted)


def intercept_while_tracing(op: Any, handler: Callable[..., Any], above_vmap: bool = False) -> None:
    """Under a compiler's tracers, and above autograd, `handler` takes stock's kernel and then the arguments."""
    key = _KEY.FuncTorchVmapMode if above_vmap else _KEY.PythonTLSSnapshot
    if key not in op.py_kernels:
        op.py_impl(key)(functools.partial(handler, functools.partial(op._op_dk, key)))
