"""Runs the CUDA half without a GPU. docs/testing.md says what that can and cannot show."""

import sysconfig
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "build" / f"simulator-{sysconfig.get_config_var('SOABI')}"
MODULE = FOLDER / "_safeops_simulated.so"


def program(name, variant):
    return FOLDER / f"{name}_{variant}"
