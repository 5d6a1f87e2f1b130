#!/usr/bin/env python3
"""Runs the CPU tests from wheels: one wheel on three torches, and wheels for the oldest and the newest Python.

Arguments after `--` go to pytest, such as `-- tests/test_embedding.py -k padding`.
"""

from __future__ import annotations

import argparse
import os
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
from build_support.release.wheels import Target, build
from build_support.toolkit import ToolkitError
from build_support.versions import NEWEST_PYTHON, OLDEST_PYTHON

TORCHES = ["2.13.0", "2.11.0", "2.14.1"]  # the first builds the wheel, which then meets an older and a newer one
MATRIX = [
    *(f"{sysconfig.get_python_version()}:{torch}" for torch in TORCHES),
    f"{OLDEST_PYTHON}:2.11.0",
    f"{NEWEST_PYTHON}:2.14.1",
]
# Not the tests of building, which need the checkout and a toolkit.
PYTEST = ["-q", "--devices=cpu", "-m", "not slow", "--ignore=tests/test_install.py"]
PYTEST += ["--ignore=tests/test_machine_code.py", "--ignore=tests/test_wheels.py"]


def all_but_the_package(folder: str, names: list[str]) -> list[str]:
    unwanted = {"safeops", "build", "dist"} if Path(folder) == ROOT else {"__pycache__"}
    return [name for name in names if name in unwanted or name.startswith(".") or name.endswith(".egg-info")]


def passes(wheel: Path, python: Python, tools: Tools, pytest_arguments: list[str]) -> bool:
    with tempfile.TemporaryDirectory(prefix="safeops-compat-") as scratch:
        executable = python.clean_environment(Path(scratch))
        requirements = [wheel, "--requirement", ROOT / "requirements-test.txt"]
        tools.pip("installing the wheel", "install", "--no-compile", *requirements, on=executable)
        tests = shutil.copytree(ROOT, Path(scratch, "tests"), ignore=all_but_the_package)
        script = "import safeops, torch; print(safeops.__file__, torch.__version__)"
        found = run("importing the wheel", executable, "-c", script, cwd=tests).splitlines()[-1]
        if not found.startswith(scratch) or f" {python.torch}" not in found:
            raise ReleaseError(f"the tests would not meet the wheel and torch {python.torch}, but {found}")
        path = f"{executable.parent}{os.pathsep}{os.environ['PATH']}"
        command = [executable, "-m", "pytest", *PYTEST, *pytest_arguments]
        return subprocess.run(command, cwd=tests, env=environment(PATH=path), check=False).returncode == 0


def run_matrix(arguments: argparse.Namespace, scratch: Path) -> list[list[str]]:
    cache = arguments.cache.resolve()
    tools, toolkit = Tools.get(cache), None
    if arguments.cuda != "cpu":
        check_release(arguments.cuda)
        toolkit = get_toolkit(arguments.cuda, tools, cache)
    architectures = toolkit.architectures(os.environ.get("TORCH_CUDA_ARCH_LIST")) if toolkit else []
    pythons = [get_python(*pair.partition(":")[::2], tools, cache) for pair in dict.fromkeys(arguments.matrix)]
    wheels: dict[str, Path] = {}
    rows = []
    for python in pythons:
        if python.version not in wheels:
            target = Target(python, toolkit, architectures)
            say(f"building {target} with torch {python.torch}")
            wheels[python.version] = build(target, tools, Path(tempfile.mkdtemp(dir=scratch)))
        wheel = wheels[python.version]
        say(f"testing {wheel.name} on torch {python.torch}")
        result = "passed" if passes(wheel, python, tools, arguments.pytest) else "FAILED"
        rows.append([wheel.name, python.version, python.torch, result])
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--cuda", default="13.0", metavar="VERSION", help="the wheels' toolkit, or cpu (default: %(default)s)")
    add("--matrix", nargs="+", default=MATRIX, metavar="PYTHON:TORCH", help=f"default: {' '.join(MATRIX)}")
    add("--cache", type=Path, default=default_folder(), metavar="FOLDER", help="for downloads (default: %(default)s)")
    add("pytest", nargs="*", help="after --, for pytest")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="safeops-wheels-") as scratch:
            rows = run_matrix(arguments, Path(scratch))
    except (ReleaseError, ToolkitError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print_table([["wheel", "Python", "torch", "tests"], *rows])
    return 0 if all(row[-1] == "passed" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
