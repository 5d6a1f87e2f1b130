"""Imports torch and the compiled extension, or says what to do about the one that will not load."""

import importlib
import importlib.machinery
import re
from pathlib import Path
from types import ModuleType

OLDEST_TORCH = (2, 11)
PACKAGE = Path(__file__).resolve().parent
SEE_INFO = "\n`python -m safeops info` describes this installation."


def load_extension() -> ModuleType:
    torch_version = _load_torch()
    try:
        return importlib.import_module("safeops._C")
    except ImportError as error:
        raise _failure(_why_not_loaded(error, torch_version)) from error


def _load_torch() -> str:
    oldest = "{}.{}".format(*OLDEST_TORCH)
    try:
        import torch
    except Exception as error:  # a broken torch also raises OSError and ValueError
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise _failure(f"needs torch, which is not installed: pip install 'torch>={oldest}'") from error
        raise _failure(f"needs torch, which does not import ({error}). Install torch again.") from error
    if not hasattr(torch, "__version__"):  # such as the folder that an uninstall leaves behind
        place = getattr(torch, "__file__", None) or next(iter(torch.__path__))
        raise _failure(f"needs torch, and {place} is not PyTorch. Move it away, and pip install 'torch>={oldest}'")
    version = str(torch.__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise _failure(f"needs torch {oldest} or later, and this is {version}: pip install --upgrade 'torch>={oldest}'")
    return version


def _why_not_loaded(error: ImportError, torch_version: str) -> str:
    built = sorted(path.name for path in PACKAGE.glob("_C.*") if path.suffix in (".so", ".pyd"))
    in_source_tree = (PACKAGE.parent / "setup.py").exists()
    if not built and in_source_tree:
        return (
            f"was imported from the source tree {PACKAGE.parent}, which has no compiled extension. To use this tree, "
            "build it first with `pip install -e .` or `make build`. To use an installed safeops, run from another "
            "folder."
        )
    if not built:
        return f"has no compiled extension in {PACKAGE}. Install it again, or if this is a copy, build it first."
    again = "Build it again with `pip install -e .`" if in_source_tree else "Install a wheel that fits"
    suffixes = importlib.machinery.EXTENSION_SUFFIXES
    if not any(f"_C{suffix}" in built for suffix in suffixes):
        return f"was built for another Python: {PACKAGE} has {', '.join(built)}, not _C{suffixes[0]}. {again}."
    if re.search(r"(GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found", str(error)):
        cause = "It was built for a newer C or C++ library than this process has loaded."
    elif "undefined symbol" in str(error):
        cause = "This torch lacks a part of the stable ABI, as a pre-release can, or the build is incomplete."
    else:
        cause = "The file may be damaged, or for another kind of machine."
    return (
        f"could not load its compiled extension beside torch {torch_version}: {error}\n"
        f"{cause} {again}, or run `pip install .` in a clone on this machine."
    )


def _failure(reason: str) -> ImportError:
    return ImportError(f"safeops {reason}{SEE_INFO}", name="safeops")
