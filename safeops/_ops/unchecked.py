"""Stock's call for each public op, which takes its place in an ONNX graph. Arguments are in the op's own order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_Op = Callable[..., Any]


def call_stock(name: str, *arguments: Any) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](*arguments)
    if method := _METHODS.get(name.removesuffix("_")):
        return method(getattr(arguments[0], name), *arguments[1:])
    raise NotImplementedError(
        f"torch.onnx.export cannot export safeops' {name.removeprefix('grouped_')}, because torch has no such op; "
        "write it with safeops.scatter_add or safeops.scatter_reduce"
    )


def _loss(function: _Op, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, *rest: Any) -> Any:
    return function(input, target, weight, None, ignore_index, None, *rest)


def _scatter(method: _Op, dim: int, index: Tensor, src: Tensor | None, value: Any, reduce: str | None) -> Any:
    return method(dim, index, value if src is None else src, **({"reduce": reduce} if reduce else {}))


_FUNCTIONS: dict[str, _Op] = {
    "check_finite": lambda *_: None,
    "check_range": lambda *_: None,
    "cross_entropy": functools.partial(_loss, F.cross_entropy),
    "embedding": F.embedding,
    "embedding_bag": F.embedding_bag,
    "nll_loss": functools.partial(_loss, F.nll_loss),
    "one_hot": F.one_hot,
}
# Each is given the first argument's method, in place or not.
_METHODS: dict[str, _Op] = {
    "gather": lambda method, dim, index, sparse_grad: method(dim, index),
    "index_add": lambda method, dim, index, source, alpha: method(dim, index, source, alpha=alpha),
    "index_copy": lambda method, *rest: method(*rest),
    "index_fill": lambda method, dim, index, tensor, value: method(dim, index, value if tensor is None else tensor),
    "index_put": lambda method, indices, slices, values, accumulate: method(tuple(indices), values, accumulate),
    "index_select": lambda method, *rest: method(*rest),
    "scatter": _scatter,
    "scatter_add": lambda method, *rest: method(*rest),
    "scatter_reduce": lambda method, *rest: method(*rest[:-1], include_self=rest[-1]),
    "take_along_dim": lambda method, *rest: method(*rest),
}
