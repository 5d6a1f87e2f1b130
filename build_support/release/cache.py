"""Toolkits, Pythons and tools that were downloaded once."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from build_support.release.process import ReleaseError, run, say


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "safeops")


def cached(folder: Path, what: str, fill: Callable[[], object]) -> Path:
    """Fills `folder` unless an earlier run finished doing so. In place, since environments cannot be moved."""
    finished = folder / ".finished"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            say(f"getting {what} into {folder}")
            shutil.rmtree(folder, ignore_errors=True)
            fill()
            finished.touch()
    return folder


def from_conda_forge(folder: Path, what: str, *packages: str) -> Path:
    def fill() -> None:
        micromamba = shutil.which("micromamba") or os.environ.get("MAMBA_EXE")  # often only a shell function
        if not micromamba:
            raise ReleaseError(
                f"{what} is not installed, and getting it from conda-forge takes micromamba. Put either on PATH"
            )
        options = ["--yes", "--prefix", folder, "--override-channels", "--channel", "conda-forge"]
        run(f"getting {what} from conda-forge", micromamba, "create", *options, *packages)

    return cached(folder, what, fill)
