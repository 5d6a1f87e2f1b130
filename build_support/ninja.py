"""Runs compiler commands through ninja, so that they are parallel and incremental."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path


class Plan:
    """The commands of one build folder.

    With `commands_are_fixed`, only a changed source causes work. Otherwise another version of ninja, such
    as that of pip's isolated build, discards the log of commands and compiles everything again.
    """

    def __init__(self, folder: Path, commands_are_fixed: bool = False) -> None:
        self.folder = folder.resolve()
        self._lines = [
            "rule compile\n  command = $run -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc\n"
            "  description = compile $in" + ("\n  generator = 1" if commands_are_fixed else ""),
            "rule link\n  command = $run $in $libraries -o $out\n  description = link $out",
        ]

    def compile(self, command: Sequence[str | Path], source: Path, name: str) -> Path:
        self._lines.append(f"build {_path(name)}: compile {_path(source.resolve())}\n  run = {_command(command)}")
        return self.folder / name

    def link(self, command: Sequence[str], objects: Sequence[Path], libraries: Sequence[str], name: str) -> Path:
        inputs = " ".join(_path(path.relative_to(self.folder)) for path in objects)
        self._lines.append(
            f"build {_path(name)}: link {inputs}\n  run = {_command(command)}\n  libraries = {_command(libraries)}"
        )
        return self.folder / name

    def run(self, *targets: str) -> None:
        """Builds these outputs, or else all."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text("\n".join(self._lines) + "\n")
        ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
        if ninja is None:
            raise RuntimeError("building safeops needs ninja: pip install ninja")
        jobs = os.environ.get("MAX_JOBS", "")
        options = ["-C", str(self.folder), *(["-j", jobs] if jobs.isdigit() else [])]
        subprocess.run([ninja, *options, *targets], check=True)


def _path(path: str | Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _command(words: Sequence[str | Path]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")
