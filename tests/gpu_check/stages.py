"""Each stage is a method that takes its own result from an earlier command, or an empty one."""

from __future__ import annotations

import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.gpu_check import Result, process
from tests.gpu_check.journal import Journal
from tests.gpu_check.pool import run_tests
from tests.gpu_check.sweep import sweep

# The most informative first.
DEFAULT_STAGES = ("build", "survival", "tests", "sanitizer", "benchmark", "host-tests")
STAGES = (*DEFAULT_STAGES, "long-run", "sweep")
BENCHMARKED = ("tiny", "ops", "steps", "launch-bound", "generation", "distilgpt2", "compiled")
BENCHMARKED += ("reused", "scaling", "faults", "memory")
NOT_BENCHMARKED = {"launches": "it counts in the simulator", "loaders": "it runs on the host alone"}
# Seconds after which something counts as hung: several times what it should take.
LIMITS = {"build": 420, "script": 90, "test": 180, "benchmark": 360, "long-run": math.inf}
MARKERS = "not slow and not simulator and not network"
# Between them they start every kernel, with good data and with bad.
SANITIZED_TESTS = (
    "test_row_widths",
    "test_extreme_indices",
    "test_a_sum_that_overflows",
    "test_deterministic_mode",
    "test_faults_around_a_hot_row",
    "test_faults_in_stitched_rows",
    "test_faults_in_shared_bags",
    "test_counts_and_first_positions",
    "test_faults_in_a_ranked_sum",
    "test_faults_in_a_gather_of_low_rank",
    "test_the_last_duplicate_wins_in_deterministic_mode",
    "test_extremes_and_their_first_places",
    "test_softmaxes_and_a_bad_index",
    "test_several_subscripts",
    "test_values_are_scanned_with_the_subscripts",
    "test_the_gradient_of_bags",
    "test_means",
    "test_losses",
    "test_along_dimension_0",
    "test_a_bad_pointer",
    "test_stock_never_sees_a_survived_index",
    "test_past_a_fault",
)
SURVIVAL = """
import sys, torch, safeops
look_up = safeops.embedding if sys.argv[1] == "safeops" else torch.nn.functional.embedding
table = torch.ones(3, 2, device=sys.argv[2])
try:
    look_up(torch.tensor([7], device=sys.argv[2]), table).sum().item()
except Exception as error:
    print("caught", type(error).__name__, str(error).splitlines()[0])
try:
    print("alive", look_up(torch.tensor([1], device=sys.argv[2]), table).sum().item())
except Exception as error:
    print("dead", str(error).splitlines()[0])
"""


@dataclass(frozen=True)
class Stages:
    rehearses: bool
    report: Path
    deadline: float  # on the monotonic clock
    jobs: int
    keywords: str  # for pytest's -k
    thresholds: list[str]

    @property
    def device(self) -> str:
        return "cpu" if self.rehearses else "cuda"

    def run(self, name: str, earlier: Result) -> Result:
        if name != "build" and not self.rehearses and not torch.cuda.is_available():
            return {"status": "failed", "output": "torch sees no GPU"}
        return getattr(self, name.replace("-", "_"))(earlier)

    def is_built(self) -> bool:
        return self._execute([sys.executable, "-c", "import safeops"], "script")["status"] == "passed"

    def build(self, earlier: Result) -> Result:
        cards = {torch.cuda.get_device_capability(device) for device in range(torch.cuda.device_count())}
        architectures = ";".join(f"{major}.{minor}" for major, minor in sorted(cards or {(9, 0)}))
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        return self._execute(command, "build", SAFEOPS_CUDA="1", TORCH_CUDA_ARCH_LIST=architectures)

    def survival(self, earlier: Result) -> Result:
        runs = [
            self._execute([sys.executable, "-c", SURVIVAL, who, self.device], "script") for who in ("stock", "safeops")
        ]
        stock, ours = (run["output"] for run in runs)
        stock_is_as_expected = ("alive" if self.rehearses else "dead") in stock  # a CPU survives
        holds = stock_is_as_expected and "caught OutOfBoundsError" in ours and "alive 2.0" in ours
        status = "passed" if holds else "unfinished" if runs[-1]["status"] == "unfinished" else "failed"
        return {"status": status, "output": f"stock:\n{stock[-600:]}\nsafeops:\n{ours}"}

    def tests(self, earlier: Result) -> Result:
        return self._test("tests", "device", self.keywords)

    def host_tests(self, earlier: Result) -> Result:
        return self._test("host-tests", "host", self.keywords)

    def sanitizer(self, earlier: Result) -> Result:
        tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
        if tool is None or self.rehearses:
            return {"status": "skipped", "output": "compute-sanitizer needs a GPU and must be installed"}
        wrapper = [tool, "--tool", "memcheck", "--error-exitcode", "1"]
        script = "import torch; torch.ones(1).cuda().sum().item()"
        probe = self._execute([*wrapper, sys.executable, "-c", script], "script")
        if probe["status"] == "unfinished":
            return earlier | probe
        if probe["status"] != "passed":
            return {"status": "skipped", "output": f"compute-sanitizer fails on stock torch here:\n{probe['output']}"}
        # With torch's cache, an access past one tensor would land inside the same allocation.
        keywords = " or ".join(SANITIZED_TESTS)
        return self._test("sanitizer", "device", keywords, wrapper, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    def benchmark(self, earlier: Result) -> Result:
        """In "raise" for wall time; the benchmark itself takes kernel time from "defer"."""
        sections = dict(earlier.get("sections", {}))
        for name in BENCHMARKED:
            if name not in sections or sections[name]["status"] == "unfinished":
                sections[name] = self._benchmark(f"--section={name}", "--contender=copy")
                print(f"{name}: {sections[name]['status']}", flush=True)
                if sections[name]["status"] == "unfinished":
                    break
        statuses = {section["status"] for section in sections.values()}
        status = next(each for each in ("unfinished", "failed", "timed out", "passed") if each in statuses)
        failures = [section for section in sections.values() if section["status"] in ("failed", "timed out")]
        verdicts = [
            f"{target['target']}: {target['measured']:.2f}x, {'met' if target['met'] else 'missed'}"
            for section in sections.values()
            if section["status"] == "passed"
            for target in section["report"]["targets"]
        ]
        output = "\n".join([*verdicts, *(section["output"][-1500:] for section in failures)])
        return {"status": status, "output": output, "failures": len(failures), "sections": sections}

    def long_run(self, earlier: Result) -> Result:
        sizes = ["--faults=1000", "--calls=10000", "--sites=0"] if self.rehearses else []
        return self._execute([sys.executable, "-m", "tests.long_run", f"--device={self.device}", *sizes], "long-run")

    def sweep(self, earlier: Result) -> Result:
        return sweep(self.thresholds, earlier.get("results", []), self._benchmark)

    def _test(self, stage: str, part: str, keywords: str, wrapper: Sequence[str] = (), **environment: str) -> Result:
        journal = Journal(self._journal_path(stage))
        pytest = [*wrapper, sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        pytest += [f"--devices={self.device}", f"--part={part}", "-m", MARKERS, "-k", keywords]
        result = run_tests(pytest, journal, self.jobs, self._limit("test"), self.deadline, **environment)
        return result | {"journal": journal.path.name}

    def forget(self) -> None:
        """Removes what an earlier run left beside the report."""
        for stage in STAGES:
            self._journal_path(stage).unlink(missing_ok=True)

    def _journal_path(self, stage: str) -> Path:
        return self.report.with_suffix(f".{stage}.jsonl")

    def _benchmark(self, *flags: str, **environment: str) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "benchmark.json")
            command = [sys.executable, "-m", "benchmarks", f"--device={self.device}", f"--json={path}", *flags]
            command.append("--quick" if self.rehearses else "--rounds=9")
            result = self._execute(command, "benchmark", **environment)
            try:
                return result | {"report": json.loads(path.read_text())}
            except (OSError, ValueError):  # it failed early, or was stopped as it wrote
                return result | {"report": None}

    def _execute(self, command: list[str], kind: str, **environment: str) -> Result:
        return process.execute(command, self._limit(kind), self.deadline, **environment)

    def _limit(self, kind: str) -> float:
        return LIMITS[kind] * (10 if self.rehearses else 1)  # a rehearsal may have two cores
