"""`python -m safeops run`: an unchanged program under the guard.

The command replaces itself with an ordinary interpreter, so argv, `__main__`, tracebacks, signals and
the exit status are the program's own. The environment makes that interpreter, and every Python that
descends from it, load startup/sitecustomize.py, which switches the guard on once torch is imported.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from safeops._faults import batches
from safeops._faults.blocks import configure
from safeops._guard import switch
from safeops._watch import watch_this_process

_HERE = Path(__file__).resolve().parent


def run(program: Sequence[str], options: dict[str, str], eager: bool, watches: bool) -> NoReturn:
    """`program` is what would follow `python` on a command line."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("safeops run: Python's -I, -E and -S keep the guard from loading; run without them")
    environment = dict(os.environ)
    request = {"options": options, "eager": eager, "watch": watches, "home": str(_HERE.parents[1])}
    environment["SAFEOPS_RUN"] = json.dumps(request)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_HERE / "startup"), os.environ.get("PYTHONPATH")]))
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *program], environment)


def _interpreter_flags() -> list[str]:
    """Such as the -u that torchrun passes."""
    *flags, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    if last == "safeops" and flags:  # -m safeops, or -um safeops
        last = flags.pop()
    fused = last.removesuffix("safeops").removesuffix("m") if last.startswith("-") else "-"
    return flags if fused == "-" else [*flags, fused]


def guard_this_process(options: dict[str, str], eager: bool, watches: bool) -> None:
    if eager:
        torch.compiler.set_stance("force_eager")  # TORCH_COMPILE_DISABLE would make fullgraph=True fail
    configure(**options)
    batches.start_noting(__name__)
    switch.switch_on(__name__)
    if watches:
        watch_this_process()
