"""Builds the kernels and the bindings, and fills the folder safeops/_lib, which safeops/_loading reads."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from build_support import binding, kernels
from build_support.recipe import recipe
from build_support.toolkit import Toolkit
from build_support.torches import Torch, by_minor

FOLDER = Path("safeops", "_lib")
MANIFEST = "manifest.json"


def binding_sources(csrc: Path = kernels.CSRC) -> list[Path]:
    """What a binding is compiled from, here or at an import beside another torch."""
    return kernels.sources("torch/**/*.cpp", "torch/**/*.h", "core/*.h", "runtime/*.h", csrc=csrc)


def build(
    folder: Path,
    torches: list[Torch],
    toolkit: Toolkit | None,
    architectures: list[str],
    root: Path = kernels.ROOT,
    kernel_flags: Sequence[str] = (),
    binding_flags: Sequence[str] = (),
) -> None:
    """Bindings that `folder` has for other torches and Pythons stay, as long as their source is unchanged."""
    plan, csrc, minors = kernels.shared_plan(root), root / "csrc", by_minor(torches)
    files = {f"csrc/{path.relative_to(csrc).as_posix()}": path.read_bytes() for path in binding_sources(csrc)}
    source = recipe.digest(files, recipe.COMPILE_FLAGS, recipe.LINK_FLAGS)

    # The bindings' objects take longest. ninja starts with the longest chain of steps, so `after` puts them first.
    objects = {minor: binding.objects(plan, same[-1], csrc, binding_flags) for minor, same in minors.items()}
    slowest = [path for paths in objects.values() for path in paths]
    library = kernels.library(plan, toolkit, architectures, csrc, kernel_flags, after=slowest)
    outputs, bindings = {kernels.LIBRARY: library}, _still_valid(folder, source)
    for minor, same in minors.items():
        name = f"torch{minor}/{binding.NAME}"
        outputs[name] = binding.link(plan, same[-1], objects[minor], library, binding_flags)
        bindings[name] = {torch.release: torch.version.partition("+")[0] for torch in same}
    plan.run()

    files |= {name: path.read_bytes() for name, path in outputs.items()}
    files[MANIFEST] = json.dumps({"source": source, "bindings": dict(sorted(bindings.items()))}, indent=2).encode()
    for name, content in files.items():
        _replace(folder / name, content)
    for path in list(folder.rglob("*")):
        if path.is_file() and path.relative_to(folder).as_posix() not in {*files, *bindings}:
            path.unlink()


def _still_valid(folder: Path, source: str) -> dict[str, dict[str, str]]:
    with contextlib.suppress(OSError, ValueError):
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["source"] == source:
            return {name: releases for name, releases in manifest["bindings"].items() if (folder / name).exists()}
    return {}


def _replace(path: Path, content: bytes) -> None:
    """By renaming, since writing into a library crashes the processes that have it loaded."""
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        part = path.with_name(f"{path.name}.part")
        part.write_bytes(content)
        part.chmod(0o755 if path.suffix == ".so" else 0o644)
        part.replace(path)
