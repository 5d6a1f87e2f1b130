"""What a build put into the package: the kernels, some bindings, their source, and a manifest of these."""

from __future__ import annotations

import importlib.machinery
import json
import platform
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from safeops._loading import diagnosis

FOLDER = diagnosis.PACKAGE / "_lib"
KERNELS = FOLDER / "libsafeops.so"
SOURCE = FOLDER / "csrc"
BINDING_NAME = f"_C{importlib.machinery.EXTENSION_SUFFIXES[0]}"


class Manifest(NamedTuple):
    source: str  # a digest of the binding's source and flags
    bindings: dict[str, dict[str, str]]  # for each file, the releases that may use it: {commit: version}

    @classmethod
    def read(cls) -> Manifest:
        path = FOLDER / "manifest.json"
        if not (path.exists() and KERNELS.exists()):
            raise diagnosis.failure(diagnosis.why_not_built())
        try:
            return cls(**json.loads(path.read_text()))
        except (OSError, ValueError, TypeError) as error:
            raise diagnosis.failure(diagnosis.why_not_loaded(f"{path}: {error}")) from error

    def binding_for(self, release: str) -> Path | None:
        return next((path for path, releases in self._for_this_python().items() if release in releases), None)

    def versions(self) -> list[str]:
        """Those of torch that need no compiler."""
        return [version for releases in self._for_this_python().values() for version in releases.values()]

    def why_none_for(self, torch: ModuleType) -> str:
        if not self.versions():
            return f"it was built for another Python than {platform.python_version()}"
        return (
            f"it has no binding for torch {torch.__version__} (commit {str(torch.version.git_version)[:10]}), "
            f"only for the releases {', '.join(self.versions())}"
        )

    def _for_this_python(self) -> dict[Path, dict[str, str]]:
        return {FOLDER / name: releases for name, releases in self.bindings.items() if Path(name).name == BINDING_NAME}
