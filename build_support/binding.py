"""Plans the binding, `safeops._C`, for one minor version of torch. It needs no CUDA toolkit."""

from __future__ import annotations

import importlib.machinery
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from build_support.kernels import host_compiler, users_flags, warning_flags
from build_support.ninja import Plan
from build_support.recipe import recipe
from build_support.torches import Torch

NAME = f"_C{importlib.machinery.EXTENSION_SUFFIXES[0]}"


def objects(plan: Plan, torch: Torch, csrc: Path, flags: Sequence[str] = ()) -> list[Path]:
    command = [*host_compiler(), *recipe.COMPILE_FLAGS, "-fPIC", f"-I{csrc}", *warning_flags()]
    command += [*users_flags("CXXFLAGS"), *flags]
    # Named by the release, not by where its headers are, so that every Python's copy of it shares the objects.
    folder = f"torch{torch.version}-{recipe.digest(command, torch.release)}"
    command += [f"-isystem{path}" for path in torch.include_paths]
    built = []
    for unit in recipe.UNITS:
        source = recipe.write_unit(unit, csrc, plan.folder / folder)
        headers, name = [], unit
        if unit == "python":
            headers = [f"-isystem{sysconfig.get_path('include', 'posix_prefix')}"]
            name = sysconfig.get_config_var("SOABI")
        title = f"the binding to torch {torch.version} ({unit})"
        built.append(plan.compile([*command, *headers], source, f"{folder}/{name}.o", title))
    return built


def link(plan: Plan, torch: Torch, objects: list[Path], kernels: Path, flags: Sequence[str] = ()) -> Path:
    # Not Python's own link command, which can name this machine's folders.
    linker = [*host_compiler(), "-shared", *recipe.LINK_FLAGS, "-Wl,-rpath,$ORIGIN/.."]
    linker += [*users_flags("CXXFLAGS", "LDFLAGS"), *flags]
    libraries = [*(f"-L{path}" for path in torch.library_paths), *(f"-l{name}" for name in recipe.TORCH_LIBRARIES)]
    inputs = [*objects, kernels]
    return plan.link(linker, inputs, libraries, f"binding-{recipe.digest(linker, inputs)}/{NAME}")
