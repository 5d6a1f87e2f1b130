"""Python imports this as it starts, under `safeops run`. It must not import torch.

A program may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS before it does, and many children never do.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any


class _GuardAfterImport:
    """Imports safeops after torch. The package then looks for this, and switches the guard on.

    It cannot be left to a loader of ours: pytest puts its own finder first for the package of any plugin.
    """

    def __init__(self, request: dict[str, Any]) -> None:
        self.safeops_request = request

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "safeops"):
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if name == "safeops" and (spec is None or spec.origin is None):  # it was run from a source tree
            spec = importlib.machinery.PathFinder.find_spec(name, [self.safeops_request["home"]])
        if name == "torch" and spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if "safeops" not in sys.modules:  # if it is there, it is what imported torch
            try:
                importlib.import_module("safeops")
            except Exception as error:  # a child in another environment, whose torch must still import
                print(f"safeops: {sys.executable} runs unguarded: {error}", file=sys.stderr)


def _run_the_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "SAFEOPS_RUN" in os.environ:
    sys.meta_path.insert(0, _GuardAfterImport(json.loads(os.environ["SAFEOPS_RUN"])))
_run_the_shadowed_sitecustomize()
