"""The guard inside torch.compile, whose kernels do not pass through the dispatcher.

Both of its tracers call each aten op through Python, which eager code never does. While Dynamo traces, a node that
reaches a guarded op is marked with its call site, and the graph is tied to the guard's being on or off. While
AOTAutograd traces a marked node, checks go into the graph. So a graph that is compiled outside the guard, or
exported, is stock's own.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

from torch import Tensor

from safeops import _torch_internals
from safeops._compile import checks, reach
from safeops._compile.checks import GuardedOp, Mark
from safeops._faults import location
from safeops._native import library
from safeops._ops import schemas

_is_installed = False


class _Thread(threading.local):
    is_inserting = False


_thread = _Thread()


def install() -> None:
    """Takes up where an interrupted call stopped."""
    global _is_installed
    if _is_installed:
        return
    for described in library.guarded_overloads():
        if not described["is_for_sparse"]:  # Dynamo leaves those to eager code
            aten = schemas.op_named(described["name"])
            op = GuardedOp(aten, *(described[field] for field in GuardedOp._fields[1:]))
            _torch_internals.intercept_while_tracing(op.aten, functools.partial(_trace, op))
            if op.name in reach.REWRITTEN_BY_VMAP:
                _torch_internals.intercept_while_tracing(op.aten, functools.partial(_vmap, op), above_vmap=True)
            if op.name == "aten::_assert_async.msg":
                _torch_internals.on_traced_assert(functools.partial(_mark, op=op, tensors=[]))
    _torch_internals.forget_compiled_code()
    _is_installed = True


def _trace(op: GuardedOp, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if node := _torch_internals.node_that_dynamo_runs():
        _mark(node, op, checks.tensors_among(args, kwargs))
        return stock(*args, **kwargs)
    mark = _torch_internals.meta_of_traced_node().get(location.CALL_SITE_MARK)
    if (
        mark is None
        or _thread.is_inserting
        or not all(map(_torch_internals.is_ordinary, checks.tensors_among(args, kwargs)))
    ):
        return stock(*args, **kwargs)
    _thread.is_inserting = True
    try:
        return checks.insert(op, Mark(*mark), args, kwargs)
    finally:
        _thread.is_inserting = False


def _vmap(op: GuardedOp, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if library.guard_finite and _torch_internals.node_that_dynamo_runs() and not _torch_internals.is_dynamo_exporting():
        reach.warn_under_vmap(op, args[0])
    return stock(*args, **kwargs)


def _mark(node: Any, op: GuardedOp, tensors: list[Tensor]) -> None:
    if _torch_internals.is_dynamo_exporting() or getattr(node.target, "namespace", None) == "safeops":
        return
    _torch_internals.recompile_on_change(library, "guard_finite")
    if not library.guard_finite:
        return
    if not reach.may_mark(op, tensors):
        return
    checks.define_ops(op)  # a graph from the disk cache calls them too
    _key_the_disk_cache()
    if location.CALL_SITE_MARK not in node.meta:
        reach.warn_if_rewritten(node.target, op)
        node.meta[location.CALL_SITE_MARK] = (location.traced_location_as_json(), _torch_internals.in_traced_backward())


@functools.cache
def _key_the_disk_cache() -> None:
    """The cache knows a graph by its code alone, and would serve one with no checks, or with stale lines."""

    def marks(nodes: list[Any]) -> object:
        found = [
            (node.name, node.meta[location.CALL_SITE_MARK]) for node in nodes if location.CALL_SITE_MARK in node.meta
        ]
        return (checks.version(), library.guard_finite, found) if found else None

    _torch_internals.add_to_autograd_cache_key(marks)
