"""The C++ kernel test under each detector, and proof that the detectors bite."""

import subprocess

import pytest

from tests.simulator import program

pytestmark = pytest.mark.simulator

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


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


@pytest.mark.parametrize("detector", ["memory", "races"])
def test_kernels(detector):
    result = run(program("kernel_test", detector))
    assert result.returncode == 0, result.stderr
    assert "launches passed" in result.stdout


@pytest.mark.parametrize(("name", "detector", "diagnosis"), PLANTED_BUGS)
def test_a_planted_bug_is_caught(name, detector, diagnosis):
    mended, buggy = (run(program("planted_bugs", detector), name, version) for version in ("mended", "buggy"))
    assert mended.returncode == 0, mended.stderr
    assert buggy.returncode != 0
    assert diagnosis in buggy.stderr
