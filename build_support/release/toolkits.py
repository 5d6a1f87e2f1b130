"""Gets the CUDA toolkit of a given release."""

from __future__ import annotations

import re
from pathlib import Path

from build_support.release.cache import cached, from_conda_forge
from build_support.release.process import ReleaseError
from build_support.release.tools import Tools
from build_support.toolkit import OLDEST_TOOLKIT, Toolkit, installed_toolkit
from build_support.versions import numbers

_FIRST_WITH_NVCC_ON_PYPI = (13, 0)


def check_release(release: str) -> None:
    if not re.fullmatch(r"[1-9]\d?\.\d", release):
        raise ReleaseError(f"{release!r} is not a CUDA version: give one such as 12.8, or cpu")
    if numbers(release) < OLDEST_TOOLKIT:
        raise ReleaseError("CUDA {} is too old: safeops needs {}.{} or later".format(release, *OLDEST_TOOLKIT))


def get_toolkit(release: str, tools: Tools, cache: Path) -> Toolkit:
    if toolkit := installed_toolkit(release):
        return toolkit
    try:
        return _download(release, tools, cache / "cuda" / release)
    except ReleaseError as error:
        raise ReleaseError(
            f"{error}\nCUDA {release} cannot be had. Check that NVIDIA made such a version (12.6, 12.8 and 13.0 work) "
            "and that the network is up, or install it and set CUDA_HOME."
        ) from error


def _download(release: str, tools: Tools, folder: Path) -> Toolkit:
    what = f"CUDA {release}"
    if numbers(release) < _FIRST_WITH_NVCC_ON_PYPI:
        packages = ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", f"cuda-version={release}"]
        home = from_conda_forge(folder, what, *packages)
    else:
        requirement = f"cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]=={release}.*"
        cached(folder, what, lambda: tools.pip(f"getting {what} from PyPI", "install", "--target", folder, requirement))
        home = folder / "nvidia" / f"cu{numbers(release)[0]}"
    nvcc = home / "bin" / "nvcc"
    if not nvcc.is_file() or (toolkit := Toolkit.at(nvcc)).release != release:
        raise ReleaseError(f"{folder} does not hold the nvcc of {what}. Delete it to get it again")
    return toolkit
