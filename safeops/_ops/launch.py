"""Calls a raw op, and sends what it finds where the options say."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from safeops import _native
from safeops._faults import ledger, place
from safeops._faults.channel import Call, Explainer, RawFault, channel
from safeops._faults.finding import Site
from safeops._faults.settings import Check, interception

_C = _native.library  # for its constants
_NON_FINITE = _C.REJECTS_NAN | _C.REJECTS_INFINITY
_FINITE_FLAGS: dict[str | None, int] = {"auto": _NON_FINITE, "all": _NON_FINITE, "nan": _C.REJECTS_NAN, "off": 0}
_REPORTS_INDICES: int = _C.REPORTS_INDICES


def launch(
    op: Callable[..., int],
    args: tuple[Any, ...],
    flags: int,
    check: Check,
    explainer: Callable[[], Explainer],
    workspace: tuple[torch.Tensor | None, ...] = (),
) -> None:
    """Calls `op(*args, flags, route, *workspace)`. A clean call that waits never builds its explainer."""
    checked = (_REPORTS_INDICES if check.index_name else 0) | (_FINITE_FLAGS[check.finite] if check.value_name else 0)
    flags |= checked
    call, route = None, 0
    if channel.is_used:
        channel.poll()
    if checked and (check.on_fault != "raise" or ledger.collectors):
        destination = ledger.destination_for(check.on_fault or "raise")
        if destination != "raise" and not interception.must_raise:
            call = Call(_site(check, args[0]), destination, explainer())
            route = channel.route(call)
            flags &= ~_C.SCANS_FIRST

    while status := op(*(args + (flags, route) + workspace)):  # noqa: RUF005  (faster than unpacking)
        if status > 0:
            workspace = (args[0].new_empty(status, dtype=torch.uint8),)
            continue
        raw = RawFault._make(_native.library.last_fault()) if status == _C.FAULTED else None
        call = call or Call(_site(check, args[0]), "raise", explainer())
        if raw is None:  # a capture cannot wait
            call = call._replace(destination="warn" if check.on_fault == "warn" else "defer")
            route = channel.captured_route(call)
            flags = flags & ~_C.SCANS_FIRST | _C.CAPTURED
            continue
        if call.destination == "raise":
            raise ledger.error_to_raise(call.fault(raw))
        ledger.file([(call.fault(raw), call.destination)])
        return
    if call and call.destination == "defer":
        channel.guards_weights = True  # after the launch, so that a wait on another thread cannot clear it early


def _site(check: Check, tensor: torch.Tensor) -> Site:
    phase = interception.phase if check.phase == "forward" else check.phase
    return Site(check.op, check.index_name or check.value_name, phase, place.resolve(check.place), tensor.device)
