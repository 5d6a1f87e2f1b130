#!/usr/bin/env python3
"""Builds and verifies a wheel for each CUDA and Python version. It needs no GPU and no Docker.

    python scripts/build_wheels.py --cuda 12.6 12.8 13.0 cpu

A toolkit that is not installed comes from PyPI (13.x), or from conda-forge through micromamba (12.x).
Each release of torch is downloaded once, at several GB, since a wheel serves only those that it was tried on.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from build_support.kernels import ROOT
from build_support.release.cache import default_folder
from build_support.release.process import ReleaseError, print_table, say
from build_support.release.pythons import get_python
from build_support.release.toolkits import check_release, get_toolkit
from build_support.release.tools import Tools
from build_support.release.verify import verify
from build_support.release.wheels import Target, build
from build_support.toolkit import ToolkitError
from build_support.versions import TORCH_RELEASES, torch_releases


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--cuda", nargs="+", required=True, metavar="VERSION", help="toolkit versions such as 12.8, or cpu")
    add("--python", nargs="+", default=[sys.executable], help="versions such as 3.12, or paths (default: this one)")
    torches = f"releases, minor versions, or `installed`, that need no compiler (default: {' '.join(TORCH_RELEASES)})"
    add("--torch", nargs="+", default=TORCH_RELEASES, metavar="VERSION", help=torches)
    add("--arch", nargs="+", help="such as 8.0 9.0+PTX (default: TORCH_CUDA_ARCH_LIST, or torch's list and PTX)")
    add("--jobs", "-j", type=int, help="parallel compilers (default: MAX_JOBS, or by the number of cores)")
    add("--output", "-o", type=Path, default=ROOT / "dist", metavar="FOLDER", help="for the wheels (default: dist/)")
    add("--cache", type=Path, default=default_folder(), metavar="FOLDER", help="for downloads (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if sys.platform != "linux":
        parser.error("wheels are built on Linux only; elsewhere, try `pip install .`")
    return arguments


def prepare(arguments: argparse.Namespace) -> tuple[list[Target], Tools]:
    """Gets all that the builds need, so that what cannot be had is known before the first of them."""
    releases, cache = list(dict.fromkeys(arguments.cuda)), arguments.cache.resolve()
    for release in releases:
        if release != "cpu":
            check_release(release)
    arguments.output.mkdir(parents=True, exist_ok=True)
    tools = Tools.get(cache)
    requested = " ".join(arguments.arch or []) or os.environ.get("TORCH_CUDA_ARCH_LIST")
    variants = []
    for release in releases:
        toolkit = None if release == "cpu" else get_toolkit(release, tools, cache)
        variants.append((toolkit, toolkit.architectures(requested) if toolkit else []))
        if toolkit:
            say(f"CUDA {release}: {toolkit.nvcc}")
    torches = dict.fromkeys(release for name in arguments.torch for release in torch_releases(name))
    groups = [
        [get_python(name, None if torch == "installed" else torch, tools, cache) for torch in torches]
        for name in dict.fromkeys(arguments.python)
    ]
    for python in itertools.chain(*groups):
        say(f"Python {python.version} with torch {python.torch}: {python.executable}")
    return [Target(pythons, *variant) for variant in variants for pythons in groups], tools


def release(target: Target, tools: Tools, arguments: argparse.Namespace) -> list[str]:
    """Returns the wheel's name, size and architectures. Only a verified wheel reaches the output folder."""
    with tempfile.TemporaryDirectory(prefix="safeops-wheel-") as scratch:
        wheel = build(target, tools, Path(scratch), arguments.jobs)
        say(f"  verifying {wheel.name}")
        architectures = verify(wheel, target, tools, Path(scratch))
        shutil.copy(wheel, arguments.output)
        return [wheel.name, f"{wheel.stat().st_size / 1e6:.1f} MB", " ".join(architectures) or "-"]


def main() -> int:
    arguments = parse_arguments()
    try:
        targets, tools = prepare(arguments)
    except (ReleaseError, ToolkitError, OSError) as error:
        print(f"error: {error}\nNothing was built.", file=sys.stderr)
        return 2
    rows, failures = [["wheel", "size", "architectures", "time", "result"]], 0
    for number, target in enumerate(targets, 1):
        say(f"building {number} of {len(targets)}: {target}")
        started = time.monotonic()
        try:
            cells, result = release(target, tools, arguments), "verified"
        except ReleaseError as error:
            print(f"error: {target}: {error}", file=sys.stderr, flush=True)
            cells, result = [str(target), "-", "-"], f"FAILED: {str(error).splitlines()[0]}"
            failures += 1
        rows.append([*cells, f"{time.monotonic() - started:.0f} s", result])
    print_table(rows)
    print(f"\n{len(targets) - failures} of {len(targets)} in {arguments.output}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
