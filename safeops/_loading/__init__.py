"""Loads the kernels, which know no torch, and the binding that fits this torch. docs/installing.md has the rules."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from safeops._loading import cache, diagnosis, recipe
from safeops._loading.installation import KERNELS, Manifest

_NAME = "safeops._C"


class Binding(NamedTuple):
    module: ModuleType
    path: Path
    why: str  # this one was chosen


def load_extension() -> ModuleType:
    """Returns the binding, which is then `safeops._C`."""
    module = binding().module
    sys.modules[_NAME] = vars(sys.modules["safeops"])["_C"] = module
    return module


@functools.cache
def binding() -> Binding:
    torch = diagnosis.import_torch()
    manifest = Manifest.read()
    try:
        ctypes.CDLL(str(KERNELS))  # a binding then finds it by name, wherever that binding is kept
    except OSError as error:
        raise diagnosis.failure(diagnosis.why_not_loaded(error)) from error

    if path := manifest.binding_for(recipe.release_of(torch)):
        try:
            return Binding(_import(path), path, f"installed with safeops, for torch {torch.__version__}")
        except ImportError as error:
            # The dynamic linker refuses these before any of the binding's code runs, so another can still load.
            if not re.search(r"undefined symbol|version `\S+' not found", str(error)):
                raise diagnosis.failure(diagnosis.why_not_loaded(error)) from error
            lack = f"the installed binding does not fit this build of torch {torch.__version__}"
    else:
        lack = manifest.why_none_for(torch)

    path = cache.get(torch, manifest, lack)
    try:
        return Binding(_import(path), path, f"built from source and cached, because {lack}")
    except ImportError as error:
        advice = f"could not load the binding that it built earlier. Delete {path.parent} to have it built again."
        raise diagnosis.failure(advice) from error


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_NAME, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
