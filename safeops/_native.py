"""Loads the compiled extension. Reach it as `_native.library`: the tests swap in a simulated GPU."""

import importlib
from typing import Any

import torch

try:
    library: Any = importlib.import_module("safeops._C")
except ImportError as error:
    raise ImportError(
        f"safeops could not load its compiled extension beside torch {torch.__version__}: {error}\n"
        "  - It needs torch 2.11 or later.\n"
        "  - In a source tree, build it first with `make build`, or `pip install .` and run from another folder."
    ) from error

gather_into: Any = torch.ops.safeops.gather_into.default
scatter_into: Any = torch.ops.safeops.scatter_into.default
