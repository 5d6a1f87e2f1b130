"""How the binding is compiled, and what tells one torch from another.

The project's build reads this file too, before the package can be imported, so it imports only the standard library.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from types import ModuleType

COMPILE_FLAGS = ["-std=c++20", "-O2", "-DNDEBUG", "-fvisibility=hidden"]
LINK_FLAGS = ["-Wl,-z,now"]  # a missing symbol then stops the load, and not some later call
TORCH_LIBRARIES = ["c10", "torch_cpu", "torch_python"]
# torch's headers take longer to compile than our code, so many files share one translation unit.
UNITS = {
    "ops": ["torch/*.cpp", "torch/ops/*.cpp"],
    "guard": ["torch/guard/*.cpp"],
    "watch": ["torch/watch/*.cpp"],
    "python": ["torch/python/*.cpp"],
}


def write_unit(name: str, csrc: Path, folder: Path) -> Path:
    """Leaves an unchanged file alone, so that a build stays incremental."""
    paths = [path for pattern in UNITS[name] for path in sorted(csrc.glob(pattern))]
    text = "".join(f'#include "{path.relative_to(csrc).as_posix()}"\n' for path in paths)
    unit = folder / f"{name}.cpp"
    if not unit.exists() or unit.read_text() != text:
        folder.mkdir(parents=True, exist_ok=True)
        unit.write_text(text)
    return unit


def release_of(torch: ModuleType) -> str:
    """Its commit, which a release's CPU and CUDA builds share. Nightlies share a version number, but not an ABI."""
    commit = str(torch.version.git_version)
    return commit if re.fullmatch(r"[0-9a-f]{40}", commit) and not torch.version.debug else build_of(torch)


def build_of(torch: ModuleType) -> str:
    """Also tells apart the builds of one commit, and those that name none."""
    libraries = [Path(str(torch.__file__)).with_name("lib") / f"lib{name}.so" for name in TORCH_LIBRARIES]
    sizes = [path.stat().st_size for path in libraries if path.exists()]
    return digest(str(torch.__version__), torch.version.git_version, sizes)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
