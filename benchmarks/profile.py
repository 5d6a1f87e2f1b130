"""Shows where a row of the `ops` section spends its time on the CPU. It needs Linux's `perf`.

python -m benchmarks.profile "max with positions, 500k" --phase backward
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import few_rows
from benchmarks.case import Case, selected
from benchmarks.plan import Plan
from benchmarks.timing import Timed, wall_seconds

_LEAST_PERCENT = 2


def _rows(plan: Plan, who: str) -> Iterator[tuple[str, Timed]]:
    for workload, dtype in selected(plan):
        case = Case(workload, dtype, plan)
        for phase in case.phases:
            with case.mode():
                if timed := case.verified_calls([who], phase).get(who):
                    yield f"{workload.key}, {dtype}, {phase}", timed
    for key, write in few_rows.WRITES.items():
        is_wanted = "forward" in plan.phases and plan.wants(write.op, write.name)
        if is_wanted and (timed := few_rows.calls_on_large_table(key, plan).get(who)):
            yield key, timed


def profile(timed: Timed, plan: Plan, seconds: float) -> tuple[float, list[str]]:
    """The median time of a call, and the functions that took the most, over all threads."""
    calls = max(1, round(0.002 / wall_seconds(timed, 1, plan.device)))
    with tempfile.TemporaryDirectory() as folder:
        samples = str(Path(folder, "perf.data"))
        record = ["perf", "record", "--quiet", "--no-buildid", "-e", "cpu-clock", "-o", samples]
        with subprocess.Popen([*record, "-p", str(os.getpid())]) as perf:
            times, end = [], time.perf_counter() + seconds
            while time.perf_counter() < end:
                times.append(wall_seconds(timed, calls, plan.device))
            perf.send_signal(signal.SIGINT)
        report = ["perf", "report", "--quiet", "--stdio", "-i", samples, "--sort", "dso,symbol", "-t", "\t"]
        lines = subprocess.check_output([*report, f"--percent-limit={_LEAST_PERCENT}"], text=True).splitlines()
    return statistics.median(times), [" ".join(line.split()) for line in lines if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="+", help="regular expressions for the op and the case")
    parser.add_argument("-c", "--contender", default="safeops", help="such as stock (default: %(default)s)")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--phase", default="forward", choices=("forward", "backward"))
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row (default: %(default)s)")
    arguments = parser.parse_args()
    if not shutil.which("perf"):
        parser.error("perf is not on PATH. On Debian it is in the package linux-perf")
    plan = Plan(dtypes=(arguments.dtype,), phases=(arguments.phase,), patterns=tuple(arguments.pattern))
    label = None
    for label, timed in _rows(plan, arguments.contender):
        median, functions = profile(timed, plan, arguments.seconds)
        print(f"{label}: {median * 1e6:,.1f} µs", *(f"  {line[:150]}" for line in functions), sep="\n", flush=True)
    if label is None:
        sys.exit(f"no row matches that {arguments.contender} can run; python -m benchmarks --list shows the cases")


if __name__ == "__main__":
    main()
