"""PyTorch's own sample and error inputs."""

import functools
import importlib.util
import sys
import types
import unittest

import pytest
import torch

import safeops
from tests.support import DTYPES, STOCK_NAMES, stock

NAMES = [name for name in STOCK_NAMES if not name.endswith("_")]
WITH_ERROR_INPUTS = ["embedding", "gather", "index_select", "scatter", "scatter_add", "index_add"]


def every_op_info():
    if "expecttest" not in sys.modules and importlib.util.find_spec("expecttest") is None:
        # op_db's imports want only a base class from it.
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


@functools.cache
def op_infos(name):
    infos = [info for info in every_op_info() if info.name in (name, f"nn.functional.{name}")]
    assert infos
    return infos


def call(ops, name, first, args, kwargs):
    if name.startswith("embedding"):  # op_db puts the differentiable argument first
        first, args = args[0], (first, *args[1:])
    # Stock's deterministic CUDA kernels refuse a 0-dim tensor, and some ops have none.
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(
        is_deterministic and first.dim() > 0 and name.startswith(("scatter", "index_")), warn_only=True
    )
    try:
        return getattr(ops, name)(first, *args, **kwargs)
    finally:
        torch.use_deterministic_algorithms(is_deterministic, warn_only=True)


def samples(name, device, dtype, requires_grad=False):
    found = [
        sample
        for info in op_infos(name)
        if dtype in info.supported_dtypes(device)
        for sample in info.sample_inputs(device, dtype, requires_grad=requires_grad)
    ]
    if not found:
        pytest.skip(f"stock has no {name} for {dtype}")
    return found


def widened(value):
    is_reduced = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.double() if is_reduced else value


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, dtype, device, deterministic):
    # Deterministic, or duplicates in a sample could give either implementation any of several results.
    for sample in samples(name, device, dtype):
        wide_kwargs = {key: widened(value) for key, value in sample.kwargs.items()}
        expected = call(stock, name, widened(sample.input).clone(), tuple(map(widened, sample.args)), wide_kwargs)
        tolerances = {}
        if expected.dtype == torch.float64 != dtype:
            expected = expected.to(dtype)
            if name in ("nll_loss", "embedding_bag"):
                # These round along the way (in stock's own kernel; in max_norm), so stock's error sets the bar.
                errors = (call(stock, name, sample.input.clone(), sample.args, sample.kwargs) - expected).abs()
                largest = errors.nan_to_num().max().item() if errors.numel() else 0
                tolerances = {"atol": 1e-5 + 2 * largest, "rtol": torch.finfo(dtype).eps}
        for form in (name, name + "_") if hasattr(stock, name + "_") else (name,):
            first = sample.input.clone()
            actual = call(safeops, form, first, sample.args, sample.kwargs)
            torch.testing.assert_close(actual, expected, **tolerances)
            assert (actual is first) == form.endswith("_")


@pytest.mark.parametrize("name", [name for name in NAMES if name != "one_hot"])
def test_gradients(name, device, deterministic):
    for sample in samples(name, device, torch.float64, requires_grad=True):
        arguments = [sample.input, *sample.args, *sample.kwargs.values()]
        leaves = [value for value in arguments if isinstance(value, torch.Tensor) and value.requires_grad]
        outputs = [call(ops, name, sample.input, sample.args, sample.kwargs) for ops in (safeops, stock)]
        grad = torch.randn_like(outputs[0])
        try:
            expected = torch.autograd.grad(outputs[1], leaves, grad)
        except RuntimeError as error:
            if "invalid gradient" in str(error) or "must match the size" in str(error):
                continue  # stock has no gradient for a `src` that is larger than its index
            raise
        torch.testing.assert_close(torch.autograd.grad(outputs[0], leaves, grad), expected)


@pytest.mark.parametrize("name", WITH_ERROR_INPUTS)
def test_error_inputs(name, device):
    errors = [error for info in op_infos(name) if info.error_inputs_func for error in info.error_inputs(device)]
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            call(safeops, name, sample.input, sample.args, sample.kwargs)
