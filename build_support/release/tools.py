"""pip, auditwheel and cuobjdump: this Python's if it has them all, else those of a cached environment."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from build_support.release.cache import cached
from build_support.release.process import run
from build_support.versions import numbers

_OLDEST = {"pip": "23.1", "auditwheel": "6.4", "patchelf": "0.14", "nvidia-cuda-cuobjdump": "13"}


@dataclass(frozen=True)
class Tools:
    python: Path
    programs: Path
    packages: Path

    @classmethod
    def get(cls, cache: Path) -> Tools:
        if all(_has(name, oldest) for name, oldest in _OLDEST.items()):
            return cls(Path(sys.executable), Path(sysconfig.get_path("scripts")), Path(sysconfig.get_path("platlib")))
        folder = cache / "tools" / f"python{sysconfig.get_python_version()}"
        python = folder / "bin" / "python"

        def fill() -> None:
            run("making an environment for the tools", sys.executable, "-m", "venv", folder)
            requirements = [f"{name}>={oldest}" for name, oldest in _OLDEST.items()]
            run("installing the tools", python, "-m", "pip", "install", *requirements)

        cached(folder, "auditwheel and cuobjdump", fill)
        return cls(python, python.parent, next(folder.glob("lib/python*/site-packages")))

    def pip(self, doing: str, *arguments: str | Path, on: Path | None = None, **changes: str) -> str:
        """Runs under the Python `on`, which need not have a pip of its own."""
        target = ["--python", on] if on else []
        return run(doing, self.python, "-m", "pip", *target, "--disable-pip-version-check", *arguments, **changes)

    def auditwheel(self, *arguments: str | Path) -> str:
        path = f"{self.programs}{os.pathsep}{os.environ['PATH']}"  # for patchelf
        return run("auditwheel", self.python, "-m", "auditwheel", *arguments, PATH=path)

    def cuobjdump(self, *arguments: str | Path) -> str:
        return run("cuobjdump", max(self.packages.glob("nvidia/cu*/bin/cuobjdump"), default="cuobjdump"), *arguments)


def _has(name: str, oldest: str) -> bool:
    try:
        return numbers(importlib.metadata.version(name)) >= numbers(oldest)
    except importlib.metadata.PackageNotFoundError:
        return False
