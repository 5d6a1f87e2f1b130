"""Loads the compiled extension. Reach it as `_native.library`: the tests swap in a simulated GPU."""

import importlib
from typing import Any

import torch

from safeops._torch_internals import direct_caller

try:
    library: Any = importlib.import_module("safeops._C")
except ImportError as error:
    raise ImportError(
        f"safeops could not load its compiled extension beside torch {torch.__version__}: {error}\n"
        "  - It needs torch 2.11 or later.\n"
        "  - In a source tree, build it first with `make build`, or `pip install .` and run from another folder."
    ) from error

gather_into = direct_caller(torch.ops.safeops.gather_into)
scatter_into = direct_caller(torch.ops.safeops.scatter_into)
bag_into = direct_caller(torch.ops.safeops.bag_into)
scan_values = direct_caller(torch.ops.safeops.scan_values)
scan_indices = direct_caller(torch.ops.safeops.scan_indices)
