"""setuptools' build backend, but with the torch that is already installed.

pip builds in an isolated environment, where a build requirement on torch would download gigabytes
again. The stable ABI makes any torch from 2.11 on as good as another to build against.
"""

from __future__ import annotations

import importlib.util
import site
import sys
import sysconfig
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# At the end of the path, so that the isolated setuptools and pybind11 still come first.
if importlib.util.find_spec("torch") is None:
    if site.ENABLE_USER_SITE:
        sys.path.append(site.getusersitepackages())
    sys.path += [sysconfig.get_path("platlib"), sysconfig.get_path("purelib"), *site.getsitepackages()]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
