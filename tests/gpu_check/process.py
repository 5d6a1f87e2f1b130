"""Child processes that never outlive the command's time."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tests.gpu_check import ROOT, Result


def start(command: Sequence[str], log: Path, **environment: str) -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", **environment}
    with log.open("wb") as output:
        return subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )


def stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # its own group: workers and compilers too
    process.wait()


def tail(log: Path) -> str:
    return log.read_text(errors="replace")[-20_000:]


def execute(command: Sequence[str], limit: float, deadline: float, **environment: str) -> Result:
    """`limit` is in seconds, and `deadline` on the monotonic clock."""
    left = deadline - time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        process = start(command, log, **environment)
        try:
            status = "failed" if process.wait(min(limit, left)) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out" if limit < left else "unfinished"
        finally:
            stop(process)
        return {"status": status, "output": tail(log)}
