"""PyTorch's own samples under the guard."""

import contextlib
import copy
import re

import pytest
import torch

import safeops
from tests.ops.test_op_db import every_op_info

pytestmark = pytest.mark.filterwarnings("ignore")
REACHES_A_RULE = re.compile(
    "embed|gather|index|scatter|take|put|item__|loss|entropy|one_hot|multinomial|bernoulli|poisson|^normal|repeat_int"
    "|segment|unpool|lu_|sparse"
)
HAS_NO_FIXED_RESULT = re.compile("empty|resize|new_empty|nonzero_static|as_strided|lstsq")
SHARDS = 8


def outcome(info, sample):
    first, args, kwargs = copy.deepcopy((sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = [each for each in torch.utils._pytree.tree_leaves(info(first, *args, **kwargs)) if torch.is_tensor(each)]
    differentiable = [each for each in results if each.requires_grad and each.layout is torch.strided]
    if differentiable and torch.is_tensor(first) and first.requires_grad:
        results += torch.autograd.grad(
            differentiable, first, list(map(torch.ones_like, differentiable)), allow_unused=True
        )
    return results


def assert_unchanged(info, device, most=None):
    dtype = next(
        (each for each in (torch.float64, torch.float32, torch.int64) if each in info.supported_dtypes(device)), None
    )
    needs_grad = dtype in info.supported_backward_dtypes(device)
    samples = list(info.sample_inputs(device, dtype, requires_grad=needs_grad)) if dtype else []
    compared = 0
    for sample in samples[:: 1 + len(samples) // most if most else 1]:
        expected = None
        with contextlib.suppress(Exception):  # a few need a library or a derivative that stock lacks
            expected = outcome(info, sample)
        for on_fault in ("raise", "defer") if expected is not None else ():
            with safeops.guard(on_fault=on_fault):
                actual = outcome(info, sample)
            if not HAS_NO_FIXED_RESULT.search(info.name):
                exactly = {"rtol": 0, "atol": 0} if (on_fault, device) == ("raise", "cpu") else {}
                named = lambda text, mode=on_fault, sample=sample: f"{info.full_name}, {mode}, {sample}: {text}"  # noqa: E731
                torch.testing.assert_close(actual, expected, equal_nan=True, msg=named, **exactly)
            compared += 1
    return compared


@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_ops_that_have_rules(shard, device, deterministic_where_possible):
    infos = [info for info in every_op_info() if REACHES_A_RULE.search(info.name) or "max_pool" in info.name]
    assert sum(assert_unchanged(info, device, most=40) for info in infos[shard::SHARDS]) > 100


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_op(shard, deterministic_where_possible):
    assert sum(assert_unchanged(info, "cpu") for info in every_op_info()[shard::SHARDS]) > 1000


@pytest.fixture
def deterministic_where_possible():
    """Duplicates in a sample could otherwise give any of several results."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
