"""Gathers, scatters and subscripts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from safeops._guard.rule import Call, IndexArg, Rule
from safeops._native import library
from safeops._ops import gather, scatter, slices
from safeops._ops.aten import Indices, tensors_and_slices
from safeops._ops.dispatch import eager


def _along_dim(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> Iterable[IndexArg]:
    return [IndexArg("index", index, input, dim)]


def _along_dim_wrapping(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> Iterable[IndexArg]:
    return [IndexArg("index", index, input, dim, wraps=True)]


def _taken_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **_: object) -> Iterable[IndexArg]:
    return [IndexArg("indices", indices, input, dim, wraps=dim is not None)]


def _flat(input: Tensor, index: Tensor, *_: object, **__: object) -> Iterable[IndexArg]:
    return [IndexArg("index", index, input, None, wraps=True)]


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _with_dims(indices: Indices) -> Iterator[tuple[int, Tensor]]:
    """Each tensor, and the first dimension that it selects in."""
    dim = 0
    for index in indices:
        if index is not None:
            yield dim, index
        dim += index.dim() if index is not None and _is_mask(index) else 1


def _subscripts(input: Tensor, indices: Indices, *_: object, **__: object) -> Iterable[IndexArg]:
    placed = list(_with_dims(indices))
    uses = [IndexArg(f"indices[{dim}]", index, input, dim, True) for dim, index in placed if not _is_mask(index)]
    masks = [index for _, index in placed if _is_mask(index)]
    # A mask that selects nothing leaves a lone index beside it unread. Stock waits to count a mask too.
    if any(use.index.numel() == 1 for use in uses) and not all(mask.any() for mask in masks):
        return [use._replace(index=use.index.new_empty(0)) for use in uses]
    return uses


def _ours(
    function: Callable[..., Tensor],
    in_place: Callable[..., Tensor] | None = None,
    uses: Callable[..., Iterable[IndexArg]] = _along_dim,
) -> Rule:
    """For an op that safeops has under the same name, with the same arguments."""

    def stand_in(call: Call, *args: Any, **kwargs: Any) -> Tensor:
        return (in_place if in_place and call.is_in_place else function)(*args, **kwargs, finite=call.finite)

    name = function.__name__
    return Rule(name, (name, name + "_") if in_place else (name,), uses, stand_in)


def _index(call: Call, input: Tensor, indices: Indices) -> Tensor:
    return eager.index(input, *tensors_and_slices(indices), call.on_fault, call.finite)


def _index_put(
    call: Call, input: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, *_: bool
) -> Tensor:
    # Stock makes a tensor of the scalar in `x[i] = -inf`, and a scalar is no fault.
    is_scalar = not values.dim() and not values.requires_grad and not accumulate
    if is_scalar and not _subscripts(input, indices):
        stock = torch.ops.aten.index_put_ if call.is_in_place else torch.ops.aten.index_put
        return stock(input, indices, values)  # type: ignore[no-any-return]
    put = eager.index_put_ if call.is_in_place else eager.index_put
    finite = "off" if is_scalar else call.finite
    return put(input, *tensors_and_slices(indices), values, accumulate, call.on_fault, finite)


def _take(call: Call, input: Tensor, index: Tensor) -> Tensor:
    return eager.take(input, index, call.on_fault, call.finite)


def _put(call: Call, input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return (eager.put_ if call.is_in_place else eager.put)(input, index, source, accumulate, call.on_fault, call.finite)


def _index_reduce(call: Call, *args: Any, include_self: bool = True) -> Tensor:
    reduce = eager.index_reduce_ if call.is_in_place else eager.index_reduce
    return reduce(*args, include_self, call.on_fault, call.finite)


def _gather_sparse_backward(call: Call, input: Tensor, dim: int, index: Tensor, grad: Tensor) -> Tensor:
    IndexArg("index", index, input, dim).scan(call)
    return library.sparse_gather_gradient(input, dim, index, grad, call.check(None, "grad"))  # type: ignore[no-any-return]


RULES = (
    _ours(gather.gather),
    _ours(gather.index_select),
    _ours(gather.take_along_dim, uses=_taken_along_dim)._replace(stock_hides_faults=True),
    _ours(scatter.scatter, scatter.scatter_),
    _ours(scatter.scatter_add, scatter.scatter_add_),
    _ours(scatter.scatter_reduce, scatter.scatter_reduce_),
    _ours(slices.index_add, slices.index_add_),
    _ours(slices.index_copy, slices.index_copy_),
    _ours(slices.index_fill, slices.index_fill_, _along_dim_wrapping),
    Rule("index", ("index",), _subscripts, _index),
    Rule("index_put", ("index_put", "index_put_", "_index_put_impl_"), _subscripts, _index_put),
    Rule("take", ("take",), _flat, _take),
    Rule("put", ("put", "put_"), _flat, _put),
    Rule("index_reduce", ("index_reduce", "index_reduce_"), _along_dim, _index_reduce),
    Rule("gather", ("_gather_sparse_backward",), _along_dim, _gather_sparse_backward),
)
