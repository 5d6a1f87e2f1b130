"""Runs the CUDA half without a GPU. docs/testing.md says what that can and cannot show."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "build" / "simulator"
MODULE = FOLDER / "libsimulated_gpu.so"


def program(name, variant):
    return FOLDER / f"{name}_{variant}"
