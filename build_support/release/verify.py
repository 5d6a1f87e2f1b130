"""Tries a wheel as a user would get it."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path

from build_support import package
from build_support.kernels import LIBRARY, ROOT
from build_support.release.process import ReleaseError, run, say
from build_support.release.pythons import Python
from build_support.release.tools import Tools
from build_support.release.wheels import Target
from build_support.toolkit import variant
from build_support.versions import numbers

MAX_BYTES = 30_000_000
NO_COMPILER = {"CXX": "no-compiler-is-allowed"}


def check_file(wheel: Path, label: str, torches: list[str]) -> None:
    """What the name and the list of contents can show."""
    if f"+{label}-" not in wheel.name or "-manylinux" not in wheel.name:
        raise ReleaseError(f"{wheel.name} is not tagged +{label} and manylinux")
    if (size := wheel.stat().st_size) >= MAX_BYTES:
        raise ReleaseError(f"the wheel is {size / 1e6:.1f} MB, and the limit is {MAX_BYTES / 1e6:.0f}")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    libraries = sorted(name for name in names if re.search(r"\.so(\.|$)", name))
    minors = {"{}.{}".format(*numbers(torch)) for torch in torches}
    wanted = [f"{package.FOLDER}/{name}" for name in (LIBRARY, *(f"torch{minor}/_C.so" for minor in minors))]
    if sorted(re.sub(r"/_C\.[\w-]+\.so$", "/_C.so", name) for name in libraries) != sorted(wanted):
        raise ReleaseError(
            f"the wheel must hold our kernels, a binding for each of torch {', '.join(sorted(minors))} and no other "
            f"library, but holds {libraries}"
        )
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("safeops/**/*.py")} | {"safeops/py.typed"}
    sources |= {f"{package.FOLDER}/{path.relative_to(ROOT)}" for path in package.binding_sources()}
    sources |= {f"{package.FOLDER}/{package.MANIFEST}", "pytest_safeops.py"}
    if missing := sorted(sources - names):
        raise ReleaseError(f"the wheel lacks {', '.join(missing)}")


def embedded_architectures(library: Path, tools: Tools) -> list[str]:
    """Read from the machine code, and written as in TORCH_CUDA_ARCH_LIST."""
    listing = tools.cuobjdump("--list-elf", "--list-ptx", library)
    found = set(re.findall(r"sm_(\d+)(\d[af]?)\.(cubin|ptx)", listing))
    names = {f"{major}.{minor}" + "+PTX" * ((major, minor, "ptx") in found) for major, minor, _ in found}
    return sorted(names, key=lambda name: (numbers(name), name))


def verify(wheel: Path, target: Target, tools: Tools, scratch: Path) -> list[str]:
    """Returns the architectures that the wheel really holds."""
    check_file(wheel, variant(target.toolkit), [python.torch for python in target.pythons])
    built_for = f"CUDA {target.toolkit.release}" if target.toolkit else "the CPU only"
    for number, python in enumerate(target.pythons):
        say(f"  trying it on torch {python.torch}")
        library = _try_on(python, wheel, built_for, tools, scratch / f"trial{number}")

    embedded = embedded_architectures(library, tools) if target.toolkit else []
    with_ptx = {name.removesuffix("+PTX") for name in target.architectures if name.endswith("+PTX")}
    if set(embedded) != set(target.architectures) - with_ptx:
        raise ReleaseError(f"the wheel holds code for {' '.join(embedded)}, not {' '.join(target.architectures)}")
    return embedded


def _try_on(base: Python, wheel: Path, built_for: str, tools: Tools, folder: Path) -> Path:
    """Returns the installed kernels."""
    python = base.clean_environment(folder)
    tools.pip("installing the wheel", "install", "--no-index", "--no-deps", wheel, on=python)
    (library,) = folder.glob(f"venv/lib/python*/site-packages/{package.FOLDER}/{LIBRARY}")

    # With the GPUs hidden, since the wheel may be for others than this machine's.
    settings = {"CUDA_VISIBLE_DEVICES": "", "SAFEOPS_CACHE_DIR": str(folder / "cache"), **NO_COMPILER}
    report = run(f"`safeops info` on torch {base.torch}", python.with_name("safeops"), "info", cwd=folder, **settings)
    if str(library.parent.resolve()) not in report or f"built for {built_for}" not in report:
        raise ReleaseError(f"`safeops info` does not describe a wheel for {built_for}\n{report}")
    demo = run(f"the demo on torch {base.torch}", python, "-m", "safeops", "demo", cwd=folder, **settings)
    if "OutOfBoundsError" not in demo or "NonFiniteError" not in demo:
        raise ReleaseError(f"the demo did not catch its faults on torch {base.torch}\n{demo}")
    return library
