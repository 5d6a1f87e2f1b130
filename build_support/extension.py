"""The one shared object: bindings through torch.utils.cpp_extension, linked with the kernels.

CUDAExtension is not used because it ignores the toolkit beside a CPU-only torch, and refuses a
toolkit whose version is not torch's. With the stable ABI and a static runtime, neither matters.
"""

from __future__ import annotations

import os
import sys

import pybind11
from setuptools import Extension
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

from build_support.kernels import CSRC, ROOT, THREAD_POOL, WARNINGS, cpu_objects, cuda_objects, sources, warning_flags
from build_support.toolkit import Toolkit

__all__ = ["CSRC", "WARNINGS", "Build", "binding_flags", "extension", "sources"]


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


def extension(toolkit: Toolkit | None, architectures: list[str]) -> Extension:
    device = "bindings/device.cpp" if toolkit else "bindings/no_cuda.cpp"
    paths = [*sources("bindings/module.cpp", "bindings/ops.cpp", device), THREAD_POOL]
    module: Extension = CppExtension("safeops._C", [str(path.relative_to(ROOT)) for path in paths])
    module.libraries = ["torch_cpu"]  # every stable symbol is there
    module.include_dirs = []  # they come back as system headers, whose warnings are not ours
    flags = binding_flags("safeops", toolkit.release if toolkit else "", architectures)
    module.extra_compile_args = [*flags, "-O3", "-g0", *warning_flags()]
    if toolkit:
        module.libraries += ["dl", "rt", "pthread"]
        module.extra_link_args = ["-Wl,--exclude-libs,ALL"]  # our runtime must not stand in for torch's
    module.toolkit, module.architectures = toolkit, architectures
    return module


class Build(BuildExtension):
    def build_extensions(self) -> None:
        (module,) = self.extensions
        if toolkit := module.toolkit:
            _announce(f"building for the CPU and for CUDA {toolkit.release} ({' '.join(module.architectures)})")
            objects = [*cpu_objects(), *cuda_objects(toolkit, module.architectures), toolkit.runtime]
        else:
            reason = "SAFEOPS_CUDA=0" if os.environ.get("SAFEOPS_CUDA") == "0" else "no CUDA toolkit was found"
            _announce(f"building for the CPU only ({reason}); CUDA tensors will be refused")
            objects = cpu_objects()
        module.extra_objects = [str(path) for path in objects]
        self.force = True  # setuptools does not see that an object has changed
        super().build_extensions()


def _announce(message: str) -> None:
    print(f"safeops: {message}", file=sys.stderr, flush=True)
