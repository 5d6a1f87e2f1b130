"""Bindings that were built on this machine. Many processes may want one at once, and any may be killed."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import platform
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from safeops._loading import compiler, recipe
from safeops._loading.diagnosis import failure
from safeops._loading.installation import BINDING_NAME, Manifest


def get(torch: ModuleType, manifest: Manifest, lack: str) -> Path:
    """Builds the binding unless a cache has it. `lack` says why no installed one will do."""
    # With the C library, since machines of different ages can share a home.
    key = recipe.digest(manifest.source, recipe.build_of(torch), BINDING_NAME, platform.libc_ver())
    entries = [root / f"torch{torch.__version__}-{key}" for root in _roots()]
    for entry in entries:
        if os.path.exists(entry / BINDING_NAME):
            return entry / BINDING_NAME

    releases = manifest.versions()
    otherwise = f"install torch {releases[-1]}" if releases else "install a wheel for this Python"
    try:
        compiler.require_tools()
        return _build_once(_first_writable(entries), lack)
    except (compiler.BuildError, OSError) as error:
        raise failure(
            f"must compile its binding to torch, because {lack}.\n{error}\n"
            f"`safeops build` does this ahead of time, as for an image. To need no compiler, {otherwise}."
        ) from None


def _roots() -> list[Path]:
    if chosen := os.environ.get("SAFEOPS_CACHE_DIR"):
        return [Path(chosen).absolute()]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    roots = [Path(home, "safeops", "bindings")] if os.path.isabs(home) else []  # a container's user may have no home
    with contextlib.suppress(OSError):  # there is no temporary folder
        temporary = Path(tempfile.gettempdir(), f"safeops-{os.getuid()}")
        temporary.mkdir(mode=0o700, exist_ok=True)
        # Anyone can take this name first, and we would run the code in it.
        status = temporary.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022:
            roots.append(temporary)
    return roots


def _first_writable(entries: list[Path]) -> Path:
    refusals = ""
    for entry in entries:
        try:
            entry.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=entry).close()
        except OSError as error:
            refusals += f"\n  {entry.parent}: {error.strerror}"
        else:
            return entry
    raise compiler.BuildError(f"It has nowhere to write. Set SAFEOPS_CACHE_DIR to a folder that it may use.{refusals}")


def _build_once(entry: Path, lack: str) -> Path:
    binding = entry / BINDING_NAME
    with _lock(entry) as is_alone:
        if binding.exists():
            return binding
        if is_alone:
            for abandoned in entry.glob("building-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        _say(f"compiling its binding to torch, because {lack}. This takes a few minutes, once.")
        started = time.monotonic()
        # Private, so that neither a half-written file nor cpp_extension's lock file can outlive a killed build.
        with tempfile.TemporaryDirectory(prefix="building-", dir=entry, ignore_cleanup_errors=True) as private:
            compiler.build(Path(private), log=entry / "build.log").replace(binding)
        _say(f"compiled it in {time.monotonic() - started:.0f} s, and cached it in {entry}")
    return binding


@contextlib.contextmanager
def _lock(entry: Path) -> Iterator[bool]:
    """Yields whether it holds the lock. Not filelock: its fallback is a marker file, which a kill leaves behind."""
    with open(entry / "lock", "a") as file:
        is_held = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process, which is compiling its binding to torch")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            is_held = False  # as on some cluster file systems. Each process then builds, and the renames are safe
        yield is_held


def _say(message: str) -> None:
    print(f"safeops: {message}", file=sys.stderr, flush=True)
