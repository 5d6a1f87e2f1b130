"""Calls the raw ops on real tensors, and sends what they find where the options say."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops import _native
from safeops._faults import ledger, place
from safeops._faults.channel import Call, RawFault, channel
from safeops._faults.fault import Site
from safeops._faults.settings import Check
from safeops._ops.indexing import Indexing, Launch

_C = _native.library  # for its constants
_ACTIONS: dict[str, int] = {"scan": _C.SCAN, "assign": _C.ASSIGN, "sum": _C.SUM, "product": _C.PRODUCT}
_NON_FINITE = _C.REJECTS_NAN | _C.REJECTS_INFINITY
_FINITE_FLAGS: dict[str | None, int] = {"auto": _NON_FINITE, "all": _NON_FINITE, "nan": _C.REJECTS_NAN, "off": 0}
_REPORTS_INDICES: int = _C.REPORTS_INDICES
_HUGE_PAGE_THRESHOLD = 4 << 20  # two huge pages, so that at least one fits


def new_output(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Allocated here and not in C++, so that running out of memory raises torch's own error."""
    out = like.new_empty(*shape)  # unpacked, it parses faster
    if out.nbytes >= _HUGE_PAGE_THRESHOLD and out.is_cpu:
        _native.library.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


def gather(table: Tensor, index: Tensor, shape: Sequence[int], indexing: Indexing, check: Check) -> Tensor:
    out = new_output(table, shape)
    _run(_native.gather_into, out, table, index, indexing, 0, check)
    return out


def gather_into(out: Tensor, table: Tensor, index: Tensor, indexing: Indexing, check: Check) -> None:
    _run(_native.gather_into, out, table, index, indexing, 0, check)


def scatter_into(
    table: Tensor,
    source: Tensor,
    index: Tensor,
    action: str,
    indexing: Indexing,
    check: Check,
    *,
    alpha: complex = 1,
    is_ordered: bool = False,
    is_users: bool = False,
) -> None:
    """`is_users` says that the table outlives a raised fault, and so must be left as it was."""
    flags = _ACTIONS[action]
    if is_ordered or torch.are_deterministic_algorithms_enabled():
        flags |= _C.ORDERED
    if is_users:
        flags |= _C.SCANS_FIRST
    factor = None if alpha == 1 else scalar_tensor(alpha, table.dtype, "cpu")
    _run(_native.scatter_into, table, source, index, indexing, flags, check, (factor, None))


def scalar_tensor(value: complex, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Converts as stock does, and so refuses a value that overflows the dtype."""
    # With one element, fill would skip that refusal for some dtypes.
    return torch.full((2,), value, dtype=dtype, device=device)[0]


def _run(
    op: Any,
    target: Tensor,
    source: Tensor,
    index: Tensor,
    indexing: Indexing,
    flags: int,
    check: Check,
    extra: tuple[Tensor | None, ...] = (),
) -> None:
    checked = (_REPORTS_INDICES if check.index_name else 0) | (_FINITE_FLAGS[check.finite] if check.value_name else 0)
    flags |= checked
    call, route = None, 0
    if channel.is_used:
        channel.poll()
    if checked and (check.on_fault != "raise" or ledger.collectors):
        destination = ledger.destination_for(check.on_fault or "raise")
        if destination != "raise":
            call = _describe(op, target, source, index, indexing, check, destination)
            route = channel.route(call)
            flags &= ~_C.SCANS_FIRST

    while status := op(
        target, source, index, indexing.dim, indexing.batch_dims, indexing.skipped, flags, route, *extra
    ):
        if status > 0:
            extra = (extra[0], target.new_empty(status, dtype=torch.uint8))
            continue
        raw = RawFault._make(_native.library.last_fault()) if status == _C.FAULTED else None
        call = call or _describe(op, target, source, index, indexing, check, "raise")
        if raw is None:  # a capture cannot wait
            call = call._replace(destination="warn" if check.on_fault == "warn" else "defer")
            route = channel.captured_route(call)
            flags = flags & ~_C.SCANS_FIRST | _C.CAPTURED
            continue
        fault = call.fault(raw)
        if call.destination == "raise":
            raise ledger.error_to_raise(fault)
        ledger.file([(fault, call.destination)])
        return
    if call and call.destination == "defer":
        channel.guards_weights = True  # after the launch, so that a wait on another thread cannot clear it early


def _describe(
    op: Any,
    target: Tensor,
    source: Tensor,
    index: Tensor,
    indexing: Indexing,
    check: Check,
    destination: ledger.Destination,
) -> Call:
    reads_table = op is _native.gather_into
    table = source if reads_table else target
    launch = Launch(
        indexing, reads_table, check.index_name, check.value_name, table.dtype, table.shape, index.shape, index.stride()
    )
    return Call(Site.of(check, place.resolve(check.place), table.device), destination, launch)
