"""Gathers, scatters and subscripts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from safeops._guard.rule import Call, Rule, Use
from safeops._ops import arguments, destination, gather, index_put, linear, scatter, slices, subscripts
from safeops._ops.indexing import ADDED, OWN, Indexing, at_least_1d
from safeops._ops.sparse import sparse_gradient
from safeops._ops.update import Update, apply, apply_in_place


def _along_dim(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> Iterable[Use]:
    return [Use("index", index, input, dim)]


def _along_dim_wrapping(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> Iterable[Use]:
    return [Use("index", index, input, dim, wraps=True)]


def _taken_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **_: object) -> Iterable[Use]:
    return [Use("indices", indices, input, dim, wraps=dim is not None)]


def _flat(input: Tensor, index: Tensor, *_: object, **__: object) -> Iterable[Use]:
    return [Use("index", index, input, None, wraps=True)]


def _subscripts(input: Tensor, indices: subscripts.Indices, *_: object, **__: object) -> Iterable[Use]:
    placed = list(subscripts.with_dims(indices))
    uses = [Use(f"indices[{dim}]", index, input, dim, True) for dim, index in placed if not subscripts.is_mask(index)]
    masks = [index for _, index in placed if subscripts.is_mask(index)]
    # A mask that selects nothing leaves a lone index beside it unread. Stock waits to count a mask too.
    if any(use.index.numel() == 1 for use in uses) and not all(mask.any() for mask in masks):
        return [use._replace(index=use.index.new_empty(0)) for use in uses]
    return uses


def _ours(
    function: Callable[..., Tensor],
    in_place: Callable[..., Tensor] | None = None,
    uses: Callable[..., Iterable[Use]] = _along_dim,
) -> Rule:
    """For an op that safeops has under the same name, with the same arguments."""

    def stand_in(call: Call, *args: Any, **kwargs: Any) -> Tensor:
        return (in_place if in_place and call.is_in_place else function)(*args, **kwargs, finite=call.finite)

    name = function.__name__
    return Rule(name, (name, name + "_") if in_place else (name,), uses, stand_in)


def _index(call: Call, input: Tensor, indices: subscripts.Indices) -> Tensor:
    return gather.index(input, indices, call.check(None, "input"))


def _index_put(
    call: Call, input: Tensor, indices: subscripts.Indices, values: Tensor, accumulate: bool = False, *_: bool
) -> Tensor:
    # Stock makes a tensor of the scalar in `x[i] = -inf`, and a scalar is no fault.
    is_scalar = not values.dim() and not values.requires_grad and not accumulate
    if is_scalar and not _subscripts(input, indices):
        stock = torch.ops.aten.index_put_ if call.is_in_place else torch.ops.aten.index_put
        return stock(input, indices, values)  # type: ignore[no-any-return]
    check = call.check(None, None if is_scalar else "values")
    return index_put.put(input, indices, values, accumulate, call.is_in_place, check)


def _flat_indexing(input: Tensor, index: Tensor) -> Indexing:
    arguments.require_tensors("take", ("input", "index"), input, index)
    if index.dtype != arguments.INDEX_DTYPES[0]:
        raise arguments.index_dtype_error("take", "index", index)
    return Indexing(0, 0, table_axes=at_least_1d(input)[1], wraps=True, span=input.dim() or 1)


def _take(call: Call, input: Tensor, index: Tensor) -> Tensor:
    indexing = _flat_indexing(input, index)
    return linear.gather(at_least_1d(input)[0], index, False, indexing, call.check("index", "input"))


def _put(call: Call, input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    indexing, check = _flat_indexing(input, index), call.check("index", "source")
    if source.dtype != input.dtype:
        raise RuntimeError("put(): expected self and source to have the same dtype")
    action = "sum" if accumulate else "assign"
    if source.shape != index.shape and call.finite != "off":  # the report must use the shape that each was passed in
        zeros = source.new_zeros(()).expand(index.shape)
        apply(input.detach(), Update(index, zeros, action, 1, indexing, check.named("index", None)), None)
        index, check = index.reshape(source.shape), check.named(None, "source")
    update = Update(index, source.reshape(index.shape), action, 1, indexing, check)
    return apply_in_place(input, update) if call.is_in_place else apply(input, update, None)


def _index_reduce(
    call: Call, input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    dim, terms = arguments.wrap_dim(call.op, dim, input.dim()), at_least_1d(source)[0]
    arguments.require_vector_index(call.op, index)
    shape = Indexing(dim, 0).dense_shape(input.shape or (1,), (index.numel(),))
    if list(terms.shape) != shape or reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError("index_reduce(): source does not fit, or reduce is unknown")
    after = terms.dim() - dim - 1
    expanded = index.reshape(-1, *[1] * after).expand(shape) if source.dim() else index.reshape(())
    update = scatter.reduction(input, dim, expanded, source, reduce, call.check("index", "source"))
    axes = ADDED * dim + (OWN if index.dim() else ADDED) + ADDED * after
    update = update._replace(indexing=update.indexing._replace(index_axes=axes))
    table = input.clone() if call.is_in_place else input  # which backward may save
    result = scatter.reduced_with_counts(table, update, reduce == "mean", include_self)
    return destination.overwrite(call.op, input, result, index, source) if call.is_in_place else result


def _gather_sparse_backward(call: Call, input: Tensor, dim: int, index: Tensor, grad: Tensor) -> Tensor:
    indexing = Indexing(arguments.wrap_dim(call.op, dim, input.dim()))
    Use("index", index, input, dim).scan(call)
    return sparse_gradient(grad, index, input.shape, indexing, call.check(None, "grad"))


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
