"""scripts/gpu-check, rehearsed on the CPU. Nothing here says anything of a GPU."""

import json
import math
import re
import sys
import textwrap
import time
import urllib.request

import pytest

from benchmarks.cli import SECTIONS
from benchmarks.workloads import WORKLOADS
from tests.gpu_check import cli, stages, sweep
from tests.gpu_check.journal import Journal
from tests.gpu_check.pool import run_tests
from tests.isolation import no_simulator
from tests.simulator import kernels_in_the_source
from tests.simulator.device import simulator
from tests.support import ROOT, run_python, run_script

PROXIES = urllib.request.getproxies()


def test_a_rehearsal_with_no_network_and_no_simulator(tmp_path):
    """On a few tests, some of which need what is missing. tests/isolation.py holds every other to its markers."""
    run = ["test_a_nan_gradient_is_a_fault_except_for_padding", "test_faults_in_shared_bags", "test_reduce_overhead"]
    left_out = ["test_a_hot_row_that_overflows", "test_the_embedded_architectures", "test_a_walk_past_2_to_the_31"]
    keywords = " or ".join([*run, *left_out, "test_builtin_bases"])
    flags = ["--rehearse", "--jobs=1", "--report", tmp_path / "report.json", "-k", keywords]
    result = run_python(ROOT / "scripts" / "gpu-check", "survival", "tests", "sanitizer", "host-tests", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["rehearsal"], report["passed"]) == (True, True)
    assert [stage["status"] for stage in report["stages"].values()] == ["passed", "passed", "skipped", "passed"]
    assert report["stages"]["host-tests"]["counts"] == {"passed": 1}
    entries = Journal(tmp_path / report["stages"]["tests"]["journal"]).read()
    assert sorted((re.search(r"::(\w+)", test)[1], entry["outcome"]) for test, entry in entries.items()) == [
        (run[0], "passed"),
        (run[0], "passed"),
        (run[1], "passed"),
        (run[2], "skipped"),
    ]


def test_an_unmarked_test_has_no_network():
    proxies = urllib.request.getproxies()
    assert proxies["http"] == proxies["https"]
    assert proxies["http"].startswith("http://127.0.0.1:")
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(proxies["http"])


@pytest.mark.network
def test_a_marked_test_keeps_the_network():
    assert urllib.request.getproxies() == PROXIES


def test_an_unmarked_test_cannot_start_a_process_with_the_simulator():
    with pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.simulator"):
        run_script("import tests.simulator.device")


@pytest.mark.simulator
def test_using_the_simulator_unmarked_fails():
    with pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.simulator"), no_simulator():
        simulator()


def test_each_sanitized_test_exists():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in stages.SANITIZED_TESTS if not re.search(rf"def {name}\(.*\bdevice\b", sources)] == []


@pytest.mark.slow
def test_the_sanitized_tests_start_every_kernel():
    flags = ["-p", "tests.simulator.started_kernels", "--devices=simulated", "-m", "not slow"]
    result = run_python("-m", "pytest", "-q", *flags, "-k", " or ".join(stages.SANITIZED_TESTS), ROOT / "tests")
    assert result.returncode == 0, result.stdout
    started = set(re.search(r"^kernels: (.*)", result.stdout, re.MULTILINE)[1].split())
    assert kernels_in_the_source() - started == {"count_replay_kernel"}  # it is one increment, and runs only in a graph


def test_every_section_of_the_benchmark_is_run_or_excused():
    assert sorted([*stages.BENCHMARKED, *stages.NOT_BENCHMARKED]) == sorted(SECTIONS)


def test_the_sweep_covers_every_threshold():
    thresholds = sweep.read_thresholds()
    assert list(sweep.SWEEPS) == list(thresholds)
    for name, (values, pattern) in sweep.SWEEPS.items():
        default, lowest, highest = thresholds[name]
        assert all(lowest <= value <= highest and value != default for value in values)
        assert sweep.matching([{"op": w.op, "case": w.name} for w in WORKLOADS.values()], pattern), name


@pytest.fixture
def pool(tmp_path):
    """Runs a small suite of its own, and returns the result and each test's outcome in order."""
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    journal = Journal(tmp_path / "journal.jsonl")

    def pool(source, *flags, jobs=1, limit=math.inf, seconds=math.inf):
        (tmp_path / "test_it.py").write_text("import os, pytest, sys, time\n" + textwrap.dedent(source))
        command = [sys.executable, "-m", "pytest", "-c", str(tmp_path / "pytest.ini"), str(tmp_path), "--part=host"]
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # so no pytest-xdist
        result = run_tests([*command, *flags], journal, jobs, limit, time.monotonic() + seconds, **environment)
        return result, [(test.rpartition("::")[2], entry["outcome"]) for test, entry in journal.read().items()]

    return pool


def test_the_pool_goes_on_past_whatever_a_test_does(pool, tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    source = """
        from unittest import mock

        def test_fails():
            assert 1 + 1 == 3
        def test_crashes():
            os._exit(9)
        def test_hangs():
            time.sleep(1000)
        def test_ends_the_context():
            sys.modules["torch"] = mock.Mock(**{"cuda.synchronize.side_effect": RuntimeError("device-side assert")})
        def test_passes():
            assert "torch" not in sys.modules
        def test_skips():
            pytest.skip()
    """
    result, outcomes = pool(source, limit=4)
    assert outcomes == [
        ("test_broken.py", "failed"),
        ("test_fails", "failed"),
        ("test_crashes", "crashed"),
        ("test_hangs", "timed out"),
        ("test_ends_the_context", "failed"),
        ("test_passes", "passed"),
        ("test_skips", "skipped"),
    ]
    assert result["status"] == "failed"
    texts = ["no_such_module", "assert (1 + 1) == 3", "exit status: 9", "", "device-side assert"]
    assert all(text in failure["text"] for text, failure in zip(texts, result["failures"], strict=True))


def test_the_pool_skips_what_lacks_an_optional_library(pool, tmp_path):
    (tmp_path / "lightning.py").write_text("raise ModuleNotFoundError(f'No module named {__name__!r}')")
    (tmp_path / "test_callback.py").write_text("import lightning")
    result, outcomes = pool("def test_it(): import lightning")
    assert (result["status"], outcomes) == ("passed", [("test_callback.py", "skipped"), ("test_it", "skipped")])


def test_the_pool_runs_what_needs_a_gpu_first_and_then_one_case_of_each_test(pool):
    source = """
        @pytest.mark.parametrize("device", [1, 2])
        def test_a(device): pass
        @pytest.mark.parametrize("device", [1, 2])
        def test_b(device): pass
        @pytest.mark.gpu
        def test_c(): pass
        def test_on_the_host(): pass
    """
    _, outcomes = pool(source, "--part=device")
    assert [name for name, _ in outcomes] == ["test_c", "test_a[1]", "test_b[1]", "test_a[2]", "test_b[2]"]


def test_the_pool_resumes_and_runs_each_test_once(pool, tmp_path, monkeypatch):
    source = """
        @pytest.mark.parametrize("number", range(20))
        def test_it(number):
            if number == 5 and "HANGS" in os.environ:
                open(os.environ["HANGS"], "w").close()
                time.sleep(1000)
    """
    with monkeypatch.context() as patch:
        hangs, clock = tmp_path / "hangs", time.monotonic
        patch.setenv("HANGS", str(hangs))
        patch.setattr(time, "monotonic", lambda: clock() + 1000 * hangs.exists())  # the deadline comes just then
        result, _ = pool(source, seconds=500)
    assert (result["status"], result["counts"]) == ("unfinished", {"passed": 5, "not run": 15})
    result, _ = pool(source, jobs=2)
    assert (result["status"], result["counts"]) == ("passed", {"passed": 20})
    assert len((tmp_path / "journal.jsonl").read_text().splitlines()) == 20


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("", []),
        ("def test_it(): pass", ["--no-such-flag"]),
        ("def test_it(): import atexit; atexit.register(os._exit, 1)", []),
    ],
    ids=["no tests", "no start", "a bad exit status, as the sanitizer's"],
)
def test_the_pool_fails_without_a_failed_test(source, flags, pool):
    assert pool(source, *flags)[0]["status"] == "failed"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command with made-up stages, and returns its exit status and those that ran."""

    def command(*flags, is_built=True, **statuses):
        ran = []

        def run(_, name, earlier):
            ran.append(name)
            return {"status": statuses.get(name, "passed"), "output": ""}

        monkeypatch.setattr(stages.Stages, "run", run)
        monkeypatch.setattr(stages.Stages, "is_built", lambda _: is_built)
        return cli.main([f"--report={tmp_path / 'report.json'}", "--commit=a", *flags]), ran

    return command


def test_a_second_command_runs_only_what_the_first_did_not_finish(command, tmp_path):
    journal = tmp_path / "report.tests.jsonl"
    assert command("--seconds=1e-9") == (cli.UNFINISHED, [])
    assert command("--resume", tests="unfinished") == (cli.UNFINISHED, list(stages.DEFAULT_STAGES))
    journal.touch()
    assert command("--resume", tests="failed") == (1, ["tests"])
    assert command("--resume", is_built=False) == (1, ["build"])
    assert journal.exists()
    assert command() == (0, list(stages.DEFAULT_STAGES))
    assert not journal.exists()


def test_nothing_follows_a_failed_build(command):
    assert command(build="failed") == (1, ["build"])
    assert command("--resume") == (0, list(stages.DEFAULT_STAGES))


def test_a_rehearsal_is_never_resumed_as_a_real_run(command, capsys):
    command("--rehearse")
    with pytest.raises(SystemExit, match="2"):
        command("--resume")
    assert "its 'rehearsal' is True" in capsys.readouterr().err


def test_the_benchmark_resumes_at_the_section_that_was_cut_short(tmp_path, monkeypatch):
    ran, statuses = [], iter(["passed", "unfinished", *["passed"] * len(stages.BENCHMARKED)])

    def benchmark(_, section, *flags):
        ran.append(section.removeprefix("--section="))
        return {"status": next(statuses), "output": "", "report": {"targets": []}}

    monkeypatch.setattr(stages.Stages, "_benchmark", benchmark)
    runner = stages.Stages(True, tmp_path / "report.json", math.inf, 1, "", [])
    first = runner.benchmark({})
    assert (first["status"], runner.benchmark(first)["status"]) == ("unfinished", "passed")
    assert ran == [*stages.BENCHMARKED[:2], *stages.BENCHMARKED[1:]]
