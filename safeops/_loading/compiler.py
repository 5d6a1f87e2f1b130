"""Compiles the binding for the running torch, with torch.utils.cpp_extension."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from safeops._loading import recipe
from safeops._loading.installation import KERNELS, SOURCE

# In a process of its own, because `load` also imports what it built, and a process can hold only one copy.
# That import proves the binding before it is cached.
_BUILD = """
import ctypes, json, sys
sys.path[:], kernels, arguments = json.load(sys.stdin)
from torch.utils.cpp_extension import load
ctypes.CDLL(kernels)
load(**arguments)
"""
_ERRORS_SHOWN = 5


class BuildError(Exception):
    """Its text says what to do."""


def require_tools() -> None:
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        raise BuildError(
            f"There is no C++ compiler: {compiler!r} was not found. Install GCC 11 or later "
            "(`apt install g++`, or `dnf install gcc-c++`), or name one in CXX."
        )
    if not shutil.which("ninja", path=_search_path()):
        raise BuildError("There is no ninja: pip install ninja")
    if not Path(headers := sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        raise BuildError(
            f"Python's headers are not in {headers}. Install them (`apt install python3-dev`, or "
            "`dnf install python3-devel`)."
        )


def build(folder: Path, log: Path) -> Path:
    """Returns the binding, which is in `folder`."""
    arguments = {
        "name": "_C",
        "sources": [str(recipe.write_unit(name, SOURCE, folder)) for name in recipe.UNITS],
        "extra_cflags": recipe.COMPILE_FLAGS,
        "extra_ldflags": [shlex.quote(str(KERNELS)), *recipe.LINK_FLAGS],
        "extra_include_paths": [str(SOURCE)],
        "build_directory": str(folder),
        "verbose": True,
    }
    # Under `safeops run` the child would import safeops, and wait for the lock that we hold.
    environment = {name: value for name, value in os.environ.items() if name != "SAFEOPS_RUN"}
    environment |= {"PATH": _search_path(), "TMPDIR": str(folder)}
    # A compiler cache needs a writable home, and has nothing to give a build in a new folder. torch puts one in front
    # of the compiler if it finds one, and some systems install ccache as the compiler itself.
    environment |= {"TORCH_NO_COMPILER_WRAPPER": "1", "CCACHE_DISABLE": "1"}
    with log.open("wb") as output:
        request = json.dumps([list(map(str, sys.path)), str(KERNELS), arguments]).encode()
        command = [sys.executable, "-c", _BUILD]
        result = subprocess.run(command, input=request, stdout=output, stderr=output, env=environment, check=False)
    if result.returncode != 0:
        errors = [line for line in log.read_text(errors="replace").splitlines() if " error: " in line]
        raise BuildError(
            "The build failed. It needs a C++20 compiler, such as GCC 11 or later, which CXX can name; or this torch "
            f"needs a newer safeops. The whole output is in {log}"
            + "".join(f"\n  {line}" for line in errors[:_ERRORS_SHOWN])
        )
    binding = folder / "_C.so"
    with binding.open("rb") as file:
        os.fsync(file.fileno())  # or a power cut could leave the cache an empty file
    return binding


def _search_path() -> str:
    """With the folder of pip's ninja, which is not on PATH unless its environment was activated."""
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    return os.pathsep.join([*folders, sysconfig.get_path("scripts", "posix_user")])
