"""The C++ kernel test under each detector, and proof that the detectors bite."""

import re
import subprocess

import pytest

from tests.simulator import cuda_source, kernels_in_the_source, program
from tests.simulator.device import kernel_names
from tests.support import ROOT

pytestmark = pytest.mark.simulator

# Each file of the kernel test, and the kernels that it answers for.
SUITES = {
    "bags": "bag",
    "error_slots": "count_replay",
    "groups": "args count divide fill spread",
    "loss": "finish_loss loss",
    "planner": "",
    "scans": "census sanitize scan_indices scan_values",
    "scatters": "assign assign_last atomic_add atomic_swap gather keys last_writer narrow_gather rank reduce_level "
    "sum_runs unaligned_gather",
    "tasks": "task",
}
PLANTED_BUGS = [
    ("one_past_the_end", "memory", "use-after-poison"),
    ("misaligned_vector", "memory", "misaligned address"),
    ("offset_in_32_bits", "memory", "signed integer overflow"),
    ("other_devices_memory", "memory", "SEGV"),
    ("host_reads_device_memory", "memory", "SEGV"),
    ("plain_increment", "races", "data race"),
    ("missing_barrier", "races", "data race"),
    ("race_in_shared_memory", "races", "data race"),
    ("exit_before_vote", "races", "missing lane"),
    ("divergent_barrier", "races", "divergent collective"),
    ("empty_grid", "races", "invalid launch configuration"),
    ("oversized_block", "races", "invalid launch configuration"),
    ("stream_zero", "races", "stream 0"),
    ("other_devices_stream", "races", "another device"),
    ("atomic_on_host_memory", "races", "atomic on host memory"),
    ("flag_read_without_waiting", "races", "is not set"),
]


def kernels_of(suite):
    return {f"{name}_kernel" for name in SUITES[suite].split()}


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


@pytest.mark.parametrize("detector", ["memory", "races"])
@pytest.mark.parametrize("suite", SUITES)
def test_kernels(suite, detector):
    result = run(program("kernel_test", detector), suite)
    assert result.returncode == 0, result.stderr
    *offsets, last_line = result.stdout.splitlines()
    assert last_line == "passed"
    names = kernel_names(program("kernel_test", detector))
    assert kernels_of(suite) <= {names.get(int(offset)) for offset in offsets}


def test_every_suite_runs_and_every_kernel_has_one():
    assert {path.stem for path in (ROOT / "tests/simulator/kernel_test").glob("*.cpp")} == {*SUITES, "harness"}
    assert set().union(*map(kernels_of, SUITES)) == kernels_in_the_source()


def test_the_simulator_knows_all_shared_memory():
    """g++ 12 ignores the section of a static in a template. The simulator then takes it for global memory."""
    names = "|".join(re.findall(r"__shared__ [^;]*?(\w+)[\[;]", cuda_source()))
    symbols = run("objdump", "--syms", "--demangle", program("kernel_test", "races")).stdout
    assert set(re.findall(rf" O (\S+)\t.*safeops::cuda::.*\)::(?:{names})$", symbols, re.MULTILINE)) == {"sim_shared"}


@pytest.mark.parametrize(("name", "detector", "diagnosis"), PLANTED_BUGS)
def test_a_planted_bug_is_caught(name, detector, diagnosis):
    mended, buggy = (run(program("planted_bugs", detector), name, version) for version in ("mended", "buggy"))
    assert mended.returncode == 0, mended.stderr
    assert buggy.returncode != 0
    assert diagnosis in buggy.stderr
