"""The version of safeops, and those of Python and torch that it takes."""

from __future__ import annotations

import re
import sys

from build_support.kernels import ROOT

OLDEST_PYTHON, NEWEST_PYTHON = "3.10", "3.13"
OLDEST_TORCH = "2.11"
# Those on which a released wheel needs no compiler.
TORCH_RELEASES = ["2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1"]


def numbers(release: str) -> tuple[int, ...]:
    """(2, 13, 0) for "2.13.0+cpu" and for "2.13.0a0"."""
    leading = re.match(r"\d+(\.\d+)*", release)
    return tuple(map(int, leading[0].split("."))) if leading else ()


def torch_releases(name: str) -> list[str]:
    """["2.12.0", "2.12.1"] for "2.12". Any other name stands for itself."""
    return [release for release in TORCH_RELEASES if release.startswith(f"{name}.")] or [name]


def is_supported(torch: str) -> bool:
    return numbers(torch) >= numbers(OLDEST_TORCH)


def version(variant: str = "") -> str:
    """With the variant, because pip hides a build's output but does print the version that it installed.

    A build from the sdist goes without: pip discards one whose version is not the one in its file name.
    """
    (public,) = re.findall(r'^__version__ = "(.+)"', (ROOT / "safeops" / "__init__.py").read_text(), re.MULTILINE)
    return f"{public}+{variant}" if variant and not (ROOT / "PKG-INFO").exists() else public


def require_torch() -> None:
    """Stops rather than let pip replace a torch that the user chose."""
    try:
        import torch
    except ImportError as error:
        sys.exit(f"safeops: the build needs torch {OLDEST_TORCH} or later, and importing it failed: {error}")
    if not is_supported(torch.__version__):
        sys.exit(
            f"safeops: torch {torch.__version__} is too old. "
            f"Upgrade it first: pip install --upgrade 'torch>={OLDEST_TORCH}'"
        )
