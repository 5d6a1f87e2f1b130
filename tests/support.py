"""Helpers that several test files share."""

import os
import subprocess
import sys
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import safeops

ROOT = Path(__file__).resolve().parent.parent
NAN, INF = float("nan"), float("inf")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [*FLOATS, *COMPLEX, *INTEGERS, torch.bool]


def _stock_op(name):
    if name.endswith("_") or name == "index_put":
        return getattr(torch.Tensor, name)
    return getattr(F if name in ("embedding", "embedding_bag", "one_hot", "nll_loss", "cross_entropy") else torch, name)


STOCK_NAMES = [
    "embedding",
    "embedding_bag",
    "gather",
    "index_select",
    "take_along_dim",
    "one_hot",
    "nll_loss",
    "cross_entropy",
]
for _name in ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill", "index_put"):
    STOCK_NAMES += [_name, _name + "_"]
# Stock's ops under the names that safeops gives them. test_package.py proves that they are stock.
stock = types.SimpleNamespace(**{name: _stock_op(name) for name in STOCK_NAMES})


def whole_numbers(shape, dtype, device="cpu"):
    """Small enough that a few dozen sum exactly in any dtype and in any order."""
    values = torch.randint(-2, 3, shape).to(dtype)
    if dtype.is_complex:
        values = values + 1j * torch.randint(-2, 3, shape).to(dtype)
    return values.to(device)


def transposed(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def padded(tensor):
    return torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]]


def misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def fault_of(function, *args, **kwargs):
    with pytest.raises(safeops.SafeOpsError) as caught:
        function(*args, **kwargs)
    return caught.value


def pending():
    return fault_of(safeops.check)


def look_up(ids, device, **options):
    return safeops.embedding(torch.tensor(ids, device=device), torch.ones(3, 2, device=device), **options)


def fields(fault, *names):
    return tuple(getattr(fault, name) for name in names)


def next_line():
    """The call site of the line after the caller's."""
    frame = sys._getframe(1)
    return frame.f_code.co_filename, frame.f_lineno + 1


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_python(*arguments, python=sys.executable, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [python, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900, check=False)


def run_script(source, **options):
    return run_python("-c", textwrap.dedent(source), **options)
