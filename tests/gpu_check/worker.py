"""A pytest plugin that makes its process one worker of the pool."""

from __future__ import annotations

import collections
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.gpu_check.journal import Board, Journal

NEEDS_REPLACING = 75  # an exit status
_MOST_CACHED_BYTES = 1 << 30  # every worker shares the one card

# A GPU's host need not have these, so a test that lacks one is skipped. Anywhere else it fails.
_OPTIONAL = "accelerate|IPython|lightning|matplotlib|onnx|onnxscript|peft|torchmetrics|transformers|yaml"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--worker", help="this worker's name")
    parser.addoption("--board", type=Path)
    parser.addoption("--journal", type=Path)
    parser.addoption("--part", choices=["device", "host"], help="the tests that take a device, or all the others")


def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    config.pluginmanager.register(Worker(options.worker, Board(options.board), Journal(options.journal)))


def most_informative_first(items: list[pytest.Item]) -> list[pytest.Item]:
    """What only a GPU can show, then the first case of every other test, then the second, and so on."""
    seen: collections.Counter[str] = collections.Counter()

    def rank(item: pytest.Item) -> int:
        function = item.nodeid.partition("[")[0]
        seen[function] += 1
        return 0 if item.get_closest_marker("gpu") else seen[function]

    return sorted(items, key=rank)


class Worker:
    def __init__(self, name: str, board: Board, journal: Journal) -> None:
        self.name, self.board, self.journal = name, board, journal
        self.reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self.board.claim(report.nodeid):
            self.journal.add(report.nodeid, _outcome_of(report), text=report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        wants_device = session.config.getoption("--part") == "device"
        items = most_informative_first([item for item in session.items if _takes_a_device(item) == wants_device])
        self.board.post("tests", [item.nodeid for item in items])
        for item in items:
            if self.board.claim(item.nodeid):
                self._run(item)
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # Failures are in the journal. The status is left to say that the process itself went wrong.
        if session.exitstatus in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.OK

    def _run(self, item: pytest.Item) -> None:
        self.reports, start = [], time.monotonic()
        self.board.post(self.name, [item.nodeid, start])
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        outcomes = set(map(_outcome_of, self.reports))
        outcome = next(each for each in ("failed", "skipped", "passed") if each in outcomes)
        text = "\n".join(report.longreprtext for report in self.reports if not report.passed)
        damage = _tidy_the_gpu()
        self.journal.add(item.nodeid, "failed" if damage else outcome, time.monotonic() - start, text + damage)
        self.board.post(self.name, None)
        if damage:
            os._exit(NEEDS_REPLACING)  # or every later test here would fail too


def _outcome_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    lacks_a_library = re.search(rf"^E .*No module named '({_OPTIONAL})'", report.longreprtext, re.MULTILINE)
    return "skipped" if report.failed and lacks_a_library else report.outcome


def _takes_a_device(item: pytest.Item) -> bool:
    return "device" in getattr(item, "fixturenames", ()) or item.get_closest_marker("gpu") is not None


def _tidy_the_gpu() -> str:
    """Returns the error, if the last test ended the CUDA context."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
                torch.cuda.empty_cache()
        except RuntimeError as error:
            return f"\nThis test left CUDA unusable: {error}"
    return ""
