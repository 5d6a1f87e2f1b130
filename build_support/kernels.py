"""Plans libsafeops.so, the kernels, which include nothing of torch or Python.

So their objects serve every torch, every Python and every way of building. They are kept in build/objects, in
a folder for each compiler command, and a change of toolkit or architectures loses nothing.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from build_support.ninja import Plan
from build_support.recipe import recipe
from build_support.toolkit import Toolkit, gencode_flags

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"
WARNINGS = ["-Wall", "-Wextra"]
LIBRARY = "libsafeops.so"


def sources(*patterns: str, csrc: Path = CSRC) -> list[Path]:
    return sorted(path for pattern in patterns for path in csrc.glob(pattern))


def shared_plan(root: Path = ROOT) -> Plan:
    return Plan(root / "build" / "objects", commands_are_fixed=True)


def is_strict() -> bool:
    return os.environ.get("SAFEOPS_WERROR") == "1"


def warning_flags() -> list[str]:
    return [*WARNINGS, "-Werror"] if is_strict() else WARNINGS


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def users_flags(*variables: str) -> list[str]:
    return [flag for variable in variables for flag in shlex.split(os.environ.get(variable, ""))]


def cpu_objects(plan: Plan, csrc: Path = CSRC, flags: Sequence[str] = ()) -> list[Path]:
    """Those that every build has, with CUDA or without."""
    paths = sources("core/*.cpp", "cpu/*.cpp", "runtime/*.cpp", csrc=csrc)
    return _compile(plan, "cpu", _host_command(csrc, flags), [path for path in paths if path.name != "build_info.cpp"])


def library(
    plan: Plan,
    toolkit: Toolkit | None,
    architectures: list[str],
    csrc: Path = CSRC,
    flags: Sequence[str] = (),
    after: Sequence[Path] = (),
) -> Path:
    objects, command = cpu_objects(plan, csrc, flags), _host_command(csrc, flags)
    facts = {"VERSION": toolkit.release if toolkit else "", "ARCHITECTURES": " ".join(architectures)}
    defines = [f'-DSAFEOPS_CUDA_{name}="{value}"' for name, value in facts.items()]
    objects += _compile(plan, "info", [*command, *defines], [csrc / "runtime" / "build_info.cpp"])
    libraries = ["-ldl", "-lpthread"]
    if toolkit:
        command = _cuda_command(toolkit, architectures, csrc)
        objects += _compile(plan, f"cuda-{toolkit.release}", command, sources("cuda/*.cu", csrc=csrc))
        # Kept private: our runtime must not stand in for torch's.
        libraries = [str(toolkit.runtime), "-Wl,--exclude-libs,ALL", "-lrt", *libraries]
    else:
        objects += _compile(plan, "cpu", command, [csrc / "cuda" / "absent.cpp"])
    linker = [*host_compiler(), "-shared", f"-Wl,-soname,{LIBRARY}", *users_flags("CXXFLAGS", "LDFLAGS"), *flags]
    name = f"kernels-{recipe.digest(linker, objects, libraries)}/{LIBRARY}"
    return plan.link(linker, objects, libraries, name, after)


def _host_command(csrc: Path, flags: Sequence[str]) -> list[str]:
    fixed = ["-std=c++17", "-O3", "-DNDEBUG", "-fwrapv", "-fPIC", "-fvisibility=hidden", f"-I{csrc}"]
    return [*host_compiler(), *fixed, *warning_flags(), *users_flags("CXXFLAGS"), *flags]


def _cuda_command(toolkit: Toolkit, architectures: list[str], csrc: Path) -> list[str]:
    return [
        str(toolkit.nvcc),
        "-std=c++17",
        "-O3",
        "-DNDEBUG",
        f"-I{csrc}",
        "-Xcompiler=" + ",".join(["-fPIC", "-fvisibility=hidden", *warning_flags()]),
        "-Xfatbin=-compress-all",
        "-Wno-deprecated-gpu-targets",
        *gencode_flags(architectures),
        *(["-ccbin", host_compiler()[-1]] if os.environ.get("CXX") else []),  # past a launcher such as ccache
        *(["-Werror=all-warnings"] if is_strict() else []),
    ]


def _compile(plan: Plan, name: str, command: list[str], paths: list[Path]) -> list[Path]:
    folder = f"{name}-{recipe.digest(command)}"
    return [plan.compile(command, path, f"{folder}/{path.parent.name}_{path.stem}.o") for path in paths]


if __name__ == "__main__":  # `make demo` runs this while pip installs torch
    early = shared_plan()
    cpu_objects(early)
    early.run()
