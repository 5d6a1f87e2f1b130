"""Compiles the kernels, which include nothing of torch or Python.

So their objects serve every Python and every way of building. They are kept in build/objects, in
a folder for each compiler command, and a change of toolkit or architectures loses nothing.
"""

from __future__ import annotations

import hashlib
import os
import shlex
from pathlib import Path

from build_support.ninja import Plan
from build_support.toolkit import Toolkit, gencode_flags

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"
WARNINGS = ["-Wall", "-Wextra"]
THREAD_POOL = CSRC / "cpu" / "platform.cpp"  # the one file among the kernels that calls torch


def sources(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in CSRC.glob(pattern))


def is_strict() -> bool:
    return os.environ.get("SAFEOPS_WERROR") == "1"


def warning_flags() -> list[str]:
    return [*WARNINGS, "-Werror"] if is_strict() else WARNINGS


def cpu_objects() -> list[Path]:
    command = [
        *host_compiler(),
        "-std=c++17",
        "-O3",
        "-DNDEBUG",
        "-fwrapv",
        "-fPIC",
        "-fvisibility=hidden",
        f"-I{CSRC}",
    ]
    command += [*warning_flags(), *shlex.split(os.environ.get("CXXFLAGS", ""))]
    return _compile("cpu", command, [path for path in sources("core/*.cpp", "cpu/*.cpp") if path != THREAD_POOL])


def cuda_objects(toolkit: Toolkit, architectures: list[str]) -> list[Path]:
    command = [
        str(toolkit.nvcc),
        "-std=c++17",
        "-O3",
        "-DNDEBUG",
        f"-I{CSRC}",
        "-Xcompiler=" + ",".join(["-fPIC", "-fvisibility=hidden", *warning_flags()]),
        "-Xfatbin=-compress-all",
        "-Wno-deprecated-gpu-targets",
        *gencode_flags(architectures),
        *(["-ccbin", host_compiler()[-1]] if os.environ.get("CXX") else []),  # past a launcher such as ccache
        *(["-Werror=all-warnings"] if is_strict() else []),
    ]
    return _compile(f"cuda-{toolkit.release}", command, sources("cuda/*.cu"))


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _compile(name: str, command: list[str], paths: list[Path]) -> list[Path]:
    digest = hashlib.sha256(shlex.join(command).encode()).hexdigest()[:8]
    plan = Plan(ROOT / "build" / "objects" / f"{name}-{digest}", commands_are_fixed=True)
    objects = [plan.compile(command, path, f"{path.parent.name}_{path.stem}.o") for path in paths]
    plan.run()
    return objects
