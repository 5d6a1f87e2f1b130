#!/usr/bin/env python3
"""Runs the tests from installed wheels: one wheel on each minor version of torch, and the oldest and newest Python.

    python scripts/compat.py --torch 2.11 2.14 --wheel dist/safeops-0.1.0+cu130-cp311-*.whl

Arguments after `--` go to pytest, such as `-- -x -k padding`.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from build_support.kernels import ROOT
from build_support.release.cache import default_folder
from build_support.release.process import ReleaseError, environment, print_table, run, say
from build_support.release.pythons import Python, get_python
from build_support.release.toolkits import check_release, get_toolkit
from build_support.release.tools import Tools
from build_support.release.verify import NO_COMPILER
from build_support.release.wheels import Target, build
from build_support.toolkit import Toolkit, ToolkitError
from build_support.versions import NEWEST_PYTHON, OLDEST_PYTHON, TORCH_RELEASES, torch_releases
from tests.simulator import FOLDER as SIMULATOR

THIS_PYTHON = sysconfig.get_python_version()
MINORS = list(dict.fromkeys(release.rpartition(".")[0] for release in TORCH_RELEASES))
OTHER_PYTHONS = [f"{OLDEST_PYTHON}:{MINORS[0]}", f"{NEWEST_PYTHON}:{MINORS[-1]}"]
WHEELS = ROOT / "build" / "compat"
# Not the tests of building, which are about the checkout and a toolkit, whatever the torch.
LEFT_OUT = [
    *(f"packaging/test_{name}.py" for name in ("building", "install", "wheels", "workflow")),
    "kernels/test_machine_code.py",
    "faults/test_races.py",
]
PYTEST = ["-q", "-m", "not slow"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, choice = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    choice("--torch", nargs="+", metavar="VERSION", help="only these, on one Python; 2.12 means its latest release")
    choice("--matrix", nargs="+", metavar="PYTHON:TORCH", help=f"default: each minor, and {' '.join(OTHER_PYTHONS)}")
    add("--wheel", type=Path, help=f"test this one, with its Python, and build none into {WHEELS.relative_to(ROOT)}")
    add("--cuda", default="13.0", metavar="VERSION", help="the toolkit, or cpu, which also leaves the simulator out")
    add("--cache", type=Path, default=default_folder(), metavar="FOLDER", help="for downloads (default: %(default)s)")
    add("pytest", nargs="*", help="after --, for pytest")
    arguments = parser.parse_args()
    python = THIS_PYTHON
    if arguments.wheel:
        if not arguments.wheel.is_file() or not (tag := re.search(r"-cp3(\d+)-", arguments.wheel.name)):
            parser.error(f"{arguments.wheel} is not a wheel of safeops")
        python, arguments.wheel = f"3.{tag[1]}", arguments.wheel.resolve()
        arguments.cuda = "cpu" if "+cpu-" in arguments.wheel.name else arguments.cuda
    if not arguments.matrix:
        arguments.matrix = [f"{python}:{torch}" for torch in arguments.torch or MINORS]
        arguments.matrix += [] if arguments.torch or arguments.wheel else OTHER_PYTHONS
    return arguments


def all_but_the_package(folder: str, names: list[str]) -> list[str]:
    unwanted = {"safeops", "build", "dist"} if Path(folder) == ROOT else {"__pycache__"}
    return [name for name in names if name in unwanted or name.startswith(".") or name.endswith(".egg-info")]


def passes(wheel: Path, python: Python, tools: Tools, simulates: bool, pytest_arguments: list[str]) -> bool:
    with tempfile.TemporaryDirectory(prefix="safeops-compat-") as scratch:
        executable = python.clean_environment(Path(scratch))
        requirements = [wheel, "--requirement", ROOT / "requirements-test.txt"]
        tools.pip("installing the wheel", "install", "--no-compile", *requirements, on=executable)
        tests = shutil.copytree(ROOT, Path(scratch, "tests"), ignore=all_but_the_package)
        if simulates:
            shutil.copytree(SIMULATOR, tests / SIMULATOR.relative_to(ROOT), ignore=shutil.ignore_patterns("*.o", "*.d"))

        settings = {"SAFEOPS_CACHE_DIR": f"{scratch}/cache"}
        limits = NO_COMPILER if python.torch.partition("+")[0] in TORCH_RELEASES else {}
        script = "import safeops, torch; print(safeops.__file__, torch.__version__)"
        found = run("importing the wheel", executable, "-c", script, cwd=tests, **settings, **limits).splitlines()[-1]
        if not found.startswith(scratch) or f" {python.torch}" not in found:
            raise ReleaseError(f"the tests would not meet the wheel and torch {python.torch}, but {found}")

        settings["PATH"] = f"{executable.parent}{os.pathsep}{os.environ['PATH']}"
        # As a variable, which the rehearsal of gpu-check passes on to a pytest of its own.
        settings["PYTEST_ADDOPTS"] = " ".join(f"--ignore=tests/{name}" for name in LEFT_OUT)
        devices = "--devices=cpu,simulated" if simulates else "--devices=cpu"
        command = [executable, "-m", "pytest", *PYTEST, devices, *pytest_arguments]
        return subprocess.run(command, cwd=tests, env=environment(**settings), check=False).returncode == 0


def build_wheel(pythons: list[Python], toolkit: Toolkit | None, tools: Tools) -> Path:
    target = Target(pythons, toolkit, toolkit.architectures(os.environ.get("TORCH_CUDA_ARCH_LIST")) if toolkit else [])
    say(f"building {target} with torch {', '.join(python.torch for python in pythons)}")
    WHEELS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="safeops-wheel-") as scratch:
        return Path(shutil.copy(build(target, tools, Path(scratch)), WHEELS))


def run_matrix(arguments: argparse.Namespace) -> list[list[str]]:
    cache = arguments.cache.resolve()
    tools, toolkit = Tools.get(cache), None
    if arguments.cuda != "cpu":
        check_release(arguments.cuda)
        toolkit = get_toolkit(arguments.cuda, tools, cache)
    groups: dict[str, list[Python]] = {}
    for name, _, torch in (pair.partition(":") for pair in dict.fromkeys(arguments.matrix)):
        python = get_python(name, torch_releases(torch)[-1], tools, cache)
        groups.setdefault(python.version, []).append(python)
    if toolkit:
        say("building the simulator")
        home = str(toolkit.nvcc.parent.parent)
        run("building the simulator", sys.executable, "-m", "tests.simulator.build", cwd=ROOT, CUDA_HOME=home)
    rows = []
    for pythons in groups.values():
        wheel = arguments.wheel or build_wheel(pythons, toolkit, tools)
        for python in pythons:
            say(f"testing {wheel} on torch {python.torch}")
            try:
                result = "passed" if passes(wheel, python, tools, bool(toolkit), arguments.pytest) else "FAILED"
            except ReleaseError as error:  # the other torches still get their turn
                print(f"error: {error}", file=sys.stderr, flush=True)
                result = f"FAILED: {str(error).splitlines()[0]}"
            rows.append([wheel.name, python.version, python.torch, result])
    return rows


def main() -> int:
    try:
        rows = run_matrix(parse_arguments())
    except (ReleaseError, ToolkitError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print_table([["wheel", "Python", "torch", "tests"], *rows])
    return 0 if all(row[-1] == "passed" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
