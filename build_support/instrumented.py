"""A copy of the project, built for the CPU and for testing: `python -m build_support.instrumented`.

That command builds build/sanitized, with ASan and UBSan, and a file `environment` there to source before using it.
"""

from __future__ import annotations

import shlex
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from build_support import package
from build_support.kernels import ROOT, host_compiler
from build_support.torches import Torch

SANITIZED = ROOT / "build" / "sanitized"
_SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
_COPIED = ["pyproject.toml", "pytest_safeops.py", "scripts/gpu-check", "csrc/**/*.*", "tests/**/*.*"]
_COPIED += [f"{name}/**/*.py" for name in ("benchmarks", "build_support", "safeops")]


def copy_project(folder: Path, edit: Callable[[str, bytes], bytes] = lambda name, content: content) -> None:
    """Writes only what differs, so that a build in the copy stays incremental."""

    def names_in(root: Path) -> set[Path]:
        return {path.relative_to(root) for pattern in _COPIED for path in root.glob(pattern) if path.suffix != ".pyc"}

    names = names_in(ROOT)
    for stale in names_in(folder) - names:
        (folder / stale).unlink()
    for name in sorted(names):
        content, target = edit(name.as_posix(), (ROOT / name).read_bytes()), folder / name
        if not target.exists() or target.read_bytes() != content:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)


def build_for_cpu(folder: Path, flags: Sequence[str] = ()) -> None:
    """Gives a copy its kernels and its binding, quickly."""
    common = ["-g1", "-fno-wrapv", *flags]
    # Inlined whole, the kernels take many minutes to instrument. Without it, both instruction sets share their code.
    kernel_flags = ["-O1", "-UNDEBUG", "-Dflatten=unused", *common]
    package.build(folder / package.FOLDER, [Torch.installed()], None, [], folder, kernel_flags, ["-O0", *common])


def preloaded(runtime: str) -> str:
    """Python is built with no sanitizer, so the runtime has to be loaded first, and with it what it intercepts."""

    def path_of(library: str) -> str:
        return subprocess.check_output([*host_compiler(), f"-print-file-name={library}"], text=True).strip()

    return f"{path_of(runtime)} {path_of('libstdc++.so')}"


def sanitizer_environment() -> dict[str, str]:
    return {
        "LD_PRELOAD": preloaded("libasan.so"),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0:quarantine_size_mb=16",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


if __name__ == "__main__":
    copy_project(SANITIZED)
    build_for_cpu(SANITIZED, _SANITIZERS)
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in sanitizer_environment().items()]
    (SANITIZED / "environment").write_text("".join(exports))
