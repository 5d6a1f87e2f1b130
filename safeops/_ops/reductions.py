"""Scatters that are not a plain sum: products, extremes, and the counts that means need."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops._faults.settings import Check
from safeops._ops import kernels
from safeops._ops.indexing import BY_ELEMENT, ROWS, Indexing, is_outside
from safeops._ops.linear import accumulate, gather
from safeops._ops.primitive import Grads, Primitive
from safeops._torch_internals import are_plain

# mypy: disable-error-code="override"


def term_counts(index: Tensor, shape: Sequence[int], indexing: Indexing, check: Check) -> Tensor:
    """How many terms reach each element of a table of `shape`, as int64. It broadcasts to that shape."""
    return _scatter_ones(index, shape, torch.int64, "sum", indexing, check)


def is_reached(index: Tensor, shape: Sequence[int], indexing: Indexing, check: Check) -> Tensor:
    """`term_counts(...) > 0`, at less cost."""
    return _scatter_ones(index, shape, torch.bool, "assign", indexing, check)


def _scatter_ones(
    index: Tensor, shape: Sequence[int], dtype: torch.dtype, action: str, indexing: Indexing, check: Check
) -> Tensor:
    small = list(shape)
    for axis in range(len(shape)):
        if indexing.batch_dims != BY_ELEMENT:
            small[axis] = shape[axis] if axis == indexing.dim or axis < indexing.batch_dims else 1
        elif axis != indexing.dim and index.stride(axis) == 0 and 0 < index.shape[axis] == shape[axis]:
            index, small[axis] = index.narrow(axis, 0, 1), 1
    ones = index.new_ones((), dtype=dtype).expand(indexing.dense_shape(small, index.shape))
    return accumulate(ones, index, small, action, indexing, check.silent())


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def sum_for_mean(dtype: torch.dtype) -> str:
    """Atomics in 16 bits stop adding early, and the count does not: the mean would shrink with it."""
    return "ordered_sum" if dtype in (torch.float16, torch.bfloat16) else "sum"


def mean_of(sums: Tensor, counts: Tensor) -> Tensor:
    counts = counts.clamp(min=1)
    if sums.is_floating_point() or sums.is_complex():
        return (at_least_float32(sums) / counts).to(sums.dtype)  # float16 cannot hold a large count
    return sums.div(counts, rounding_mode="floor").to(sums.dtype)


def identity(action: str, dtype: torch.dtype) -> float:
    if action == "product":
        return 1
    if dtype == torch.bool:
        return action == "min"
    if dtype.is_floating_point:
        return float("inf" if action == "min" else "-inf")
    return torch.iinfo(dtype).max if action == "min" else torch.iinfo(dtype).min


def first_winners(source: Tensor, index: Tensor, extremes: Tensor, indexing: Indexing, check: Check) -> Tensor:
    """Where along `dim` the first term that equals each extreme is; the length of `dim` if none does."""
    length = source.shape[indexing.dim]
    dtype = torch.int32 if length < 2**31 else torch.int64
    places = torch.arange(length, dtype=dtype, device=source.device).view(-1, *[1] * (source.dim() - indexing.dim - 1))
    candidates = torch.where(
        source == gather(extremes.detach(), index, False, indexing, check.silent()), places, length
    )
    none = torch.full_like(extremes, length, dtype=dtype)
    return combine(none, index, candidates, "min", True, indexing, check.silent()).long()


class Combine(Primitive):
    """A copy of `base`, with `source` multiplied into it, or with the larger or smaller kept."""

    name = "combine"
    schema = "Tensor base, Tensor index, Tensor source, str action, bool include_self"

    def saved(self, tensors: Sequence[Tensor], output: Tensor) -> Sequence[Tensor]:
        return (*tensors, output)

    def compute(
        self,
        base: Tensor,
        index: Tensor,
        source: Tensor,
        action: str,
        include_self: bool,
        indexing: Indexing,
        check: Check,
    ) -> Tensor:
        out = kernels.new_output(base, base.shape)
        if include_self:
            out.copy_(base)
        else:
            _start_afresh(out, base, is_reached(index, base.shape, indexing, check), action, indexing, check)
        return kernels.scatter_into(out, source, index, action, indexing, check)

    def fake(self, base: Tensor, *_: object) -> Tensor:
        return base.new_empty(base.shape)

    def backward(
        self,
        needed: Sequence[bool],
        grad: Tensor,
        shape: torch.Size,
        base: Tensor,
        index: Tensor,
        source: Tensor,
        result: Tensor,
        action: str,
        include_self: bool,
        indexing: Indexing,
        check: Check,
    ) -> Grads:
        if action != "product" and _suits_shares_in_place(grad, source, result, check):
            return _shares_in_place(needed, grad, base, index, source, result, include_self, indexing, check)
        # As in stock, a base that ties takes a share of the gradient even when it was left out.
        by_base, by_source = _partials(
            base, index, source, result, action, include_self, True, indexing, check.silent()
        )
        grad_source = gather(grad, index, False, indexing, check) * by_source.conj() if needed[2] else None
        return grad * by_base.conj() if needed[0] else None, None, grad_source

    def jvp(
        self,
        tangents: Sequence[Tensor],
        shape: torch.Size,
        base: Tensor,
        index: Tensor,
        source: Tensor,
        result: Tensor,
        action: str,
        include_self: bool,
        indexing: Indexing,
        check: Check,
    ) -> Tensor:
        by_base, by_source = _partials(base, index, source, result, action, include_self, False, indexing, check)
        return tangents[0] * by_base + accumulate(tangents[2] * by_source, index, shape, "sum", indexing, check)


def _start_afresh(out: Tensor, base: Tensor, reached: Tensor, action: str, indexing: Indexing, check: Check) -> None:
    """Fills `out` with the identity where it is reached, and with `base` elsewhere."""
    start = identity(action, base.dtype)
    if indexing.dim == 0 and 1 < reached.numel() == len(base) < base.numel() // 4:
        # Whole rows: stock's elementwise selects are several times slower than moving them.
        rows = torch.arange(len(base), device=base.device).masked_fill_(reached.view(-1), -1)
        kernels.scatter_into(out.fill_(start), base, rows, "assign", ROWS, check.silent())
    else:
        out.copy_(base).masked_fill_(reached, start)


def _suits_shares_in_place(grad: Tensor, source: Tensor, result: Tensor, check: Check) -> bool:
    if torch.is_grad_enabled() or not are_plain(grad, source) or source.dtype == torch.float16:  # which cannot count
        return False
    # A NaN result makes its shares NaN, which a check would take for a bad gradient.
    return check.value_name is None or (result.is_cpu and not result.sum().isnan())


def _shares_in_place(
    needed: Sequence[bool],
    grad: Tensor,
    base: Tensor,
    index: Tensor,
    source: Tensor,
    result: Tensor,
    include_self: bool,
    indexing: Indexing,
    check: Check,
) -> Grads:
    """The gradient of an extreme, as `_partials` gives it, with two tensors of the source's size and not eight."""
    silent = check.silent()
    wins = gather(result, index, False, indexing, silent).eq_(source)
    base_wins = result.clone().eq_(base)
    winners = kernels.scatter_into(base_wins.clone(), wins, index, "ordered_sum", indexing, silent)
    # Clamped to [1, 1], the result is 1, or NaN if it is NaN.
    shares = grad / winners.clamp_(min=1).mul_(result.clamp(1, 1))
    grad_base = grad_source = None
    if needed[2]:
        grad_source = gather(shares, index, False, indexing, check).mul_(wins)
    if needed[0]:
        grad_base = shares * base_wins
        if not include_self:
            grad_base.masked_fill_(is_reached(index, base.shape, indexing, check), 0)
    return grad_base, None, grad_source


def _partials(
    base: Tensor,
    index: Tensor,
    source: Tensor,
    result: Tensor,
    action: str,
    include_self: bool,
    base_always_ties: bool,
    indexing: Indexing,
    check: Check,
) -> tuple[Tensor, Tensor]:
    """The derivative of the result by each element of `base`, and by each of `source`."""

    def spread(table: Tensor) -> Tensor:
        return gather(table, index, False, indexing, check)

    def total(of_base: Tensor, of_source: Tensor) -> Tensor:
        return of_base + accumulate(of_source, index, base.shape, "sum", indexing, check)

    is_left_out = None if include_self else is_reached(index, base.shape, indexing, check)
    if action == "product":
        base = base if is_left_out is None else base.masked_fill(is_left_out, 1)
        zeros = total((base == 0).int(), (source == 0).int())
        divisors = base.masked_fill(base == 0, 1), source.masked_fill(source == 0, 1)
        of_nonzeros = combine(divisors[0], index, divisors[1], action, True, indexing, check)
        # Always 0, but through it the product of a zero's fellow terms depends on a second zero.
        of_zeros = total(base * (base == 0), source * (source == 0))

        def others(term: Tensor, divisor: Tensor, *tables: Tensor) -> Tensor:
            product, count, nonzeros, zero_sum = tables
            beside_a_zero = nonzeros * torch.where(count == 2, zero_sum - term, (count == 1).to(term.dtype))
            return torch.where(term == 0, beside_a_zero, product / divisor)

        tables = (result, zeros, of_nonzeros, of_zeros)
        by_base = others(base, divisors[0], *tables)
        # A term with a bad index must get no gradient, even if it is NaN.
        is_bad = is_outside(index, base.shape[indexing.dim])
        by_source = others(source, divisors[1], *[spread(table) for table in tables]).masked_fill(is_bad, 0)
    else:
        base_wins, source_wins = base == result, source == spread(result.detach())
        if is_left_out is not None and not base_always_ties:
            base_wins = base_wins & ~is_left_out
        winners = total(base_wins.int(), source_wins.int()).clamp(min=1)
        shares = (1 / winners.to(torch.promote_types(base.dtype, torch.float32))).masked_fill(result.isnan(), torch.nan)
        by_base, by_source = base_wins * shares.to(base.dtype), source_wins * spread(shares.to(base.dtype))
    return by_base if is_left_out is None else by_base.masked_fill(is_left_out, 0), by_source


combine = Combine()
