"""`python -m safeops run`: an unchanged program under the guard.

The command replaces itself with an ordinary interpreter, so argv, `__main__`, tracebacks, signals and
the exit status are the program's own. The environment makes that interpreter, and every Python that
descends from it, load startup/sitecustomize.py, which switches the guard on once torch is imported.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from safeops._faults import batches
from safeops._faults.blocks import configure
from safeops._guard import stock_errors, switch
from safeops._watch import watch_this_process

_HERE = Path(__file__).resolve().parent


def run(program: Sequence[str], options: dict[str, str], eager: bool, watches: bool) -> NoReturn:
    """`program` is what would follow `python` on a command line, or else a command with its arguments."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("safeops run: Python's -I, -E and -S keep the guard from loading; run without them")
    environment = dict(os.environ)
    request = {"options": options, "eager": eager, "watch": watches, "home": str(_HERE.parents[1])}
    environment["SAFEOPS_RUN"] = json.dumps(request)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HERE / "startup"), os.environ.get("PYTHONPATH")]))
    executable = _executable(program[0])
    command = [executable, *program[1:]] if executable else [sys.executable, *_interpreter_flags(), *program]
    sys.stdout.flush()
    sys.stderr.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell script would inherit that
    try:
        os.execve(command[0], command, environment)
    except OSError as error:  # such as a first line that names an interpreter which is gone
        sys.exit(f"safeops run: cannot start {command[0]}: {error.strerror}")


def _executable(name: str) -> str | None:
    """The command to start, unless this interpreter is to run `name`. Its own console scripts come before PATH's."""
    if name.startswith("-") or name.endswith(".py") or os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    if os.path.exists(name) and not os.path.isdir(name):
        return os.path.abspath(name) if _is_other_than_python(name) else None
    folders = [os.path.dirname(sys.executable), sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None and not os.path.isdir(name):
        sys.exit(f"safeops run: {name} is neither a file here nor a command on PATH")
    return found


def _is_other_than_python(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.X_OK | os.R_OK)):
        return False
    with open(path, "rb") as file:
        first_line = file.readline(256)
    return first_line.startswith(b"\x7fELF") or (first_line.startswith(b"#!") and b"python" not in first_line)


def _interpreter_flags() -> list[str]:
    """Such as the -u that torchrun passes."""
    *flags, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    if last == "safeops" and flags:  # -m safeops, or -um safeops
        last = flags.pop()
    fused = last.removesuffix("safeops").removesuffix("m") if last.startswith("-") else "-"
    return flags if fused == "-" else [*flags, fused]


def guard_if_asked() -> None:
    """The last step of the package's import."""
    for finder in [finder for finder in sys.meta_path if hasattr(finder, "safeops_request")]:
        sys.meta_path.remove(finder)
        request = vars(finder)["safeops_request"]
        _guard_this_process(request["options"], request["eager"], request.get("watch", False))


def _guard_this_process(options: dict[str, Any], eager: bool, watches: bool) -> None:
    if eager:
        torch.compiler.set_stance("force_eager")  # TORCH_COMPILE_DISABLE would make fullgraph=True fail
    configure(**options)
    batches.start_noting(__name__)
    switch.switch_on(__name__)
    if "pytest" in sys.modules:
        stock_errors.start_quoting(__name__)
    if watches:
        watch_this_process()
