"""Says what to do about a torch or a library that will not load."""

from __future__ import annotations

import re
from pathlib import Path
from types import ModuleType

OLDEST_TORCH = (2, 11)
PACKAGE = Path(__file__).resolve().parent.parent
SEE_INFO = "\n`python -m safeops info` describes this installation."


def failure(reason: str) -> ImportError:
    return ImportError(f"safeops {reason}{SEE_INFO}", name="safeops")


def import_torch() -> ModuleType:
    oldest = "{}.{}".format(*OLDEST_TORCH)
    try:
        import torch
    except Exception as error:  # a broken torch also raises OSError and ValueError
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise failure(f"needs torch, which is not installed: pip install 'torch>={oldest}'") from error
        raise failure(f"needs torch, which does not import ({error}). Install torch again.") from error
    if not hasattr(torch, "__version__"):  # such as the folder that an uninstall leaves behind
        place = getattr(torch, "__file__", None) or next(iter(torch.__path__))
        raise failure(f"needs torch, and {place} is not PyTorch. Move it away, and pip install 'torch>={oldest}'")
    version = str(torch.__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise failure(f"needs torch {oldest} or later, and this is {version}: pip install --upgrade 'torch>={oldest}'")
    return torch


def why_not_built() -> str:
    if _in_source_tree():
        return (
            f"was imported from the source tree {PACKAGE.parent}, which has no compiled extension. To use this tree, "
            "build it first with `pip install -e .` or `make build`. To use an installed safeops, run from another "
            "folder."
        )
    return f"has no compiled extension in {PACKAGE}. Install it again, or if this is a copy, build it first."


def why_not_loaded(complaint: Exception | str) -> str:
    again = "Build it again with `pip install -e .`" if _in_source_tree() else "Install a wheel that fits"
    if re.search(r"(GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found", str(complaint)):
        cause = "It was built for a newer C or C++ library than this process has loaded."
    else:
        cause = "The file may be damaged, or for another kind of machine."
    return (
        f"could not load its compiled extension: {complaint}\n"
        f"{cause} {again}, or run `pip install .` in a clone on this machine."
    )


def _in_source_tree() -> bool:
    return (PACKAGE.parent / "setup.py").exists()
