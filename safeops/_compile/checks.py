"""Chooses what takes the place of a guarded op in a compiled graph: see csrc/torch/guard/compiled.h."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.fx
from torch import Tensor

from safeops._compile import moves
from safeops._native import library
from safeops._ops import schemas

_library = torch.library.Library("safeops", "FRAGMENT")
_copy_resizing = torch.ops.aten.clone.out


class GuardedOp(NamedTuple):
    aten: Any
    name: str
    op: str  # as the user knows it
    is_lookup: bool
    can_sanitize: bool
    can_compute: bool
    reads: tuple[str, ...]  # the floating-point arguments whose values or strides its scan needs

    @property
    def packet(self) -> str:
        return self.name.removeprefix("aten::").partition(".")[0]


class Mark(NamedTuple):
    """What a traced node carries to say where it was called."""

    location: str
    is_backward: bool


def tensors_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    values = [item for value in (*args, *kwargs.values()) for item in (value if isinstance(value, list) else [value])]
    return [value for value in values if isinstance(value, Tensor)]


def insert(op: GuardedOp, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if outs := schemas.out_arguments(op.aten):
        return _insert_for_out(op, mark, args, kwargs, outs)
    ours = define_ops(op)
    in_place = op.packet.endswith("_")
    finite = library.guard_finite
    checks_values = finite == "all" or (
        not mark.is_backward and (finite == "nan" or (op.is_lookup and finite != "off"))
    )

    if (move := moves.describe(op.packet, args, kwargs)) is None:
        if op.can_compute and (checks_values or not op.can_sanitize):
            return ours["own"](*mark, *args, **kwargs)
        _check(op, mark, args, kwargs)
        return ours["sanitized"](*mark, *args, **kwargs)

    checks_values &= not move.has_masks  # counting a mask would break the graph
    if not checks_values and move.is_known_to_be_safe():
        return op.aten(*args, **kwargs)
    if in_place and not move.needs_grad() and (checks_values or not move.is_sum) and _custom_op_may_write(args[0]):
        ours["guarded"](*mark, *args, **kwargs)  # no index writes nothing, and a spare row would copy a whole cache
        return args[0]
    if checks_values or not move.can_be_masked():
        return ours["own"](*mark, *args, **kwargs)
    _check(op, mark, args, kwargs)
    return move.run_masked(op.aten)


def _custom_op_may_write(table: Tensor) -> bool:
    """Inductor fails on a custom op that writes to a dtype for which it generates no code."""
    if table.is_cuda and table.dtype == torch.float8_e4m3fn:  # which Triton lacks on older cards
        return torch.cuda.get_device_capability(table.device) >= (8, 9)
    return not table.is_complex()


def _insert_for_out(op: GuardedOp, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any], outs: list[str]) -> Any:
    described = schemas.functional_form(op.aten)
    functional = op._replace(aten=described, name=described.name())
    results = insert(functional, mark, args, {name: value for name, value in kwargs.items() if name not in outs})
    # With dynamic shapes, torch's tracer can fail on `resize_`. An op with `out` resizes by another way.
    written = tuple(
        kwargs[name].copy_(result) if kwargs[name].shape == result.shape else _copy_resizing(result, out=kwargs[name])
        for name, result in zip(outs, results if len(outs) > 1 else [results], strict=True)
    )
    return written if len(outs) > 1 else written[0]


def _check(op: GuardedOp, mark: Mark, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """What the scan needs only the shape of is left out, or Inductor would have to store it."""
    is_move = op.packet in moves.PACKETS

    def needed(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if is_move or value.is_floating_point() or value.is_complex():
            is_read = name in ("index", "indices", *op.reads)
            return value.detach() if is_read else value.new_empty_strided(value.shape, [0] * value.dim())
        return value

    names = [name for name, _, _ in schemas.parameters_of(op.aten)]
    define_ops(op)["check"](
        *mark, *map(needed, names, args), **{name: needed(name, value) for name, value in kwargs.items()}
    )


@functools.cache
def define_ops(op: GuardedOp) -> dict[str, Any]:
    if schemas.out_arguments(op.aten):
        functional = schemas.functional_form(op.aten)
        return define_ops(op._replace(aten=functional, name=functional.name()))
    arguments, returns = schemas.signature_of(op.aten)
    unwritten = arguments.replace("(a!)", "")
    signatures = {"check": (unwritten, "Tensor"), "sanitized": (arguments, returns), "own": (arguments, returns)}
    if op.packet.endswith("_") and op.packet in moves.PACKETS:
        signatures["guarded"] = (arguments, "()")
    ops = {}
    for kind, (taken, given) in signatures.items():
        name = f"{kind}_{op.name.removeprefix('aten::').replace('.', '_')}"
        _library.define(f"{name}(str call_site, bool is_backward, {taken}) -> {given}")
        library.implement_compiled(f"safeops::{name}", op.name, kind)
        ops[kind] = getattr(torch.ops.safeops, name).default
    torch.library.register_fake(ops["check"], _no_result, lib=_library)
    torch.fx.node.has_side_effect(ops["check"])
    if "guarded" in ops:
        torch.library.register_fake(ops["guarded"], lambda *_, **__: None, lib=_library)
    return ops


def _no_result(*args: Any, **_: Any) -> Tensor:
    return next(value for value in args if isinstance(value, Tensor)).new_empty(0, dtype=torch.bool)


@functools.cache
def version() -> str:
    """Of the code that decides what goes into a graph, so that an upgrade does not meet the last version's."""
    files = [Path(library.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
