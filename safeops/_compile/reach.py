"""Warns, once for each kind, of the calls that a compiled graph cannot check."""

from __future__ import annotations

import warnings

from torch import Tensor

from safeops import _torch_internals
from safeops._compile.checks import GuardedOp

# Inductor makes their bodies part of another kernel, where no op can be called.
_FUSING_OPERATORS = ("associative_scan", "flex_attention", "flex_attention_backward")

# Its rules leave no index out of range: a bad id, for one, becomes a row of the next table.
REWRITTEN_BY_VMAP = ("aten::embedding", "aten::one_hot", "aten::take_along_dim")

_warned_of: set[str] = set()


def may_mark(op: GuardedOp, tensors: list[Tensor]) -> bool:
    """Other backends call stock's ops through the dispatcher, where the guard sees them all the same."""
    is_for_inductor = _torch_internals.is_tracing_for_inductor()
    if fusing := [name for name in _torch_internals.enclosing_operators() if name in _FUSING_OPERATORS]:
        if is_for_inductor:
            _warn_once(op, f"inside torch's {fusing[0]}")
        return False
    if is_for_inductor and (subclasses := [each for each in tensors if not _torch_internals.is_ordinary(each)]):
        _warn_once(op, f"on a {type(subclasses[0]).__name__}")
    return True


def warn_under_vmap(op: GuardedOp, first: Tensor) -> None:
    if op.op != "embedding":
        _warn_once(op, "under vmap")
    elif _torch_internals.without_transforms(first).dim() > first.dim():
        _warn_once(op, "under a vmap over its table")


def warn_if_rewritten(target: object, op: GuardedOp) -> None:
    """`op` is the first that a node has reached. A transform turns take_along_dim into a gather that wraps."""
    if op.op == "gather" and getattr(target, "__name__", target) == "take_along_dim" and "under vmap" not in _warned_of:
        _warn_once(op._replace(op="take_along_dim"), "under torch.func")


def _warn_once(op: GuardedOp, where: str) -> None:
    if where not in _warned_of:
        _warned_of.add(where)
        warnings.warn(
            f"safeops cannot check {op.op} {where} in compiled code. To find a fault there, "
            "use `python -m safeops run --eager`.",
            stacklevel=1,
        )
