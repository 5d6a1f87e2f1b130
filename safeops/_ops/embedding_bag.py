"""embedding_bag."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._faults.settings import Check, Checks, Finite, OnFault
from safeops._faults.tracebacks import short_traceback
from safeops._ops import arguments, kernels, reductions
from safeops._ops.embedding import renorm_, table_gradient, wrap_padding_idx
from safeops._ops.indexing import ROWS, Indexing, is_outside
from safeops._ops.linear import accumulate, gather
from safeops._ops.primitive import Grads, Primitive, batch_first, need_grad
from safeops._torch_internals import are_plain, in_forward_mode

# mypy: disable-error-code="override"

_EMBEDDING_BAG = Checks("embedding_bag", "input", "weight")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@short_traceback
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    on_fault: OnFault | None = None,
    finite: Finite | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag`, checking the offsets, each id, each row and each result."""
    options = (max_norm, norm_type, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset)
    return checked_bags(input, weight, offsets, *options, padding_idx, _EMBEDDING_BAG.under(on_fault, finite))


def checked_bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    mode: str,
    sparse: bool,
    scales: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    check: Check,
    reported_shape: Sequence[int] | None = None,
) -> Tensor:
    """`reported_shape` is the shape that `input` had before somebody flattened it. Only reports use it."""
    if isinstance(input, Tensor) and input.is_nested:
        jagged: Any = input
        input, offsets, include_last_offset = jagged.values().reshape(-1), jagged.offsets(), True
        scales = None if scales is None else scales.values().reshape(-1)
    names = ("weight", "input", "offsets", "per_sample_weights")
    arguments.require_tensors(check.op, names, weight, input, *[input if t is None else t for t in (offsets, scales)])
    _require_options(weight, mode, scale_grad_by_freq, sparse)
    if scales is not None:
        _require_scales(scales, input, weight, mode)
    if input.dim() == 2:
        include_last_offset = False
    input, offsets = _as_indices(input, _offsets(input, offsets, include_last_offset))
    if reported_shape is not None:
        input, scales = input.view(reported_shape), None if scales is None else scales.view(reported_shape)
    try:
        padding_row = -1 if padding_idx is None else wrap_padding_idx(padding_idx, weight.shape[0])
    except AssertionError as error:
        raise RuntimeError(f"embedding_bag(): {error}") from None

    indexing, unscaled = Indexing(0, 0, padding_row), weight.new_empty(0)

    def maxima(check: Check) -> Tensor:
        return _bag(
            weight.detach(), input, offsets, unscaled, "max", False, include_last_offset, False, False, indexing, check
        )

    if max_norm is not None:
        maxima(check)  # checks the arguments before any row is rewritten, and cannot overflow
        renorm_(weight, input, max_norm, norm_type, check.silent())
        check = check.named(None, "weight")
    if mode != "max":
        options = (mode, scales is not None, include_last_offset, scale_grad_by_freq, sparse)
        return _bag(weight, input, offsets, unscaled if scales is None else scales, *options, indexing, check)
    result = maxima(check)
    if are_plain(weight, input) and not need_grad((weight,)):
        return result
    return _as_a_gather(result, weight, input.reshape(-1), offsets, padding_row, check.silent())


def _as_a_gather(maxima: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, padding_row: int, check: Check) -> Tensor:
    """The same values, gathered from the first row that holds each: that row takes the gradient."""
    ids, offsets = ids.to(table.device), offsets.to(table.device)  # a meta table takes real ids
    bags = _bag_numbers(ids, offsets, table.shape[0], padding_row)
    places = reductions.first_winners(gather(table.detach(), ids, False, ROWS, check), bags, maxima, ROWS, check)
    rows = gather(torch.cat([ids.long(), ids.new_full((1,), -1, dtype=torch.int64)]), places, False, ROWS, check)
    return torch.where(maxima.isnan(), maxima, gather(table, rows, False, Indexing(0), check))


def _bag_numbers(ids: Tensor, offsets: Tensor, rows: int, padding_row: int) -> Tensor:
    """Each id's bag, or a number out of range if it is in none."""
    places = torch.arange(ids.numel(), device=ids.device)
    numbers = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
    return numbers.masked_fill(is_outside(ids, rows) | (ids.long() == padding_row), -1)


def _require_options(weight: Tensor, mode: str, by_frequency: bool, sparse: bool) -> None:
    if weight.dim() != 2:
        raise ValueError(f"embedding_bag(): weight has to be a 2D Tensor, but has shape {list(weight.shape)}")
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"embedding_bag(): mode has to be one of sum, mean or max, but is {mode!r}")
    if mode == "max" and (by_frequency or sparse):
        raise ValueError("embedding_bag(): max mode does not support scale_grad_by_freq or sparse")
    if weight.dtype not in _FLOATS:
        raise RuntimeError(f"embedding_bag(): weight must be floating point, but is {weight.dtype}")


def _require_scales(scales: Tensor, input: Tensor, weight: Tensor, mode: str) -> None:
    if scales.shape != input.shape:
        raise ValueError(
            f"embedding_bag(): per_sample_weights {list(scales.shape)} must have the same shape as the input "
            f"{list(input.shape)}"
        )
    if mode != "sum":
        raise NotImplementedError(f"embedding_bag(): per_sample_weights is only supported for mode='sum', not {mode!r}")
    if scales.dtype != weight.dtype:
        raise RuntimeError(f"embedding_bag(): per_sample_weights is {scales.dtype}, but weight is {weight.dtype}")


def _offsets(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    if input.dim() == 2:
        if offsets is not None:
            raise ValueError("embedding_bag(): if input is 2D, then offsets has to be None: each row is a bag")
        return torch.arange(0, input.numel(), input.shape[1], device=input.device)
    if input.dim() != 1:
        raise ValueError(f"embedding_bag(): input has to be 1D or 2D Tensor, but has shape {list(input.shape)}")
    if offsets is None or offsets.dim() != 1:
        raise ValueError("embedding_bag(): offsets has to be a 1D Tensor when input is 1D")
    if include_last_offset and not offsets.numel():
        raise RuntimeError("embedding_bag(): with include_last_offset, the number of offsets should be at least 1")
    return offsets


def _as_indices(input: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Stock promotes the two to one dtype, so either may be narrow if the other is not."""
    if torch.promote_types(input.dtype, offsets.dtype) not in arguments.INDEX_DTYPES:
        raise RuntimeError(
            f"embedding_bag(): Expected int32 or int64 input and offsets, but got {input.dtype} and {offsets.dtype}"
        )
    input, offsets = (t if t.dtype in arguments.INDEX_DTYPES else t.int() for t in (input, offsets))
    return input, offsets


class _Call(NamedTuple):
    """What the derivatives work from."""

    shape: torch.Size  # of the table
    ids: Tensor
    offsets: Tensor
    scales: Tensor
    table: Tensor  # only if `scales` has a derivative
    mode: str
    is_scaled: bool
    include_last_offset: bool
    by_frequency: bool
    sparse: bool
    indexing: Indexing
    check: Check

    @property
    def out_shape(self) -> tuple[int, int]:
        return self.offsets.numel() - self.include_last_offset, self.shape[1]

    def bag_numbers(self) -> Tensor:
        numbers = _bag_numbers(self.ids.reshape(-1), self.offsets, self.shape[0], self.indexing.skipped)
        return numbers.masked_fill(numbers >= self.out_shape[0], -1)

    def rows_of(self, table: Tensor, bags: Tensor) -> Tensor:
        """Zeros for an id that is in no bag, whatever its row holds."""
        return gather(table, self.ids.reshape(-1).masked_fill(bags < 0, -1), False, ROWS, self.check.silent())

    def weighted(self, rows: Tensor, bags: Tensor) -> Tensor:
        """`rows`, one for each id, times the derivative of its bag by it."""
        if self.mode == "sum":
            return rows * self.scales.reshape(-1).masked_fill(bags < 0, 0)[:, None] if self.is_scaled else rows
        sizes = reductions.term_counts(bags, self.out_shape, ROWS, self.check)
        return reductions.mean_of(rows, gather(sizes, bags, False, ROWS, self.check.silent()))


class Bag(Primitive):
    """Differentiable as a sum or a mean. A maximum is given a table with no gradient."""

    name = "embedding_bag"
    schema = (
        "Tensor table, Tensor ids, Tensor offsets, Tensor scales, str mode, bool is_scaled, bool include_last_offset, "
        "bool by_frequency, bool sparse"
    )

    def saved(self, tensors: Sequence[Tensor], output: Tensor) -> Sequence[Tensor]:
        table, ids, offsets, scales = tensors
        return ids, offsets, scales, table if scales.requires_grad or in_forward_mode() else ids

    def compute(
        self, table: Tensor, ids: Tensor, offsets: Tensor, scales: Tensor, mode: str, is_scaled: bool, *rest: Any
    ) -> Tensor:
        include_last_offset, _, _, indexing, check = rest
        has_columns = table.shape[1] > 0
        if not has_columns:  # the kernel checks as it goes along a row, so it needs one
            table = table.new_zeros(table.shape[0], 1)
        elif table.stride(1) == 0 and table.shape[1] > 1:
            table = table.clone(memory_format=torch.contiguous_format)  # with no rows, contiguous() changes nothing
        out = kernels.new_output(table, (offsets.numel() - include_last_offset, table.shape[1]))
        factors = scales.contiguous() if is_scaled else None
        kernels.bag_into(out, table, ids, offsets.contiguous(), factors, mode, indexing.skipped, check)
        return out if has_columns else out.new_empty(len(out), 0)

    def fake(self, table: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        include_last_offset = rest[3]
        return table.new_empty(offsets.numel() - include_last_offset, table.shape[1])

    def backward(self, needed: Sequence[bool], grad: Tensor, shape: torch.Size, *args: Any) -> Grads:
        call = _Call(shape, *args)
        bags = call.bag_numbers()
        rows = gather(grad, bags, False, ROWS, call.check)
        grad_table = grad_scales = None
        if needed[0]:
            terms, ids = call.weighted(rows, bags), call.ids.reshape(-1)
            grad_table = table_gradient(terms, ids, shape, call.by_frequency, call.sparse, call.indexing, call.check)
        if needed[3] and call.is_scaled:
            grad_scales = (rows * call.rows_of(call.table, bags)).sum(-1).view(call.scales.shape)
        return grad_table, None, None, grad_scales

    def jvp(self, tangents: Sequence[Tensor], shape: torch.Size, *args: Any) -> Tensor:
        call = _Call(shape, *args)
        bags = call.bag_numbers()
        terms = call.weighted(call.rows_of(tangents[0], bags), bags)
        if call.is_scaled:
            terms = terms + call.rows_of(call.table, bags) * tangents[3].reshape(-1, 1)
        return accumulate(terms, bags, call.out_shape, "ordered_sum", ROWS, call.check)

    def vmap(self, size: int, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        """A loop, as in stock."""
        samples = zip(*[batch_first(tensor, dim, size) for tensor, dim in zip(args, dims, strict=False)], strict=True)
        return torch.stack([self(*sample, *args[self.tensor_count :]) for sample in samples]), 0


_bag = Bag()
