"""What the runtime asks of Python: see Host in csrc/runtime/host.h. It caches the answers for clean calls."""

from __future__ import annotations

import json
import multiprocessing
import sys

import torch

from safeops import _torch_internals
from safeops._faults import (  # noqa: F401  (explain and violations register)
    deferred,
    explain,
    investigation,
    location,
    optimizers,
    pending_faults,
    reports,
    scopes,
    violations,
)
from safeops._faults.errors import NonFiniteError, SafeOpsError
from safeops._faults.forks import in_forked_child
from safeops._native import library
from safeops._torch_internals import hidden_from_dynamo

MODULE_CALL = _torch_internals.MODULE_CALL
collect_flagged = hidden_from_dynamo(deferred.poll)


def install() -> None:
    library.use_host(sys.modules[__name__])
    in_forked_child(library.forget_deferral)


@hidden_from_dynamo
def prepare_to_defer() -> tuple[int, bool]:
    """Whether anyone would ask for a fault later, and whether that answer stands until the process forks or exits."""
    if torch.utils.data.get_worker_info() is not None:
        return library.DEFER_NEVER, True
    process = multiprocessing.current_process()
    if pending_faults.is_closed or (process.daemon and "PoolWorker" in process.name):  # a Pool kills its workers
        return library.DEFER_TO_BLOCKS, True
    optimizers.arm()
    if optimizers.in_unguarded_closure():
        return library.DEFER_TO_BLOCKS, False
    # A DataLoader's worker is a daemon, and may run the user's code before it says what it is.
    return library.DEFER_ALLOWED, not (process.daemon or _torch_internals.is_being_spawned(process))


@hidden_from_dynamo
def locate(traced: bytes) -> tuple[str, list[str] | None, bool]:
    """The place as JSON, the attributes that must lead to its module, and whether it holds for every such stack."""
    noted = location.Location.from_json(json.loads(traced)) if traced else None
    return (
        json.dumps(location.resolve(noted)),
        None if traced else location.module_attributes(),
        location.replica.origin is None,
    )


@hidden_from_dynamo
def deliver(report: reports.Report, calls: list[list[tuple[str, torch.Tensor]]]) -> SafeOpsError | None:
    """Takes a fault whose launch has just ended, and returns it if it is to be raised."""
    fault, destination = reports.read(report)
    if destination.kind != "raise":
        deferred.file([(fault, destination)], calls)
        return None
    investigation.investigate(fault, calls)
    optimizers.clear_unguarded_steps()
    scope = scopes.current()
    if pending_faults.watches and fault.record and fault.record.kind is NonFiniteError:
        deferred.settle()
        if (owner := scopes.current_owner()).pending:  # then this op is a victim, and a watch knows the cause
            pending_faults.file([(fault, pending_faults.Destination("defer", scope=scope.id if scope else 0))])
            return pending_faults.take_pending(owner)
    return pending_faults.about_to_raise(pending_faults.kept(fault, scope))
