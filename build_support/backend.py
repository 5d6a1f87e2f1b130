"""setuptools' build backend, but with the torch that is already installed.

pip builds in an isolated environment, where a build requirement on torch would download gigabytes
again, and the binding would be for that torch instead of the user's.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from build_support.versions import OLDEST_TORCH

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


def _path_outside_isolation() -> list[str]:
    """pip isolates a build through these two variables. Without them, Python sees the user's packages."""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    command = [sys.executable, "-c", "import json, sys; print(); print(json.dumps(sys.path[1:]))"]
    return json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])


# At the end of the path, so that the isolated setuptools still comes first.
if importlib.util.find_spec("torch") is None:
    sys.path += [folder for folder in _path_outside_isolation() if folder not in sys.path]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else [f"torch>={OLDEST_TORCH}"]


get_requires_for_build_editable = get_requires_for_build_wheel


def get_requires_for_build_sdist(config_settings: dict[str, Any] | None = None) -> list[str]:
    return []
