"""Everything that needs a real GPU, with no network. Writes a JSON report, and each test's result as it comes.

It uses the Python that runs it, which needs torch, numpy, ninja, pytest and tqdm. It stops after nine
minutes, and the same command with --resume goes on from there.

Exit status: 0 if all passed, 1 if something failed, 3 if nothing has failed and some is still to run.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.gpu_check import ROOT, Result
from tests.gpu_check.stages import DEFAULT_STAGES, STAGES, Stages
from tests.gpu_check.sweep import SWEEPS

SECONDS = 540  # of a command's ten minutes
UNFINISHED = 3
_NOT_STARTED = {"status": "unfinished", "output": "not started", "seconds": 0}


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"no stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    path, seconds = arguments.report.resolve(), arguments.seconds or SECONDS * (10 if arguments.rehearse else 1)
    thresholds = arguments.threshold or list(SWEEPS)
    stages = Stages(arguments.rehearse, path, time.monotonic() + seconds, arguments.jobs, arguments.k, thresholds)

    report = _describe_run(arguments)
    if arguments.resume and path.exists():
        earlier = json.loads(path.read_text())
        if differing := [name for name, value in report.items() if earlier.get(name) != value]:
            parser.error(f"cannot resume {path}: its {differing[0]!r} is {earlier.get(differing[0])!r}")
        report = earlier
    else:
        stages.forget()
    path.parent.mkdir(parents=True, exist_ok=True)
    if arguments.rehearse:
        print("A rehearsal on the CPU: no result or figure below says anything of a GPU.")
    _run(stages, arguments.stages or list(DEFAULT_STAGES), report)

    results = report["stages"]
    print(", ".join(f"{name} {result['status']}" for name, result in results.items()))
    if any(result["status"] == "unfinished" for result in results.values()):
        print("To go on, run the same command with --resume.")
    print(f"report: {path}")
    has_failed = any(each["status"] in ("failed", "timed out") or each.get("failures") for each in results.values())
    return 0 if report["passed"] else 1 if has_failed else UNFINISHED


def _run(stages: Stages, names: list[str], report: Result) -> None:
    results = report["stages"] = dict.fromkeys(names, _NOT_STARTED) | report.get("stages", {})
    if "build" in names and (results["build"]["status"] != "passed" or not stages.is_built()):
        results["build"] = _NOT_STARTED  # a later command may be on a fresh machine
    _save(report, stages.report)
    for name in names:
        earlier, start = results[name], time.monotonic()
        if earlier["status"] != "unfinished" or start >= stages.deadline:
            continue
        print(f"== {name}", flush=True)
        result = results[name] = stages.run(name, earlier)
        result["seconds"] = round(earlier["seconds"] + time.monotonic() - start, 1)
        print(f"{result['output'][-2500:]}\n== {name}: {result['status']} in {result['seconds']} s\n", flush=True)
        _save(report, stages.report)
        if name == "build" and result["status"] != "passed":
            return  # the rest would test an old build, or none


def _save(report: Result, path: Path) -> None:
    report["passed"] = all(result["status"] in ("passed", "skipped") for result in report["stages"].values())
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(report, indent=2) + "\n")
    draft.replace(path)


def _describe_run(arguments: argparse.Namespace) -> Result:
    """What every command that adds to one report must have in common."""
    return {
        "rehearsal": arguments.rehearse,
        "gpus": [torch.cuda.get_device_name(device) for device in range(torch.cuda.device_count())],
        "commit": arguments.commit,
        "torch": str(torch.__version__),
        "python": sys.version.split()[0],
        "keywords": arguments.k,
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "stages", nargs="*", metavar="stage", help=f"some of {', '.join(STAGES)}; by default all but the last two"
    )
    parser.add_argument("--resume", action="store_true", help="keep the report's results, and run what it lacks")
    parser.add_argument("--seconds", type=float, help=f"when to stop; by default {SECONDS}")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="by default one for each core")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="as pytest's, for tests and host-tests")
    parser.add_argument("--threshold", action="append", choices=SWEEPS, metavar="NAME", help="sweep only these")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.json")
    parser.add_argument("--commit", default=git_commit(), help="for the report, where the tree has no .git")
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU; says nothing of a GPU")
    return parser


def git_commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    if shutil.which("git") is None:
        return None
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout.strip() or None
