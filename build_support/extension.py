"""setuptools' `build_ext` for the kernels and the binding.

torch.utils.cpp_extension says where torch is and whether the compiler suits it, but ninja runs our own plan.
BuildExtension would compile one extension after another, for one torch, and CUDAExtension ignores the toolkit beside
a CPU-only torch and refuses one whose version is not torch's. With a static runtime, neither matters.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from torch.utils.cpp_extension import get_compiler_abi_compatibility_and_version

from build_support import package
from build_support.kernels import ROOT, host_compiler
from build_support.toolkit import Toolkit
from build_support.torches import chosen_torches


class Native(Extension):
    """Everything that is compiled."""

    def __init__(self, toolkit: Toolkit | None, architectures: list[str]) -> None:
        super().__init__("safeops._C", sources=[])
        self.toolkit, self.architectures = toolkit, architectures


class Build(build_ext):
    def run(self) -> None:
        (native,) = self.extensions
        compiler = host_compiler()[-1]
        if not shutil.which(compiler):
            sys.exit(f"safeops: there is no C++ compiler: {compiler!r} was not found. Install g++, or name one in CXX.")
        get_compiler_abi_compatibility_and_version(compiler)  # it warns
        if toolkit := native.toolkit:
            _announce(f"building for the CPU and for CUDA {toolkit.release} ({' '.join(native.architectures)})")
        else:
            reason = "SAFEOPS_CUDA=0" if os.environ.get("SAFEOPS_CUDA") == "0" else "no CUDA toolkit was found"
            _announce(f"building for the CPU only ({reason}); CUDA tensors will be refused")
        if not self.inplace:
            shutil.rmtree(self._folder(), ignore_errors=True)  # a wheel takes no binding of an earlier build
        try:
            package.build(self._folder(), chosen_torches(), toolkit, native.architectures)
        except subprocess.CalledProcessError:
            sys.exit("safeops: the build failed; the compiler's errors are above")

    def get_outputs(self) -> list[str]:
        return list(self._files())

    def get_output_mapping(self) -> dict[str, str]:
        """For a strict editable install, which links to each file."""
        return self._files() if self.inplace else {}

    def _folder(self) -> Path:
        return Path(ROOT if self.inplace else self.build_lib, package.FOLDER)

    def _files(self) -> dict[str, str]:
        """From the place of each in a wheel to where it is."""
        folder = self._folder()
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {str(Path(self.build_lib, package.FOLDER, path.relative_to(folder))): str(path) for path in paths}


def _announce(message: str) -> None:
    print(f"safeops: {message}", file=sys.stderr, flush=True)
