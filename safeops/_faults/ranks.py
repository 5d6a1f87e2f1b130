"""Faults among the processes of a torch.distributed job."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

import torch
from torch import distributed

from safeops._faults.errors import SafeOpsError

_Report = TypeVar("_Report")


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def own_rank() -> int | None:
    return distributed.get_rank() if is_distributed() else None


def announce(error: SafeOpsError) -> None:
    """A traceback is printed last, and a `finally` that waits for the other ranks would hold it back for good."""
    if is_distributed() and distributed.get_world_size() > 1:
        sys.stderr.write(f"safeops: {type(error).__name__}: {error}\n")  # one write, so that ranks do not interleave
        sys.stderr.flush()


def require_member(group: object) -> None:
    if not (is_distributed() and isinstance(group, distributed.ProcessGroup)):
        raise ValueError(f"collect(): group must be a process group that this rank belongs to, but is {group!r}")


def of_every_rank(errors: list[_Report], group: distributed.ProcessGroup | None) -> list[_Report]:
    """The same list on each rank, in order of rank. With no fault anywhere, it costs one all-reduce of one number."""
    if not is_distributed():
        return errors
    device_types = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    count = torch.tensor([len(errors)], device="cpu" if "cpu" in device_types else device_types[0])
    distributed.all_reduce(count, group=group)
    if not count.item():
        return []
    lists: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(lists, errors, group=group)
    return [error for of_one_rank in lists for error in of_one_rank]
