"""Turns a saved file back into its exception."""

from __future__ import annotations

import json
import os
import zipfile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._faults import errors, saving
from safeops._faults.errors import SafeOpsError

_MOST_BYTES = 2 * (saving.MOST_ARGUMENT_BYTES + saving.MOST_BATCH_BYTES)


class Saved(NamedTuple):
    fault: SafeOpsError
    ignore_index: int | None


def load(path: str | os.PathLike[str]) -> SafeOpsError:
    """Returns the fault that `save_to` kept in a file, with its `tensors`, `shapes` and `batch` on the CPU.

    It runs no code from the file.

    Args:
        path: The file, as the fault's `saved_to` gives it.

    Raises:
        ValueError: The file is cut short or damaged, holds something else, or has a newer format.

    Examples:
        >>> with safeops.options(save_to="faults"), safeops.collect() as faults:
        ...     rows = safeops.embedding(torch.tensor([1, 7]), torch.ones(3, 2))
        >>> safeops.load(faults[0].saved_to).tensors
        {'input': tensor([1, 7])}
    """
    return read(path).fault


def read(path: str | os.PathLike[str]) -> Saved:
    path = os.path.expanduser(path)
    refusal = f"{path} is not a fault that safeops saved"
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > _MOST_BYTES:
            raise ValueError(f"{refusal}: none is larger than {_MOST_BYTES >> 20} MiB")
        try:
            # Torch checks no CRC, and would take a file that is no archive for its older format, a bare pickle.
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES or archive.testzip():
                    raise zipfile.BadZipFile("its contents do not match its directory")
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch has no one type for these
            raise ValueError(f"{refusal}, or it was cut short or damaged") from error
    version = contents.get("safeops_fault_format") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise ValueError(refusal)
    if version > saving.FORMAT:
        raise ValueError(f"{path} has format {version}, and this safeops reads up to {saving.FORMAT}; upgrade it")
    try:
        return _from_contents(contents, os.path.abspath(path))
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{refusal}, or it was damaged") from error


def _from_contents(contents: dict[str, Any], path: str) -> Saved:
    fault = errors.from_dict(json.loads(contents["fault"]))
    fault.saved_to, fault.tensors_start = path, contents["start"]
    fault.tensors, fault.batch, fault.shapes = (dict(contents[name]) for name in ("tensors", "batch", "shapes"))
    if not all(isinstance(each, Tensor) for each in (*fault.tensors.values(), *fault.batch.values())):
        raise TypeError("something other than a tensor is among the tensors")
    return Saved(fault, contents["ignore_index"])
