"""The runtime's shared state under ThreadSanitizer. It needs no torch, so runtime_threads.cpp drives it."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    program = tmp_path_factory.mktemp("races") / "runtime_threads"
    sources = [path for path in (ROOT / "csrc/runtime").glob("*.cpp") if path.name != "build_info.cpp"]
    flags = ["-std=c++17", "-O1", "-g1", "-fsanitize=thread", "-pthread", "-Wall", "-Wextra", f"-I{ROOT / 'csrc'}"]
    driver = Path(__file__).with_name("runtime_threads.cpp")
    subprocess.run([os.environ.get("CXX", "g++"), *flags, driver, *sources, "-o", program], check=True)
    # GCC's sanitizer cannot start under the widest randomisation of addresses. A container may forbid turning it off.
    fixed = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0 else []
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    return lambda case: subprocess.run(
        [*fixed, program, case], capture_output=True, text=True, env=environment, check=False
    )


@pytest.mark.parametrize("case", ["crowd", "late_launch", "forks"])
def test_no_race_no_deadlock_and_no_lost_fault(case, run):
    result = run(case)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


def test_a_planted_race_is_found(run):
    assert "ThreadSanitizer: data race" in run("planted_race").stderr
