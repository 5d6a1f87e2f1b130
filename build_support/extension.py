"""The one shared object: C++ through torch.utils.cpp_extension, and the CUDA half through nvcc.

CUDAExtension is not used because it ignores the toolkit beside a CPU-only torch, and refuses a
toolkit whose version is not torch's. With the stable ABI and a static runtime, neither matters.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import pybind11
from setuptools import Extension
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

from build_support.ninja import Plan
from build_support.toolkit import Toolkit, ToolkitError, find_toolkit, gencode_flags

CSRC = Path(__file__).resolve().parent.parent / "csrc"
WARNINGS = ["-Wall", "-Wextra"]


def binding_flags(library: str, cuda_version: str, architectures: list[str]) -> list[str]:
    """What csrc/ needs of the host compiler, wherever it is built."""
    return [
        "-std=c++17",
        "-fvisibility=hidden",
        f"-I{CSRC}",
        *(f"-isystem{folder}" for folder in [pybind11.get_include(), *include_paths()]),
        "-DTORCH_TARGET_VERSION=0x020b000000000000",  # the stable ABI of torch 2.11
        f"-DSAFEOPS_LIBRARY={library}",
        f'-DSAFEOPS_CUDA_VERSION="{cuda_version}"',
        f'-DSAFEOPS_CUDA_ARCHITECTURES="{" ".join(architectures)}"',
    ]


def sources(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in CSRC.glob(pattern))


def extension() -> Extension:
    paths = sources("core/*.cpp", "cpu/*.cpp", "bindings/ops.cpp", "bindings/module.cpp")
    module: Extension = CppExtension("safeops._C", [str(path.relative_to(CSRC.parent)) for path in paths])
    module.libraries = ["torch_cpu"]  # every stable symbol is there
    module.include_dirs = []  # they come back as system headers, whose warnings are not ours
    return module


def chosen_toolkit() -> Toolkit | None:
    """Applies SAFEOPS_CUDA: 1 demands a toolkit, 0 builds for the CPU, and unset takes what is there."""
    switch = os.environ.get("SAFEOPS_CUDA", "")
    if switch not in ("", "0", "1"):
        raise ToolkitError(f"SAFEOPS_CUDA is {switch!r}; it must be 0, 1 or unset")
    toolkit = None if switch == "0" else find_toolkit()
    if toolkit is None and switch == "1":
        raise ToolkitError("SAFEOPS_CUDA=1, but there is no CUDA toolkit: put nvcc on PATH, or set CUDA_HOME")
    return toolkit


class Build(BuildExtension):
    def build_extensions(self) -> None:
        try:
            toolkit = chosen_toolkit()
            architectures = toolkit.architectures(os.environ.get("TORCH_CUDA_ARCH_LIST")) if toolkit else []
        except ToolkitError as error:
            sys.exit(f"safeops: {error}. SAFEOPS_CUDA=0 builds for the CPU alone.")
        is_strict = os.environ.get("SAFEOPS_WERROR") == "1"

        (module,) = self.extensions
        flags = binding_flags("safeops", toolkit.release if toolkit else "", architectures)
        module.extra_compile_args = [*flags, "-O3", "-g0", *WARNINGS, *(["-Werror"] if is_strict else [])]
        if toolkit:
            _announce(f"building for the CPU and for CUDA {toolkit.release} ({' '.join(architectures)})")
            module.sources.append("csrc/bindings/device.cpp")
            module.extra_objects = [*self._compile_cuda(toolkit, architectures, is_strict), str(toolkit.runtime)]
            module.libraries += ["dl", "rt", "pthread"]
            module.extra_link_args = ["-Wl,--exclude-libs,ALL"]  # our runtime must not stand in for torch's
        else:
            reason = "SAFEOPS_CUDA=0" if os.environ.get("SAFEOPS_CUDA") == "0" else "no CUDA toolkit was found"
            _announce(f"building for the CPU only ({reason}); CUDA tensors will be refused")
            module.sources.append("csrc/bindings/no_cuda.cpp")
        super().build_extensions()

    def _compile_cuda(self, toolkit: Toolkit, architectures: list[str], is_strict: bool) -> list[str]:
        host_flags = ["-fPIC", "-fvisibility=hidden", *WARNINGS, *(["-Werror"] if is_strict else [])]
        command = [
            toolkit.nvcc,
            "-std=c++17",
            "-O3",
            "-DNDEBUG",
            f"-I{CSRC}",
            "-Xcompiler=" + ",".join(host_flags),
            "-Xfatbin=-compress-all",
            *gencode_flags(architectures),
            *(["-ccbin", os.environ["CXX"]] if "CXX" in os.environ else []),
            *(["-Werror=all-warnings"] if is_strict else []),
        ]
        plan = Plan(Path(self.build_temp, "cuda"))
        objects = [plan.compile(command, source, f"{source.stem}.o") for source in sources("cuda/*.cu")]
        plan.run()
        return [str(path) for path in objects]


def _announce(message: str) -> None:
    print(f"safeops: {message}", file=sys.stderr, flush=True)
