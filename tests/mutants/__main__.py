"""Builds the patched copy in build/mutants, and runs the tests there. Other arguments go to pytest."""

import argparse
import json
import os
import subprocess
import sys

from build_support.instrumented import build_for_cpu, copy_project
from tests.mutants.sites import Patcher
from tests.support import ROOT

FOLDER = ROOT / "build" / "mutants"
TESTS = ["properties", "primitives", "odd_inputs", "faults", "error_slots", "family", "embedding", "torch_scatter"]
TESTS += ["segments", "fused", "in_place", "cpu_paths", "cuda_paths", "census", "early_waits"]
TESTS += [
    "arguments",
    "refusals",
    "rare_checks",
    "memory",
    "guard",
    "guard_ops",
    "data_ops",
    "rare_calls",
    "compiled_ops",
]
# Compiled code alone uses some steps of these rules.
COMPILED = "test_every_spelling and aot_eager and (embedding-function or nll_loss-function or one_hot)"
# These are slow, and would only check the same kernels again.
LEFT_OUT = f"(not compile or {COMPILED}) and not skewed_targets and not the_rank_is_reported"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.mutants", description=__doc__, allow_abbrev=False)
    parser.add_argument("--mutants", default="", help="only those whose description matches this pattern")
    parser.add_argument("--survivors", action="store_true", help="only those that survived when they were last tried")
    parser.add_argument("--tests", nargs="+", default=TESTS, metavar="NAME", help="only the files test_NAME.py")
    return parser.parse_known_args()


def main():
    arguments, for_pytest = parse_arguments()
    files = []
    for name in arguments.tests:
        found = [path.relative_to(ROOT) for path in ROOT.glob(f"tests/*/test_{name}.py")]
        files += found or sys.exit(f"there is no test_{name}.py")
    patcher = Patcher()
    copy_project(FOLDER, patcher)
    (FOLDER / "mutants.json").write_text(json.dumps(patcher.mutants))
    build_for_cpu(FOLDER)
    options = {"cwd": FOLDER, "env": {**os.environ, "PYTHONPATH": str(FOLDER), "OMP_NUM_THREADS": "1"}}
    subprocess.run([sys.executable, "-m", "tests.simulator.build"], check=True, **options)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "tests.mutants.runner", "--devices=cpu,simulated"]
    command += [f"--mutants={arguments.mutants}", *["--survivors"] * arguments.survivors]
    command += ["-m", "not slow", "-k", LEFT_OUT, *files, *for_pytest]
    status = subprocess.run(command, check=False, **options).returncode
    stale = patcher.stale_entries()
    for entry in stale:
        print(f"STALE     {entry}")
    return status or int(bool(stale))


if __name__ == "__main__":
    sys.exit(main())
