"""Runs the CUDA half without a GPU. docs/testing.md says what that can and cannot show."""

import re
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
FOLDER = _ROOT / "build" / "simulator"
MODULE = FOLDER / "libsimulated_gpu.so"


def program(name, variant):
    return FOLDER / f"{name}_{variant}"


def cuda_source():
    return "".join(path.read_text() for path in (_ROOT / "csrc" / "cuda").glob("*.cu*"))


def kernels_in_the_source():
    return set(re.findall(r"__global__[^{;]*?void\s+(\w+)\(", cuda_source()))
