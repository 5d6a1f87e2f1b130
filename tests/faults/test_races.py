"""Shared state under ThreadSanitizer: the runtime on a stub GPU, and the whole extension under torch on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from build_support import instrumented
from tests.support import ROOT

pytestmark = pytest.mark.slow

# Neither torch nor libc is instrumented, so the sanitizer misses the atomics that order their frees.
UNSEEN_ORDERS = ("c10::weak_intrusive_ptr<c10::StorageImpl*::reset_", "_dl_deallocate_tls")
# Python's collector may free another thread's graph, and then both accesses are inside torch.
UNSEEN_ORDERS += ("torch::autograd::Node::release_resources",)


def sanitized(command, options="", **keywords):
    # GCC's sanitizer cannot start under the widest randomisation of addresses. A container may forbid turning it off.
    fixed = ["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"], check=False).returncode == 0 else []
    environment = {**os.environ, "TSAN_OPTIONS": f"halt_on_error=1 atexit_sleep_ms=0 {options}"}
    return subprocess.run([*fixed, *command], capture_output=True, text=True, env=environment, check=False, **keywords)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    program = tmp_path_factory.mktemp("races") / "runtime_threads"
    sources = [path for path in (ROOT / "csrc/runtime").glob("*.cpp") if path.name != "build_info.cpp"]
    flags = ["-std=c++17", "-O1", "-g1", "-fsanitize=thread", "-pthread", "-Wall", "-Wextra", f"-I{ROOT / 'csrc'}"]
    driver = Path(__file__).with_name("runtime_threads.cpp")
    subprocess.run([os.environ.get("CXX", "g++"), *flags, driver, *sources, "-o", program], check=True)
    return lambda case: sanitized([program, case])


@pytest.mark.parametrize("case", ["crowd", "late_launch", "forks"])
def test_no_race_no_deadlock_and_no_lost_fault(case, run):
    result = run(case)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


def test_a_planted_race_is_found(run):
    assert "ThreadSanitizer: data race" in run("planted_race").stderr


def test_no_race_under_torch(tmp_path):
    """It is one test, so that only one of pytest's workers builds the copy."""
    instrumented.copy_project(tmp_path)
    instrumented.build_for_cpu(tmp_path, ["-fsanitize=thread", "-Wno-tsan"])  # torch's headers have a fence
    (tmp_path / "suppressions").write_text("".join(f"race:{frame}\n" for frame in UNSEEN_ORDERS))
    python = ["env", f"LD_PRELOAD={instrumented.preloaded('libtsan.so')}", sys.executable]

    def run(case):
        return sanitized([*python, "-m", "tests.faults.torch_threads", case], "suppressions=suppressions", cwd=tmp_path)

    planted = run("planted_race").stderr
    assert "ThreadSanitizer: data race" in planted
    assert "safeops::cpu::" in planted
    # That race is in the kernels' library. The guard and watch are in the binding, which has flags of its own.
    (binding,) = tmp_path.glob("safeops/_lib/*/_C*.so")
    assert b"__tsan_write8" in binding.read_bytes()
    for case in ("own_blocks", "faults", "shared_blocks"):
        result = run(case)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
