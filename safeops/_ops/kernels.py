"""The raw ops, with their outputs and their arguments in order. For real tensors only."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from safeops import _native
from safeops._faults import ledger
from safeops._faults.channel import Explainer, channel
from safeops._faults.settings import Check
from safeops._ops import explain
from safeops._ops.indexing import ROWS, Indexing
from safeops._ops.launch import launch

_C = _native.library  # for its constants
_ACTIONS: dict[str, int] = {
    "scan": _C.SCAN,
    "assign": _C.ASSIGN,
    "sum": _C.SUM,
    "ordered_sum": _C.SUM | _C.ORDERED,  # in float32 or wider, and the same in every run
    "product": _C.PRODUCT,
    "max": _C.MAX,
    "min": _C.MIN,
}
_BAG_MODES: dict[str, int] = {"sum": _C.SUM, "mean": _C.SUM | _C.MEAN, "max": _C.MAX}
_EVERY_CHECK: int = _C.REPORTS_INDICES | _C.REJECTS_NAN | _C.REJECTS_INFINITY
_HUGE_PAGE_THRESHOLD = 4 << 20  # two huge pages, so that at least one fits


def new_output(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Allocated here and not in C++, so that running out of memory raises torch's own error."""
    out = like.new_empty(*shape) if shape else like.new_empty(())  # unpacked, it parses faster
    if out.nbytes >= _HUGE_PAGE_THRESHOLD and out.is_cpu:
        _native.library.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def scalar_tensor(value: complex, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Converts as stock does, and so refuses a value that overflows the dtype."""
    # With one element, fill would skip that refusal for some dtypes.
    return torch.full((2,), value, dtype=dtype, device=device)[0]


def gather_into(out: Tensor, table: Tensor, index: Tensor, indexing: Indexing, check: Check) -> Tensor:
    flat = table if indexing.span == 1 else table.flatten(indexing.dim, indexing.dim + indexing.span - 1)
    args = (out, flat, index, indexing.dim, indexing.batch_dims, indexing.skipped)
    flags = _C.WRAPS if indexing.wraps else 0
    launch(_native.gather_into, args, flags, check, lambda: _move(table, index, indexing, check, reads_table=True))
    return out


def look_up(table: Tensor, ids: Tensor, width: int, check: Check) -> Tensor:
    """A gather of rows. It is often so small that each Python call shows, so the usual case goes straight in."""
    out = new_output(table, (*ids.shape, width))
    if check.on_fault == "raise" and check.finite == "auto" and check.index_name and not ledger.collectors:
        if channel.is_used:
            channel.poll()
        if not _native.gather_into(out, table, ids, 0, 0, -1, _EVERY_CHECK, 0):
            return out
    return gather_into(out, table, ids, ROWS, check)  # again, if it faulted or is being captured


def scatter_into(
    table: Tensor,
    source: Tensor,
    index: Tensor,
    action: str,
    indexing: Indexing,
    check: Check,
    *,
    alpha: complex = 1,
    is_users: bool = False,
) -> Tensor:
    """`is_users` says that the table outlives a raised fault, and so must be left as it was."""
    flags = _ACTIONS[action] | (_C.WRAPS if indexing.wraps else 0) | (_C.SCANS_FIRST if is_users else 0)
    if torch.are_deterministic_algorithms_enabled():
        flags |= _C.ORDERED
    flat = table if indexing.span == 1 else table.flatten(indexing.dim, indexing.dim + indexing.span - 1)
    factor = None if alpha == 1 else scalar_tensor(alpha, table.dtype, "cpu")
    args = (flat, source, index, factor, indexing.dim, indexing.batch_dims, indexing.skipped)
    launch(
        _native.scatter_into,
        args,
        flags,
        check,
        lambda: _move(table, index, indexing, check, reads_table=False),
        (None,),
    )
    return table


def bag_into(
    out: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    mode: str,
    skipped: int,
    check: Check,
) -> Tensor:
    def explainer() -> explain.Bag:
        return explain.Bag(_move(table, ids, ROWS, check, reads_table=True), offsets.numel(), out.shape)

    launch(_native.bag_into, (out, table, ids, offsets, scales, skipped), _BAG_MODES[mode], check, explainer)
    return out


def scan_values(values: Tensor, check: Check) -> None:
    launch(
        _native.scan_values,
        (values,),
        0,
        check,
        lambda: explain.ValueScan(check.value_name, values.dtype, values.shape),
    )


def scan_indices(
    index: Tensor,
    copy: Tensor | None,
    low: int,
    size: int,
    ignores: bool,
    indexing: Indexing,
    check: Check,
    dim: int | None = None,
) -> None:
    """`copy` gets each index, wrapped, or `indexing.skipped` for a bad one. With `ignores`, that is no offender."""

    def explainer() -> explain.IndexScan:
        valid = range(-size if indexing.wraps else low, low + size)
        ignored = indexing.skipped if ignores else None
        return explain.IndexScan(_layout(index, check), valid, dim if copy is None else indexing.dim, ignored)

    flags = (_C.WRAPS if indexing.wraps else 0) | (_C.EXCUSES_SKIPPED if ignores else 0)
    launch(_native.scan_indices, (index, copy, low, size, indexing.skipped), flags, check, explainer)


def scan_codes(codes: Tensor, limit: int, excused: int, check: Check, explainer: Callable[[], Explainer]) -> None:
    """For rules that have no kernel: the op turns its data into integers, of which [0, limit) and one more pass."""
    launch(_native.scan_indices, (codes, None, 0, limit, excused), _C.EXCUSES_SKIPPED, check, explainer)


def _layout(index: Tensor, check: Check) -> explain.IndexLayout:
    return explain.IndexLayout(check.index_name, index.shape, index.stride())


def _move(table: Tensor, index: Tensor, indexing: Indexing, check: Check, reads_table: bool) -> explain.Move:
    return explain.Move(indexing, reads_table, _layout(index, check), check.value_name, table.dtype, table.shape)
