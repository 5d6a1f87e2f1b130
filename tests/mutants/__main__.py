"""Builds the patched copy in build/mutants, and runs the tests there. Arguments go to pytest."""

import json
import os
import subprocess
import sys

from build_support.instrumented import build_for_cpu, copy_project
from tests.mutants.sites import MOST_MUTANTS, Patcher
from tests.support import ROOT

FOLDER = ROOT / "build" / "mutants"
TESTS = ["properties", "primitives", "odd_inputs", "faults", "error_slots", "family", "embedding", "torch_scatter"]
TESTS += ["segments", "fused", "in_place"]
TESTS += ["cpu_paths", "cuda_paths"]
# These are slow, and would only check the same kernels again.
LEFT_OUT = "not compile and not skewed_targets and not the_rank_is_reported"


def main():
    patcher = Patcher()
    copy_project(FOLDER, patcher)
    assert len(patcher.mutants) <= MOST_MUTANTS
    (FOLDER / "mutants.json").write_text(json.dumps(patcher.mutants))
    build_for_cpu(FOLDER)
    options = {"cwd": FOLDER, "env": {**os.environ, "PYTHONPATH": str(FOLDER), "OMP_NUM_THREADS": "1"}}
    subprocess.run([sys.executable, "-m", "tests.simulator.build"], check=True, **options)
    files = [str(path) for name in TESTS for path in FOLDER.glob(f"tests/*/test_{name}.py")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "tests.mutants.runner", "--devices=cpu,simulated"]
    command += ["-m", "not slow", "-k", LEFT_OUT, *files, *sys.argv[1:]]
    return subprocess.run(command, check=False, **options).returncode


if __name__ == "__main__":
    sys.exit(main())
