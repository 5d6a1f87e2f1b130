"""Worker processes."""

from typing import Any

import torch
import torch._utils

ExceptionWrapper: Any = torch._utils.ExceptionWrapper


def is_being_spawned(process: object) -> bool:
    """Whether multiprocessing is still importing the main module, or unpickling its arguments."""
    return getattr(process, "_inheriting", False)


def inherited_by_children(process: Any) -> dict[str, Any]:
    """Each Process object that it makes copies this, and pickles the copy for a child that is spawned."""
    config: dict[str, Any] = process._config
    return config
