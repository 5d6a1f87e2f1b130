"""Runs the tools of a release, quietly unless they fail."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import time
from pathlib import Path

_STARTED = time.monotonic()
_NINJA_STEP = re.compile(r"\[\d+/\d+\] compiling (.+)")
_FIRST_ERROR = re.compile(r"FAILED: |error +libmamba")
_LINES_OF_A_FAILURE = 40


class ReleaseError(Exception):
    """A step failed. The first line says which."""


def say(message: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _STARTED), 60)
    print(f"[{minutes:2}:{seconds:02}] {message}", flush=True)


def environment(**changes: str) -> dict[str, str]:
    """Without PYTHONPATH, which could put the checkout in the place of a wheel."""
    return {**{name: value for name, value in os.environ.items() if name != "PYTHONPATH"}, **changes}


def run(doing: str, *command: str | Path, cwd: Path | None = None, **changes: str) -> str:
    """Returns the command's output, of which only a compiler's progress is shown."""
    words, lines = [str(word) for word in command], []
    try:
        process = subprocess.Popen(
            words,
            cwd=cwd,
            env=environment(**changes),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ReleaseError(f"{doing} failed: {error}") from error
    with process:
        for line in process.stdout:
            lines.append(line)
            if step := _NINJA_STEP.search(line):
                say(f"  compiled {step[1]}")
    if process.returncode != 0:
        # ninja lets other compilers finish, so its error can be far from the end.
        first = next((place for place, line in enumerate(lines) if _FIRST_ERROR.search(line)), -_LINES_OF_A_FAILURE)
        shown = "".join(f"    {line}" for line in lines[first:][:_LINES_OF_A_FAILURE])
        raise ReleaseError(f"{doing} failed\n  $ {shlex.join(words)}\n{shown.rstrip()}")
    return "".join(lines)


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
