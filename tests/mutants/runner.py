"""A pytest plugin for the patched copy. Each run of tests is a fork, so torch loads once, and a crash is a failure."""

import collections
import contextlib
import ctypes
import faulthandler
import functools
import gc
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest
from _pytest.runner import runtestprotocol

import safeops
from safeops._loading.installation import KERNELS
from tests.mutants.sites import MOST_MUTANTS, Mutant
from tests.simulator import MODULE

CPU_SECONDS_FOR_A_TEST = 120
# A deadlock takes no CPU time. The clock's limit is this many times longer, so that a busy machine fails no test.
WAITING = 10
NO_MUTANT = -1
SURVIVORS = Path("survivors.txt")


class Switches:
    def __init__(self):
        libraries = [ctypes.CDLL(str(path)) for path in (KERNELS, safeops._C.__file__, MODULE)]
        self._numbers = [ctypes.c_int.in_dll(library, "safeops_mutant") for library in libraries]
        flags = ctypes.c_byte * MOST_MUTANTS
        self._differs = [flags.in_dll(library, "safeops_differs") for library in libraries]
        self._guarded_ops = (ctypes.c_char_p * MOST_MUTANTS).in_dll(libraries[1], "safeops_guarded_ops")

    def name_guarded_op(self, number, name):
        self._guarded_ops[number] = name.encode()

    def throw(self, number):
        for switch in self._numbers:
            switch.value = number

    def take_differing(self):
        """The mutants that would have made a difference since the last call."""
        numbers = {flag.start() for flags in self._differs for flag in re.finditer(b"\1", bytes(flags))}
        for flags in self._differs:
            ctypes.memset(flags, 0, MOST_MUTANTS)
        return sorted(numbers)


class Passed(NamedTuple):
    cpu_seconds: float
    differing: list
    imported: list


def run_in_a_fork(items, switches, number, limits):
    """Returns a record of each test that passed, and how the next one failed if there is one."""
    with tempfile.TemporaryFile("w+") as log:
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                switches.throw(number)
                for item, later in zip(items, [*items[1:], None], strict=True):
                    start, modules = time.process_time(), len(sys.modules)
                    limit = limits.get(item, CPU_SECONDS_FOR_A_TEST)
                    signal.setitimer(signal.ITIMER_PROF, limit)
                    signal.alarm(WAITING * limit)
                    if any(report.failed for report in runtestprotocol(item, log=False, nextitem=later)):
                        break
                    record = Passed(time.process_time() - start, switches.take_differing(), list(sys.modules)[modules:])
                    print(json.dumps(record), file=log, flush=True)
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        records = [Passed(*json.loads(line)) for line in log]
    if len(records) == len(items):
        return records, None
    return records, f"{items[len(records)].nodeid} {signal.Signals(-status).name if status < 0 else 'failed'}"


def all_mutants(switches):
    mutants = [Mutant(*row) for row in json.loads(Path("mutants.json").read_text())]
    assert len(mutants) + len(safeops._C.GUARDED_OPS) <= MOST_MUTANTS
    for name in safeops._C.GUARDED_OPS:
        mutants.append(Mutant.of_guarded_op(name))
        switches.name_guarded_op(len(mutants) - 1, mutants[-1].code)
    return mutants


def import_as_the_tests_did(records):
    """Or each fork would spend seconds on what torch imports lazily."""
    for name in (name for record in records for name in record.imported if name.startswith(("torch.", "sympy."))):
        with contextlib.suppress(ImportError):  # some modules have no file
            importlib.import_module(name)


def pytest_addoption(parser):
    parser.addoption("--mutants", default="")
    parser.addoption("--survivors", action="store_true")


def chosen_mutants(mutants, config, survivors):
    return {
        number: mutant
        for number, mutant in enumerate(mutants)
        if re.search(config.getoption("--mutants"), str(mutant))
        and (mutant.name in survivors or not config.getoption("--survivors"))
    }


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    switches, terminal = Switches(), session.config.get_terminal_writer()
    survivors = set(SURVIVORS.read_text().splitlines()) if SURVIVORS.exists() else set()
    mutants = chosen_mutants(all_mutants(switches), session.config, survivors)
    if not mutants:
        pytest.exit("no mutant was chosen", 1)
    if session.testsfailed:
        pytest.exit("collecting the tests failed", 1)
    gc.freeze()  # or a collection in each fork would copy the whole heap
    records, failure = run_in_a_fork(session.items, switches, NO_MUTANT, {})
    if failure:
        pytest.exit(f"with no mutant, {failure}", 1)
    terminal.line(f"{len(records)} tests pass in {sum(record.cpu_seconds for record in records):.0f} s of CPU time")
    import_as_the_tests_did(records)
    gc.freeze()
    tests = dict(sorted(zip(session.items, records, strict=True), key=lambda test: test[1].cpu_seconds))
    limits = {item: 10 + int(10 * record.cpu_seconds) for item, record in tests.items()}
    fails_anyway = functools.cache(lambda *items: run_in_a_fork(items, switches, NO_MUTANT, limits)[1])

    counts, catches = dict.fromkeys(("caught", "excused", "SURVIVED"), 0), collections.Counter()
    survivors -= {mutant.name for mutant in mutants.values()}
    for number, mutant in mutants.items():
        # The quickest go first, but for those that have caught other mutants.
        items = [item for item, record in tests.items() if number in record.differing]
        items.sort(key=lambda item: -catches[item])
        passed, failure = run_in_a_fork(items, switches, number, limits) if items else ([], None)
        if failure:
            if control := fails_anyway(*items[: len(passed) + 1]):
                pytest.exit(f"with no mutant too, {control}", 1)
            catches[items[len(passed)]] += 1
        verdict = "caught" if failure else "excused" if mutant.excuse else "SURVIVED"
        counts[verdict] += 1
        if verdict == "SURVIVED":
            survivors.add(mutant.name)
        terminal.line(f"{verdict:8}  {mutant}\n{'':10}{failure or mutant.excuse or f'{len(items)} tests reach it'}")
        terminal.flush()
    SURVIVORS.write_text("".join(f"{name}\n" for name in sorted(survivors)))
    pytest.exit(", ".join(f"{count} {verdict}" for verdict, count in counts.items()), int(counts["SURVIVED"] > 0))
