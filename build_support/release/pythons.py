"""A Python of a given version with torch, and clean environments that borrow that torch."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from build_support.kernels import ROOT
from build_support.release.cache import cached, from_conda_forge
from build_support.release.process import ReleaseError, run
from build_support.release.tools import Tools
from build_support.torches import Torch
from build_support.versions import OLDEST_PYTHON, OLDEST_TORCH, is_supported, numbers


@dataclass(frozen=True)
class Python:
    executable: Path
    version: str
    torch: str  # its version; empty if there is none
    torch_files: tuple[str, ...]

    @classmethod
    def at(cls, executable: str | Path) -> Python:
        output = run(f"asking {executable} for its version", executable, Path(__file__).with_name("torch_files.py"))
        version, torch, files = json.loads(output.splitlines()[-1])
        return cls(Path(executable).absolute(), version, torch, tuple(files))

    def describe_torch(self) -> Torch:
        output = run(f"asking about torch {self.torch}", self.executable, "-m", "build_support.torches", cwd=ROOT)
        return Torch(*json.loads(output.splitlines()[-1]))

    def clean_environment(self, folder: Path) -> Path:
        """Returns the Python of a new environment that has torch, what torch needs, and nothing else."""
        run("making a clean environment", self.executable, "-m", "venv", "--without-pip", folder / "venv")
        # Links, outside the environment: nothing is downloaded, and pip there cannot uninstall them.
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for name, path in {Path(file).name: file for file in self.torch_files}.items():
            (borrowed / name).symlink_to(path)
        (next(folder.glob("venv/lib/python*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")
        return folder / "venv" / "bin" / "python"


def get_python(name: str, torch: str | None, tools: Tools, cache: Path) -> Python:
    """`name` is a version or an interpreter. One that lacks the right torch is left alone, and gets a cached venv."""
    if torch and not is_supported(torch):
        raise ReleaseError(f"torch {torch} will not do: safeops needs {OLDEST_TORCH} or later")
    is_version = re.fullmatch(r"\d+\.\d+", name)
    python = None if is_version else Python.at(shutil.which(name) or name)
    version = python.version if python else name
    if numbers(version) < numbers(OLDEST_PYTHON):
        raise ReleaseError(f"Python {version} is too old: safeops needs {OLDEST_PYTHON} or later")
    python = python or _of_version(version, cache)
    wanted = numbers(torch or "")
    if is_supported(python.torch) and numbers(python.torch)[: len(wanted)] == wanted:
        return python

    folder = cache / "torch" / f"python{version}-torch{torch or ''}"
    executable = folder / "bin" / "python"
    requirement = f"torch=={torch}" if torch else f"torch>={OLDEST_TORCH}"

    def fill() -> None:
        run("making an environment for torch", python.executable, "-m", "venv", "--without-pip", folder)
        tools.pip(f"getting {requirement} for Python {version}", "install", "--no-compile", requirement, on=executable)

    cached(folder, f"{requirement} for Python {version} (it can be several GB)", fill)
    return Python.at(executable)


def _of_version(version: str, cache: Path) -> Python:
    for executable in _installed(version):
        with contextlib.suppress(ReleaseError):  # pyenv has shims for versions that are not active
            if (python := Python.at(executable)).version == version:
                return python
    folder = from_conda_forge(cache / "python" / version, f"Python {version}", f"python={version}")
    return Python.at(folder / "bin" / "python")


def _installed(version: str) -> Iterator[str | Path]:
    yield sys.executable
    if on_path := shutil.which(f"python{version}"):
        yield on_path
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from pyenv.glob(f"versions/{version}.*/bin/python{version}")
