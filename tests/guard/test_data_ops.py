"""The ops that trust or assert on lengths, offsets, labels, pivots or parameters."""

import contextlib
import json
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import safeops
from tests.guard.data_calls import DATA_CALLS
from tests.support import assert_equal, fault_of, fields

every_call = pytest.mark.parametrize("case", DATA_CALLS, ids=lambda case: case.name)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def outcome(case, function, device):
    x = torch.randn(case.shape, generator=torch.Generator().manual_seed(1)).to(device)
    result = function(x.requires_grad_(case.has_gradient and torch.is_grad_enabled()))
    if not x.requires_grad:
        return (result,)
    weights = torch.arange(1, result.numel() + 1, device=device).view(result.shape)
    return result.detach(), *torch.autograd.grad((result * weights).sum(), x)


def run(case, data, device, through=lambda call: call):
    call = through(case.call)
    return outcome(case, lambda x: call(x, torch.tensor(data, dtype=case.dtype, device=device)), device)


def promised(case, device):
    return outcome(case, case.past, device) if case.past else run(case, case.like, device)


def assert_names_the_offender(fault, case):
    assert repr(fields(fault, "op", "argument", "position", "value")) == repr(case.fault)
    assert fault.call_site.filename.endswith("data_calls.py")


@every_call
@pytest.mark.parametrize("on_fault", ["raise", "defer"])
def test_healthy_calls_give_stocks_results(case, on_fault, device):
    expected = run(case, case.good, device)
    with safeops.guard(on_fault=on_fault):
        actual = run(case, case.good, device)
    assert_equal(actual, expected)
    assert actual[0].stride() == expected[0].stride()


@every_call
@pytest.mark.parametrize("scope", [contextlib.nullcontext, torch.inference_mode])
def test_bad_data_is_named(case, scope, device):
    with safeops.guard(), scope():
        fault = fault_of(run, case, case.bad, device)
        run(case, case.good, device)
    assert_names_the_offender(fault, case)
    assert json.dumps(pickle.loads(pickle.dumps(fault)).to_dict(), allow_nan=False) == json.dumps(fault.to_dict())


@every_call
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_past_a_fault(case, is_checkpointed, device):
    def checkpointed(call):
        return (lambda *args: checkpoint(call, *args, use_reentrant=False)) if is_checkpointed else call

    with safeops.guard(), safeops.collect() as faults:
        actual = run(case, case.bad, device, checkpointed)
    (fault,) = faults
    assert_names_the_offender(fault, case)
    torch.testing.assert_close(actual, promised(case, device))


@pytest.mark.parametrize("case", [case for case in DATA_CALLS if case.has_gradient], ids=lambda case: case.name)
@pytest.mark.parametrize("saving", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_backward_after_the_block(case, saving, device):
    def guarded(call):
        def run_guarded(*args):
            with safeops.guard(), safeops.collect(), saving():
                return call(*args)

        return run_guarded

    torch.testing.assert_close(run(case, case.bad, device, guarded), promised(case, device))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("repeats-too-many", "repeats sums to 8, but output_size is 6"),
        ("offsets-beyond", "offsets[2] is 400, outside [0, 4]"),
        ("offsets-falling", "offsets[2] is 1, less than the offset before it"),
        ("bernoulli", "input[1] is 1.5, outside [0, 1]"),
        ("lu_solve", "pivots[1] is 0, outside [1, 4)"),
        ("_assert_async", "no tokens are left"),
    ],
)
def test_the_text(name, text):
    case = next(case for case in DATA_CALLS if case.name == name)
    with safeops.guard():
        assert text in str(fault_of(run, case, case.bad, "cpu"))


def by_columns(matrix):
    return matrix.mT.contiguous().mT


@pytest.mark.parametrize(
    ("first", "second", "needs_alignment"),
    [
        (torch.ones(16, 16), torch.ones(2, 16, 16), False),  # the forward pass of a mixture of experts
        (by_columns(torch.ones(16, 16)), torch.ones(16, 16), False),  # and the gradient of its weights
        (by_columns(torch.ones(16, 16)), torch.ones(2, 16, 16), True),
        (torch.ones(16, 16), torch.ones(16, 16), True),
        (by_columns(torch.ones(16, 16)), by_columns(torch.ones(16, 16)), True),
        (torch.ones(2, 16, 16), by_columns(torch.ones(16, 16)), True),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_groups_that_sm_90_needs_aligned(first, second, needs_alignment, is_compiled, sim):
    def faults(call, dtype=torch.bfloat16):
        with safeops.guard(), safeops.collect() as found:
            call(first.to(dtype), second.to(dtype), torch.tensor([11, 16], dtype=torch.int32))
        return [fields(fault, "argument", "position", "value") for fault in found]

    torch.compiler.reset()
    call = (
        torch.compile(lambda *args: torch._grouped_mm(*args), backend="aot_eager") if is_compiled else torch._grouped_mm
    )
    assert faults(call) == [("offs", (0,), 11)] * needs_alignment
    assert faults(torch._grouped_mm, torch.float32) == []
    with sim.installed(device=0):  # which is an sm_80
        assert faults(torch._grouped_mm) == []


def test_a_group_that_is_not_aligned_is_rounded_down(sim):
    x, (bad, like) = torch.randn(16, 16).bfloat16(), torch.tensor([[11, 13], [8, 13]], dtype=torch.int32)
    with safeops.guard(), safeops.collect():
        result = torch._grouped_mm(x, x, bad)
    assert_equal(result, torch._grouped_mm(x, x, like))


def test_weights_whose_sum_overflows_on_a_gpu(device, request):
    weights = torch.tensor([[1, 0, 0], [0, 6e4, 6e4]], dtype=torch.float16, device=device)
    with safeops.guard(), safeops.collect() as faults:
        torch.multinomial(weights, 1, replacement=True)
        draws = torch.multinomial(weights, 200, replacement=True)
    assert [sorted(set(row)) for row in draws.tolist()] == [[0], [1, 2]]
    is_on_host = request.node.callspec.params["device"] == "cpu"
    assert [fields(fault, "argument", "position") for fault in faults] == [("input.sum(-1)", (1,))] * (not is_on_host)


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize(
    ("offsets", "indices", "expected"),
    [([0, 2, 3], [0, 9, 1], [[1, 0], [0, 4]]), ([0, 9, 3], [0, 1, 1], [[1, 6], [0, 0]])],
)
def test_a_conversion_to_blocks_loses_no_good_element(offsets, indices, expected, by_rows, device):
    layout, blocked = (torch.sparse_csr, torch.sparse_bsr) if by_rows else (torch.sparse_csc, torch.sparse_bsc)
    parts = [torch.tensor(each, device=device) for each in (offsets, indices, [1.0, 2.0, 4.0])]
    matrix = torch.sparse_compressed_tensor(*parts, (2, 2), layout=layout, check_invariants=False)
    with safeops.guard(), safeops.collect() as faults:
        dense = matrix.to_sparse(layout=blocked, blocksize=(2, 2)).to_dense()
    assert (dense if by_rows else dense.T).tolist() == expected
    assert [fields(fault, "op", "value") for fault in faults] == [("to_sparse", 9)]


def test_a_bad_probability_gets_no_gradient_in_float16(device):
    x, target = torch.tensor([[0.5, 0.5], [1.5, 1]], dtype=torch.float16, device=device)
    with safeops.guard(), safeops.collect() as faults, torch.autograd.graph.save_on_cpu():
        torch.nn.functional.binary_cross_entropy(x.requires_grad_(), target, reduction="sum").backward()
    assert x.grad.tolist() == [0, -2]
    assert [fields(fault, "argument", "position") for fault in faults] == [("target", (0,))]
