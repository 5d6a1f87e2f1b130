"""Runs compiler commands through ninja, so that they are parallel and incremental."""

from __future__ import annotations

import fcntl
import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path


class Plan:
    """The commands of one build folder.

    With `commands_are_fixed`, an output's name stands for its command, and only a changed input causes work. Then
    nothing rests on ninja's logs, which forget the outputs of other plans, and which another version of ninja, such
    as that of pip's isolated build, discards.
    """

    def __init__(self, folder: Path, commands_are_fixed: bool = False) -> None:
        self.folder = folder.resolve()
        fixed = "\n  generator = 1" if commands_are_fixed else ""
        # Renamed into place, so that a killed command leaves nothing that looks finished.
        finish = "-o $out.part && mv $out.part $out"
        self._lines = [
            f"rule compile\n  command = $run -MD -MT $out -MF $out.d -c $in {finish}\n  depfile = $out.d{fixed}",
            f"rule link\n  command = $run $in $libraries {finish}{fixed}",
        ]

    def compile(self, command: Sequence[str | Path], source: Path, name: str, title: str = "") -> Path:
        self._lines.append(
            f"build {_path(name)}: compile {_path(source.resolve())}\n  run = {_command(command)}\n"
            f"  description = compiling {_path(title or '/'.join(source.parts[-2:]))}"
        )
        return self.folder / name

    def link(
        self,
        command: Sequence[str],
        objects: Sequence[Path],
        libraries: Sequence[str],
        name: str,
        after: Sequence[Path] = (),
    ) -> Path:
        self._lines.append(
            f"build {_path(name)}: link {self._paths(objects)} || {self._paths(after)}\n  run = {_command(command)}\n"
            f"  libraries = {_command(libraries)}\n  description = linking {_path(Path(name).name)}"
        )
        return self.folder / name

    def run(self, *targets: str) -> None:
        """Builds these outputs, or else all."""
        ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
        if ninja is None:
            raise RuntimeError("building safeops needs ninja: pip install ninja")
        jobs = os.environ.get("MAX_JOBS", "")
        command = [ninja, *(["-j", jobs] if jobs.isdigit() else []), *targets]
        # Under `make -j`, ninja would look for a jobserver whose pipes Python has closed.
        environment = {name: value for name, value in os.environ.items() if name != "MAKEFLAGS"}
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (self.folder / "build.ninja").write_text("\n".join(self._lines) + "\n")
            subprocess.run(command, cwd=self.folder, env=environment, check=True)

    def _paths(self, outputs: Sequence[Path]) -> str:
        return " ".join(_path(path.relative_to(self.folder)) for path in outputs)


def _path(path: str | Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _command(words: Sequence[str | Path]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")
