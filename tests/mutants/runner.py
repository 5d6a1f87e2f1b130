"""A pytest plugin for the patched copy. Each run of tests is a fork, so torch loads once, and a crash is a failure."""

import ctypes
import faulthandler
import json
import os
import re
import signal
import tempfile
import time
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

import safeops
from safeops._loading.installation import KERNELS
from tests.mutants.sites import MOST_MUTANTS, Mutant
from tests.simulator import MODULE

SECONDS_FOR_A_TEST = 120


class Switches:
    def __init__(self):
        libraries = [ctypes.CDLL(str(path)) for path in (KERNELS, safeops._C.__file__, MODULE)]
        self._numbers = [ctypes.c_int.in_dll(library, "safeops_mutant") for library in libraries]
        flags = ctypes.c_byte * MOST_MUTANTS
        self._differs = [flags.in_dll(library, "safeops_differs") for library in libraries]

    def throw(self, number):
        for switch in self._numbers:
            switch.value = number

    def take_differing(self):
        """The mutants that would have made a difference since the last call."""
        numbers = {number for flags in self._differs for number, flag in enumerate(bytes(flags)) if flag}
        for flags in self._differs:
            ctypes.memset(flags, 0, MOST_MUTANTS)
        return sorted(numbers)


def run_in_a_fork(items, switches, number, limits):
    """Returns a record of each test that passed, and how the run failed if it did."""
    with tempfile.TemporaryFile("w+") as log:
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                switches.throw(number)
                for item, later in zip(items, [*items[1:], None], strict=True):
                    start = time.monotonic()
                    signal.alarm(limits.get(item.nodeid, SECONDS_FOR_A_TEST))
                    if any(report.failed for report in runtestprotocol(item, log=False, nextitem=later)):
                        break
                    print(json.dumps([time.monotonic() - start, switches.take_differing()]), file=log, flush=True)
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        records = [json.loads(line) for line in log]
    if len(records) == len(items):
        return records, None
    return records, f"{items[len(records)].nodeid} {signal.Signals(-status).name if status < 0 else 'failed'}"


def pytest_addoption(parser):
    parser.addoption("--mutants", default="", help="only those whose description matches this pattern")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    mutants, switches = [Mutant(*row) for row in json.loads(Path("mutants.json").read_text())], Switches()
    terminal = session.config.get_terminal_writer()
    if session.testsfailed:
        pytest.exit("collecting the tests failed", 1)
    records, failure = run_in_a_fork(session.items, switches, -1, {})
    if failure:
        pytest.exit(f"with no mutant, {failure}", 1)
    tests = sorted(zip(records, session.items, strict=True), key=lambda test: test[0][0])  # the quickest first
    limits = {item.nodeid: 10 + int(10 * seconds) for (seconds, _), item in tests}

    counts = dict.fromkeys(("caught", "excused", "SURVIVED"), 0)
    for number, mutant in enumerate(mutants):
        if not re.search(session.config.getoption("--mutants"), str(mutant)):
            continue
        items = [item for (_, differing), item in tests if number in differing]
        failure = None if mutant.excuse or not items else run_in_a_fork(items, switches, number, limits)[1]
        verdict = "caught" if failure else "excused" if mutant.excuse else "SURVIVED"
        counts[verdict] += 1
        terminal.line(f"{verdict:8}  {mutant}\n{'':10}{failure or mutant.excuse or f'{len(items)} tests reach it'}")
        terminal.flush()
    pytest.exit(", ".join(f"{count} {verdict}" for verdict, count in counts.items()), int(counts["SURVIVED"] > 0))
