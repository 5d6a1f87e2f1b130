"""The option `save_to`, and the writing of a fault's file. docs/causes.md has the format."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safeops._faults import evidence, scopes
from safeops._faults.errors import SafeOpsError
from safeops._faults.fault import Kept
from safeops._native import library

FORMAT = 1
SUFFIX = ".safeops"
MOST_FILES = 100  # in a folder
MOST_ARGUMENT_BYTES = MOST_BATCH_BYTES = 32 << 20
_MOST_WARNED_OF = 1_000

# By block, innermost last. The first is the process's default, and "" saves nothing.
_folders: dict[object, str] = {None: ""}
_warned_of: set[tuple[str, str]] = set()


def validated(folder: object) -> str | None:
    """Absolute, since the program may change directory before its fault."""
    if folder is None or folder is False:
        return None if folder is None else ""
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise ValueError(f"save_to cannot be {folder!r}; give a folder, or False to save nothing")
    return os.path.abspath(os.path.expanduser(os.fsdecode(folder)))


def set_default(folder: str | None) -> None:
    if folder is not None:
        _folders[None] = folder


@contextlib.contextmanager
def saving_to(folder: str | None) -> Iterator[None]:
    block = object()
    try:
        if folder is not None:
            _folders[block] = folder
        yield
    finally:
        _folders.pop(block, None)


def folder_in_force() -> str:
    return folder_of(scopes.current())


def folder_of(scope: scopes.Scope | None) -> str:
    own = scope.nearest_folder() if scope else None
    return list(_folders.values())[-1] if own is None else own


def save(error: SafeOpsError, kept: Kept, folder: str) -> str | None:
    """Returns the file's path. Whatever goes wrong is a warning, so that the fault still gets through."""
    try:
        os.makedirs(folder, exist_ok=True)
        if sum(name.endswith(SUFFIX) for name in os.listdir(folder)) >= MOST_FILES:
            raise OSError(f"it holds {MOST_FILES} of them already")
        rank = "" if error.rank is None else f"rank{error.rank}-"
        path = Path(folder, f"fault-{time.strftime('%Y%m%d-%H%M%S')}-{rank}{uuid.uuid4().hex[:12]}{SUFFIX}")
        library.call_unseen_by_modes(lambda: _write(path, _contents(error, kept)))
    except Exception as failure:
        _warn_once(folder, getattr(failure, "strerror", None) or str(failure))
        return None
    return str(path)


def _write(path: Path, contents: dict[str, Any]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("xb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)


def _contents(error: SafeOpsError, kept: Kept) -> dict[str, Any]:
    tensors, start = {}, None
    if kept.argument is not None and error.position is not None:
        part, start = _around(kept.argument, error.position)
        tensors[error.argument] = _own_copy(part)
    batch, room = {}, MOST_BATCH_BYTES
    for path, tensor in sorted(kept.batch.items(), key=lambda pair: pair[1].nbytes):
        if (room := room - tensor.nbytes) >= 0:
            batch[path] = _own_copy(tensor)
    return {
        "safeops_fault_format": FORMAT,
        "fault": json.dumps(error.to_dict(), allow_nan=False),
        "tensors": tensors,
        "start": start,
        "ignore_index": kept.ignore_index,
        "shapes": kept.shapes | {path: tuple(tensor.shape) for path, tensor in kept.batch.items() if path not in batch},
        "batch": {path: batch[path] for path in kept.batch if path in batch},
    }


def _around(tensor: Tensor, position: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """As much as fits, and where in the whole it starts."""
    start = [0] * tensor.dim()
    while (stored := evidence.unexpanded(tensor)).nbytes > MOST_ARGUMENT_BYTES:
        dim = max(range(stored.dim()), key=stored.size)
        length = stored.shape[dim] // 2
        first = min(max(position[dim] - start[dim] - length // 2, 0), stored.shape[dim] - length)
        tensor = tensor.narrow(dim, first, length)
        start[dim] += first
    return tensor, tuple(start)


def _own_copy(tensor: Tensor) -> Tensor:
    """A view would be saved with all of its storage, which may be the whole data set."""
    stored = evidence.unexpanded(tensor).to("cpu", memory_format=torch.contiguous_format, copy=True)
    return stored.expand(tensor.shape)


def _warn_once(folder: str, why: str) -> None:
    if (folder, why) in _warned_of:
        return
    if len(_warned_of) >= _MOST_WARNED_OF:  # each request may have a folder of its own
        _warned_of.clear()
    _warned_of.add((folder, why))
    text = f"safeops cannot save a fault in {folder}: {why}"
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # a filter has made it an error, which would take the fault's place
        print(text, file=sys.stderr)
