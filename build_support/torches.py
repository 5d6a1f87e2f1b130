"""The torches that a build makes bindings for. `python -m build_support.torches` describes that Python's."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from build_support.recipe import recipe
from build_support.versions import numbers

# How scripts/build_wheels.py hands setup.py its torches. It runs the wheel on each of them afterwards.
VARIABLE = "SAFEOPS_TORCHES"


class Torch(NamedTuple):
    version: str
    release: str  # what the loader knows it by
    include_paths: list[str]
    library_paths: list[str]

    @classmethod
    def installed(cls) -> Torch:
        import torch
        from torch.utils.cpp_extension import include_paths, library_paths

        paths = ([os.path.realpath(path) for path in found] for found in (include_paths(), library_paths()))
        return cls(str(torch.__version__), recipe.release_of(torch), *paths)


def chosen_torches() -> list[Torch]:
    given = os.environ.get(VARIABLE)
    return [Torch(*fields) for fields in json.loads(given)] if given else [Torch.installed()]


def by_minor(torches: Iterable[Torch]) -> dict[str, list[Torch]]:
    """Oldest first. The releases of a minor version share one binding."""
    minors: dict[str, list[Torch]] = {}
    for torch in sorted(torches, key=lambda torch: numbers(torch.version)):
        minors.setdefault("{}.{}".format(*numbers(torch.version)), []).append(torch)
    return minors


if __name__ == "__main__":
    print(json.dumps(Torch.installed()))
