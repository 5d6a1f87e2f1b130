"""Builds one wheel, with a platform tag that is true."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from build_support import torches
from build_support.kernels import ROOT
from build_support.recipe import recipe
from build_support.release.pythons import Python
from build_support.release.tools import Tools
from build_support.toolkit import Toolkit, variant
from build_support.versions import version


@dataclass(frozen=True)
class Target:
    pythons: list[Python]  # of one version, each with a torch that the wheel is to serve
    toolkit: Toolkit | None
    architectures: list[str]

    def __str__(self) -> str:
        return f"{variant(self.toolkit)} for Python {self.pythons[0].version}"


def build(target: Target, tools: Tools, scratch: Path, jobs: int | None = None) -> Path:
    # Only the objects stay in the checkout, so no file of an earlier build can get into this one.
    settings = scratch / "setup.cfg"
    settings.write_text(_settings(scratch, variant(target.toolkit)))
    changes = {"DIST_EXTRA_CONFIG": str(settings), "SAFEOPS_CUDA": "0"}
    changes[torches.VARIABLE] = json.dumps([python.describe_torch() for python in target.pythons])
    if jobs:
        changes["MAX_JOBS"] = str(jobs)
    if target.toolkit:
        changes["SAFEOPS_CUDA"] = "1"
        changes["CUDA_HOME"] = str(target.toolkit.nvcc.parent.parent)
        changes["TORCH_CUDA_ARCH_LIST"] = ";".join(target.architectures)
    plain, tagged = scratch / "plain", scratch / "tagged"
    arguments = ["wheel", "--verbose", "--no-deps", "--wheel-dir", plain, ROOT]
    tools.pip("the build", *arguments, on=target.pythons[0].executable, **changes)
    of_torch = [f"--exclude=lib{name}.so" for name in recipe.TORCH_LIBRARIES]
    tools.auditwheel("repair", *of_torch, "--wheel-dir", tagged, *plain.glob("*.whl"))
    (wheel,) = tagged.glob("*.whl")
    return wheel


def _settings(scratch: Path, label: str) -> str:
    text = f"[build]\nbuild_base = {scratch / 'build'}\n[egg_info]\negg_base = {scratch}\n"
    # In an unpacked sdist, setup.py leaves the label out of the version.
    return text if "+" in version(label) else f"{text}tag_build = +{label}\n"
