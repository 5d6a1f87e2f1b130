"""What the graph so far proves about an index. Most of a model's are positions, made by `arange`, and need no check."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from safeops import _torch_internals

Bounds = tuple[Any, Any]  # the lowest and the highest, as integers or symbols

# Each element of the result is one of the first argument's.
_SELECTIONS = frozenset(
    [
        "view",
        "_unsafe_view",
        "reshape",
        "unsqueeze",
        "squeeze",
        "expand",
        "repeat",
        "slice",
        "select",
        "permute",
        "t",
        "transpose",
        "flip",
        "clone",
        "alias",
        "detach",
        "_to_copy",
    ]
)
_DEEPEST = 24


def is_known_to_be_zero(number: Any) -> bool:
    return _is_known(number == 0)


def is_known_to_be_within(index: Tensor, low: Any, size: Any) -> bool:
    bounds = _bounds(_torch_internals.traced_node_of(index), _DEEPEST)
    return bounds is not None and _is_known(bounds[0] >= low) and _is_known(bounds[1] < size)


def _is_known(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which takes a second to import

    return statically_known_true(condition)


def _value(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def _bounds(node: Any, depth: int) -> Bounds | None:
    value = _value(node)
    if isinstance(value, (int, torch.SymInt)):
        return value, value
    if not (isinstance(value, Tensor) and value.dtype is torch.int64 and node.op == "call_function" and depth):
        return None
    if node.target is operator.getitem:
        source, output = node.args
        return _positions_in(source) if output == 1 and _name(source) in ("sort", "topk", "max", "min") else None
    name, args = _name(node), node.args
    if name in _SELECTIONS:
        return _bounds(args[0], depth - 1)
    if name in ("argmax", "argmin") and len(args) > 1 and args[1] is not None:
        return _positions_in(node)
    if name == "arange":
        start, end, *step = (0, *map(_value, args)) if len(args) == 1 else map(_value, args)
        are_integers = all(isinstance(each, (int, torch.SymInt)) for each in (start, end))
        return (start, end - 1) if are_integers and step in ([], [1]) else None
    if name in ("add", "sub") and not node.kwargs and len(args) == 2:
        left = _bounds(args[0], depth // 2)
        right = left and _bounds(args[1], depth // 2)
        if left and right:
            return (
                (left[0] + right[0], left[1] + right[1]) if name == "add" else (left[0] - right[1], left[1] - right[0])
            )
    return None


def _name(node: Node) -> str | None:
    return node.target.overloadpacket.__name__ if getattr(node.target, "namespace", None) == "aten" else None  # type: ignore[union-attr]


def _positions_in(node: Node) -> Bounds | None:
    """Those that a sort or an extreme gives, along a dimension of its input."""
    at = 2 if _name(node) == "topk" else 1
    dim = node.args[at] if len(node.args) > at else node.kwargs.get("dim", -1)
    shape = _value(node.args[0]).shape
    return (0, shape[dim] - 1) if shape and isinstance(dim, int) else None
