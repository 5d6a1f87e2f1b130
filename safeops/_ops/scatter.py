"""scatter, scatter_add and scatter_reduce, each out of place, in place and with `out=`; and one_hot."""

from __future__ import annotations

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._faults.tracebacks import short_traceback
from safeops._ops import arguments, destination, kernels, linear, reductions
from safeops._ops.indexing import ADDED, BY_ELEMENT, Indexing, at_least_1d
from safeops._ops.update import Update, apply, apply_in_place

_SCATTER = Checks("scatter", "index", "src")
_SCATTER_ADD = Checks("scatter_add", "index", "src")
_SCATTER_REDUCE = Checks("scatter_reduce", "index", "src")
_ONE_HOT = Checks("one_hot", "input", None)
_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "product", "amax": "max", "max": "max", "amin": "min", "min": "min"}
_LEGACY_REDUCTIONS = {None: "assign", "add": "sum", "multiply": "product"}


@short_traceback
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | complex | None = None,
    *,
    value: Tensor | complex | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.scatter`, checking each index and each element of `src` that it writes."""
    return apply(input, _scatter(input, dim, index, src, value, reduce, _SCATTER.under(on_fault, finite)), out)


@short_traceback
def scatter_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | complex | None = None,
    *,
    value: Tensor | complex | None = None,
    reduce: str | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`input.scatter_`. A fault that is raised on the spot leaves `input` unchanged."""
    return apply_in_place(input, _scatter(input, dim, index, src, value, reduce, _SCATTER.under(on_fault, finite)))


@short_traceback
def scatter_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    *,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.scatter_add`, checking each index, each addend and each sum."""
    check = _SCATTER_ADD.under(on_fault, finite)
    arguments.require_tensors("scatter_add", ("input", "index", "src"), input, index, src)
    if input.dtype != src.dtype and out is None:
        input, src = arguments.promote_under_autocast("cuda", input, src)
    return apply(input, _by_element(input, dim, index, src, "sum", check), out)


@short_traceback
def scatter_add_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`input.scatter_add_`. A fault that is raised on the spot leaves `input` unchanged, an overflow aside."""
    check = _SCATTER_ADD.under(on_fault, finite)
    arguments.require_tensors("scatter_add", ("input", "index", "src"), input, index, src)
    return apply_in_place(input, _by_element(input, dim, index, src, "sum", check))


@short_traceback
def scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    out: Tensor | None = None,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.scatter_reduce`, checking each index, each term and each result."""
    update = reduction(input, dim, index, src, reduce, _SCATTER_REDUCE.under(on_fault, finite))
    if include_self and reduce != "mean":
        return apply(input, update, out)
    if out is None:
        return reduced_with_counts(input, update, reduce == "mean", include_self)
    destination.prepare_out(update.check.op, out, input.shape, input, index, src)
    return out.copy_(reduced_with_counts(input, update, reduce == "mean", include_self))


@short_traceback
def scatter_reduce_(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`input.scatter_reduce_`. A fault that is raised on the spot leaves `input` unchanged, an overflow aside."""
    update = reduction(input, dim, index, src, reduce, _SCATTER_REDUCE.under(on_fault, finite))
    if include_self and reduce != "mean":
        return apply_in_place(input, update)
    result = reduced_with_counts(
        input if update.action.endswith("sum") else input.clone(), update, reduce == "mean", include_self
    )
    return destination.overwrite(update.check.op, input, result, index, src)


@short_traceback
def one_hot(
    input: Tensor, num_classes: int = -1, *, on_fault: OnFault | None = None, finite: Finite | None = None
) -> Tensor:
    """`torch.nn.functional.one_hot`, checking each class. Past a fault, a bad one gives a row of zeros."""
    check = _ONE_HOT.under(on_fault, finite)
    arguments.require_tensors("one_hot", ("input",), input)
    if input.dtype != torch.int64:
        raise RuntimeError(f"one_hot is only applicable to index tensor of type LongTensor, but got {input.dtype}")
    if num_classes <= 0 and not input.numel():
        raise RuntimeError("one_hot(): Can not infer total number of classes from empty tensor")
    if num_classes < -1:
        raise RuntimeError(f"one_hot(): num_classes must be positive, or -1 to infer it, but is {num_classes}")
    shape = (*input.shape, arguments.size_from(input) if num_classes == -1 else num_classes)
    index, indexing = input.unsqueeze(-1), Indexing(input.dim(), index_axes=ADDED)
    return linear.accumulate(index.new_ones(()).expand(index.shape), index, shape, "assign", indexing, check)


def reduction(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, check: Check) -> Update:
    arguments.require_tensors(check.op, ("input", "index", "src"), input, index, src)
    if reduce not in _REDUCTIONS:
        raise RuntimeError(
            f"scatter_reduce(): reduce argument must be either sum, prod, mean, amax or amin, got {reduce}"
        )
    action = reductions.sum_for_mean(input.dtype) if reduce == "mean" else _REDUCTIONS[reduce]
    if (input.is_complex() and action in ("max", "min")) or (input.dtype == torch.bool and reduce == "mean"):
        raise NotImplementedError(f"scatter_reduce(): {reduce} is not implemented for {input.dtype}")
    return _by_element(input, dim, index, src, action, check)


def reduced_with_counts(input: Tensor, update: Update, is_mean: bool, include_self: bool) -> Tensor:
    index, source, action, _, indexing, check = update.fitted()
    table = at_least_1d(input)[0]
    if not action.endswith("sum"):
        result = reductions.combine(table, index, source, action, include_self, indexing, check)
    else:
        counts = reductions.term_counts(index, table.shape, indexing, check)
        result = apply(table if include_self else table.masked_fill(counts > 0, 0), update, None)
        if is_mean:
            result = reductions.mean_of(result, counts + 1 if include_self else counts)
    return result if input.dim() else result.view(()).clone()


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: object, value: object, reduce: str | None, check: Check
) -> Update:
    if (src is None) == (value is None):
        raise TypeError("scatter() takes exactly one of 'src' and 'value'")
    if reduce not in _LEGACY_REDUCTIONS:
        raise RuntimeError(f"scatter(): reduce argument must be either add or multiply, but got {reduce!r}")
    if isinstance(src, Tensor):
        arguments.require_tensors("scatter", ("input", "index", "src"), input, index, src)
        return _by_element(input, dim, index, src, _LEGACY_REDUCTIONS[reduce], check)
    arguments.require_tensors("scatter", ("input", "index"), input, index)
    scalar = arguments.as_scalar("scatter", "value", value if src is None else src)
    filled = kernels.scalar_tensor(scalar, input.dtype, input.device).expand(index.shape)
    if reduce is None or not abs(scalar) < float("inf"):  # the scalar itself is no fault, but an overflow is
        check = check.named("index", None)
    return _by_element(input, dim, index, filled, _LEGACY_REDUCTIONS[reduce], check)


def _by_element(input: Tensor, dim: int, index: Tensor, src: Tensor, action: str, check: Check) -> Update:
    op = check.op
    dim = arguments.wrap_dim(op, dim, input.dim())
    if src.dtype != input.dtype:
        raise RuntimeError(
            f"{op}(): Expected self.dtype to be equal to src.dtype, but got {input.dtype} and {src.dtype}"
        )
    error = arguments.element_index_error(op, index, "self", input, dim)
    if error is None:
        error = arguments.element_index_error(op, index, "src", src, None)
    if error is not None:
        if index.numel():
            raise error
        index = index.new_empty([0] * (input.dim() or 1), dtype=torch.int64)
        src = src.reshape(-1)[:0].view(index.shape)
    index, index_axes = at_least_1d(index)
    src, src_axes = at_least_1d(src)
    indexing = Indexing(dim, BY_ELEMENT, -1, index_axes, "" if input.dim() else ADDED, src_axes)
    return Update(index, src, action, 1, indexing, check)
