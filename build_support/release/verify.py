"""Tries a wheel as a user would get it."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path

from build_support.kernels import ROOT
from build_support.release.process import ReleaseError, run
from build_support.release.tools import Tools
from build_support.release.wheels import Target
from build_support.toolkit import variant
from build_support.versions import numbers

MAX_BYTES = 30_000_000


def check_file(wheel: Path, label: str) -> None:
    """What the name and the list of contents can show."""
    if f"+{label}-" not in wheel.name or "-manylinux" not in wheel.name:
        raise ReleaseError(f"{wheel.name} is not tagged +{label} and manylinux")
    if (size := wheel.stat().st_size) >= MAX_BYTES:
        raise ReleaseError(f"the wheel is {size / 1e6:.1f} MB, and the limit is {MAX_BYTES / 1e6:.0f}")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    libraries = sorted(name for name in names if re.search(r"\.so(\.|$)", name))
    if len(libraries) != 1 or not libraries[0].startswith("safeops/_C."):
        raise ReleaseError(f"the wheel must hold our extension and no other library, but holds {libraries}")
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("safeops/**/*.py")} | {"safeops/py.typed"}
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
    check_file(wheel, variant(target.toolkit))
    python = target.python.clean_environment(scratch)
    tools.pip("installing the wheel", "install", "--no-index", wheel, on=python)

    # With the GPUs hidden, since the wheel may be for others than this machine's.
    command = python.with_name("safeops")
    report = run("`safeops info`", command, "info", cwd=scratch, CUDA_VISIBLE_DEVICES="")
    (library,) = scratch.glob("venv/lib/python*/site-packages/safeops/_C.*.so")
    built_for = f"CUDA {target.toolkit.release}" if target.toolkit else "the CPU only"
    if str(library.parent.resolve()) not in report or f"built for {built_for}" not in report:
        raise ReleaseError(f"`safeops info` does not describe a wheel for {built_for}\n{report}")
    demo = run("the demo", python, "-m", "safeops", "demo", cwd=scratch, CUDA_VISIBLE_DEVICES="")
    if "OutOfBoundsError" not in demo or "NonFiniteError" not in demo:
        raise ReleaseError(f"the demo did not catch its faults\n{demo}")

    embedded = embedded_architectures(library, tools) if target.toolkit else []
    with_ptx = {name.removesuffix("+PTX") for name in target.architectures if name.endswith("+PTX")}
    if set(embedded) != set(target.architectures) - with_ptx:
        raise ReleaseError(f"the wheel holds code for {' '.join(embedded)}, not {' '.join(target.architectures)}")
    return embedded
