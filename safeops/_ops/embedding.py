"""embedding."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._faults.errors import SafeOpsError
from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._ops import arguments, kernels, linear, reductions
from safeops._ops.indexing import ROWS, Indexing
from safeops._ops.primitive import Grads, plain_apply
from safeops._ops.sparse import sparse_gradient
from safeops._ops.update import Update, apply_in_place
from safeops._torch_internals import are_plain, is_dtensor

# mypy: disable-error-code="override"

_EMBEDDING = Checks("embedding", "input", "weight")
_NAMES = ("weight", "input")


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding`, checking each id and each row that it looks up."""
    check = _EMBEDDING.under(on_fault, finite)
    is_plain = are_plain(weight, input)
    if not is_plain or weight.device != input.device:
        if getattr(input, "layout", None) == torch.jagged:
            jagged: Any = input
            options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
            values = embedding(jagged.values(), weight, *options, on_fault=on_fault, finite=finite)
            return torch.nested.nested_tensor_from_jagged(values, jagged.offsets(), jagged.lengths())
        if is_dtensor(weight) or is_dtensor(input):
            from safeops._ops import sharded  # importing DTensor takes a second

            return sharded.embedding(input, weight, padding_idx, max_norm, scale_grad_by_freq, sparse, check)
        arguments.require_tensors("embedding", _NAMES, weight, input)
    shape = weight.shape
    if len(shape) != 2:
        raise RuntimeError(f"embedding(): 'weight' must be 2-D, but has shape {list(shape)}")
    if input.dtype not in arguments.INDEX_DTYPES:
        raise arguments.index_dtype_error("embedding", "input", input)
    padding_row = -1 if padding_idx is None else wrap_padding_idx(padding_idx, shape[0])
    try:
        if max_norm is not None:
            # Shrinking turns an infinity into NaN, so if infinities are allowed the rows are checked afterwards.
            is_late = check.finite == "nan"
            renorm_(weight, input, max_norm, norm_type, check.named("input", None) if is_late else check)
            check = check.named(None, "weight" if is_late else None)
        # Primitive.__call__, unrolled: a lookup is often so small that each Python call shows.
        if not is_plain:
            return lookup.call_op(weight, input, padding_row, scale_grad_by_freq, sparse, ROWS, check)
        if weight.requires_grad and torch.is_grad_enabled():
            check = check.placed() if check.finite == "all" else check
            return _look_up_with_grad((shape, (padding_row, scale_grad_by_freq, sparse, ROWS, check)), weight, input)
        return kernels.look_up(weight, input, shape[1], check)
    except SafeOpsError as fault:  # short_traceback, without its call
        raise fault.with_traceback(None)


def wrap_padding_idx(padding_idx: int, rows: int) -> int:
    if padding_idx != 0 and not -rows <= padding_idx < rows:
        raise AssertionError(f"Padding_idx must be within num_embeddings, but is {padding_idx} for {rows} rows")
    return operator.index(padding_idx + rows if padding_idx < 0 else padding_idx)


def renorm_(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float, check: Check) -> None:
    """Shrinks the rows that are about to be looked up. It checks them first, before it writes any."""
    weight = weight.detach()
    rows = linear.gather(weight, ids, False, ROWS, check)
    rows = reductions.at_least_float32(rows) if rows.is_floating_point() else rows
    norms = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
    shrunk = (rows * (max_norm / (norms + 1e-7))).to(weight.dtype)
    # A repeated id writes the same row again. The rest get an index that writes nothing.
    targets = torch.where(norms.squeeze(-1) > max_norm, ids, -1)
    apply_in_place(weight, Update(targets, shrunk, "assign", 1, ROWS, check.silent()))


class Lookup(linear.Gather):
    """A Gather of rows, whose gradient is summed in float32 and in a fixed order."""

    name = "embedding"
    schema = "Tensor weight, Tensor ids, int padding_row, bool by_frequency, bool sparse"

    def backward(
        self,
        needed: Sequence[bool],
        grad: Tensor,
        shape: torch.Size,
        ids: Tensor,
        padding_row: int,
        by_frequency: bool,
        sparse: bool,
        indexing: Indexing,
        check: Check,
    ) -> Grads:
        if padding_row >= 0:
            indexing = indexing._replace(skipped=padding_row)
        return table_gradient(grad, ids, shape, by_frequency, sparse, indexing, check), None


def table_gradient(
    grad: Tensor, ids: Tensor, shape: torch.Size, by_frequency: bool, sparse: bool, indexing: Indexing, check: Check
) -> Tensor:
    if sparse and by_frequency:
        raise RuntimeError("embedding_backward: scale_grad_by_freq not supported with sparse gradients")
    if sparse:
        return sparse_gradient(grad, ids, shape, indexing, check)
    if not by_frequency:
        return linear.accumulate(grad, ids, shape, "ordered_sum", indexing, check)
    counts = reductions.term_counts(ids, shape, indexing, check)
    frequencies = linear.gather(counts, ids, False, indexing, check.silent())
    # Divided in float16, the terms of a frequent row would underflow.
    scaled = reductions.mean_of(reductions.at_least_float32(grad), frequencies)
    return linear.accumulate(scaled, ids, shape, "ordered_sum", indexing, check).to(grad.dtype)


def _forward(ctx: Any, state: tuple[Any, ...], weight: Tensor, ids: Tensor) -> Tensor:
    ctx.save_for_backward(ids)
    ctx.state = state
    return kernels.look_up(weight, ids, state[0][1], state[1][-1])


lookup = Lookup()
_look_up_with_grad = plain_apply(lookup, "embedding", _forward)
