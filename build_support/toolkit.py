"""Finds a CUDA toolkit, and chooses the architectures to build for."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# What torch's own wheels cover; a toolkit keeps the ones that it knows.
_DEFAULT_ARCHITECTURES = ("7.0", "7.5", "8.0", "8.6", "9.0", "10.0", "12.0")
OLDEST_TOOLKIT = (12, 1)  # vector atomics


class ToolkitError(Exception):
    """The toolkit, or what was asked of it, cannot be used."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: tuple[int, int]
    include: Path
    runtime: Path  # libcudart_static.a

    @classmethod
    def at(cls, nvcc: Path) -> Toolkit:
        """Asks nvcc itself where it lives, since the one on PATH may be a wrapper."""
        release = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
        here = re.search(r"#\$ _HERE_=(.*)", _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
        if not release or not here:
            raise ToolkitError(f"{nvcc} does not answer like nvcc")
        version = (int(release[1]), int(release[2]))
        if version < OLDEST_TOOLKIT:
            raise ToolkitError(f"{nvcc} is CUDA {release[1]}.{release[2]}; safeops needs 12.1 or later")
        root = Path(here[1].strip()).resolve().parent
        header = _find(root, "cuda_runtime.h", "include", "targets/*/include", "../../../include")
        runtime = _find(root, "libcudart_static.a", "lib64", "lib", "targets/*/lib", "../../*-linux-gnu")
        return cls(nvcc, version, header.parent, runtime)

    @property
    def release(self) -> str:
        return "{}.{}".format(*self.version)

    def architectures(self, requested: str | None) -> list[str]:
        """Parses a TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX". The GPUs of this machine play no part."""
        known = {f"{code[:-1]}.{code[-1]}" for code in re.findall(r"sm_(\d+)", _output(self.nvcc, "--list-gpu-code"))}
        known = {name for name in known if float(name) >= 7.0}
        names = list(dict.fromkeys(re.findall(r"[^;,\s]+", requested or "")))
        if not names:
            names = [name for name in _DEFAULT_ARCHITECTURES if name in known]
            return [*names[:-1], names[-1] + "+PTX"]
        for name in names:
            if name.removesuffix("+PTX").rstrip("af") not in known:
                choices = ", ".join(sorted(known, key=float))
                raise ToolkitError(f"CUDA {self.release} cannot build safeops for {name!r}; choose from {choices}")
        return names


def gencode_flags(architectures: list[str]) -> list[str]:
    flags = []
    for name in architectures:
        code = name.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{code},code=sm_{code}")
        if name.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{code},code=compute_{code}")
    return flags


def find_toolkit() -> Toolkit | None:
    """CUDA_HOME if it is set; else nvcc on PATH, /usr/local/cuda, or NVIDIA's Python packages."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        nvcc = Path(home, "bin", "nvcc")
        if not nvcc.is_file():
            raise ToolkitError(f"CUDA_HOME is {home}, which has no bin/nvcc")
        return Toolkit.at(nvcc)
    return next((Toolkit.at(nvcc) for nvcc in _candidates() if nvcc.is_file()), None)


def chosen_toolkit() -> Toolkit | None:
    """Applies SAFEOPS_CUDA: 1 demands a toolkit, 0 builds for the CPU, and unset takes what is there."""
    switch = os.environ.get("SAFEOPS_CUDA", "")
    if switch not in ("", "0", "1"):
        raise ToolkitError(f"SAFEOPS_CUDA is {switch!r}; it must be 0, 1 or unset")
    toolkit = None if switch == "0" else find_toolkit()
    if toolkit is None and switch == "1":
        raise ToolkitError("SAFEOPS_CUDA=1, but there is no CUDA toolkit: put nvcc on PATH, or set CUDA_HOME")
    return toolkit


def installed_toolkit(release: str) -> Toolkit | None:
    """A usable toolkit of exactly this release, from any of the usual places."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    named = [Path(home, "bin", "nvcc") for home in homes if home]
    for nvcc in [*named, *_candidates(), Path(f"/usr/local/cuda-{release}/bin/nvcc")]:
        with contextlib.suppress(ToolkitError):
            if nvcc.is_file() and (toolkit := Toolkit.at(nvcc)).release == release:
                return toolkit
    return None


def variant(toolkit: Toolkit | None) -> str:
    """The local version that marks a build, as torch's are marked."""
    return "cu{}{}".format(*toolkit.version) if toolkit else "cpu"


def _candidates() -> Iterator[Path]:
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    yield Path("/usr/local/cuda/bin/nvcc")
    for folder in sys.path:
        yield from Path(folder).glob("nvidia/cu*/bin/nvcc")


def _find(root: Path, name: str, *folders: str) -> Path:
    for folder in folders:
        for path in root.glob(f"{folder}/{name}"):
            return path.resolve()
    raise ToolkitError(f"the CUDA toolkit in {root} has no {name}")


def _output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False).stdout
