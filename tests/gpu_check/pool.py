"""Runs tests on every core, and goes on after one crashes, hangs or ends the CUDA context. Needs no pytest-xdist."""

from __future__ import annotations

import collections
import itertools
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tests.gpu_check import Result, process
from tests.gpu_check.journal import Board, Journal
from tests.gpu_check.worker import NEEDS_REPLACING

# Each worker has one core, so none may start a pool of its own.
_ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
_GOOD = ("passed", "skipped")


def run_tests(
    pytest: Sequence[str], journal: Journal, jobs: int, limit: float, deadline: float, **environment: str
) -> Result:
    """Runs those tests of a pytest command that the journal lacks. `limit` is each test's, in seconds."""
    with tempfile.TemporaryDirectory() as folder:
        pool = _Pool(pytest, journal, Board(Path(folder)), _ONE_CORE | environment)
        is_in_time = pool.run(jobs, limit, deadline)
        tests = pool.board.get("tests")
    entries = journal.read()
    counts = collections.Counter(entry["outcome"] for entry in entries.values())
    counts["not run"] = len(set(tests or ()) - set(entries))
    failures = [entry for entry in entries.values() if entry["outcome"] not in _GOOD]
    lines = [f"{entry['outcome']}: {entry['test']}" for entry in failures]
    lines.append(", ".join(f"{count} {outcome}" for outcome, count in (+counts).items()) or "no test ran")
    if not is_in_time:
        status = "unfinished"
    else:
        status = "passed" if tests and not failures and not counts["not run"] else "failed"
    return {"status": status, "output": "\n".join(lines), "counts": dict(+counts), "failures": failures}


class _Pool:
    def __init__(self, pytest: Sequence[str], journal: Journal, board: Board, environment: dict[str, str]) -> None:
        self.pytest, self.journal, self.board, self.environment = pytest, journal, board, environment
        self.workers: dict[str, subprocess.Popen[bytes]] = {}
        self.names = (f"worker-{number}" for number in itertools.count())
        self.seen = set(journal.read())

    def run(self, jobs: int, limit: float, deadline: float) -> bool:
        """False if the deadline came first. The tests that it cuts short stay out of the journal."""
        for test in self.seen:
            self.board.claim(test)
        try:
            for _ in range(jobs):
                self._start()
            while self.workers and time.monotonic() < deadline:
                time.sleep(0.25)
                for name in list(self.workers):
                    self._tend(name, limit)
                self._show_failures()
            return not self.workers
        finally:
            for worker in self.workers.values():
                process.stop(worker)

    def _start(self) -> None:
        name = next(self.names)
        plugin = ["-p", "tests.gpu_check.worker", f"--worker={name}"]
        plugin += [f"--board={self.board.folder}", f"--journal={self.journal.path}"]
        self.workers[name] = process.start([*self.pytest, *plugin], self.board.folder / name, **self.environment)

    def _tend(self, name: str, limit: float) -> None:
        status = self.workers[name].poll()
        test, start = self.board.get(name) or (None, time.monotonic())
        seconds = time.monotonic() - start
        if status is None and seconds < limit:
            return
        process.stop(self.workers.pop(name))
        log = f"{process.tail(self.board.folder / name)}\nexit status: {status}"
        if test:
            self.journal.add(test, "timed out" if status is None else "crashed", seconds, log)
        elif status not in (0, NEEDS_REPLACING):  # pytest could not start, or the sanitizer has a report
            self.journal.add(f"{name}, outside a test", "failed", text=log)
        if test or status == NEEDS_REPLACING:
            self._start()

    def _show_failures(self) -> None:
        for test, entry in self.journal.read().items():
            if test not in self.seen and entry["outcome"] not in _GOOD:
                print(f"{entry['outcome']}: {test}", flush=True)
            self.seen.add(test)
