"""The checks of values that few calls reach. `make mutants` shows which those are."""

import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import safeops
from safeops import torch_scatter
from tests.support import INF, NAN, fault_of, fields

# Under a dispatch mode an op takes the steps that a tracer would see, and no fused kernel.
fused_or_not = pytest.mark.parametrize("scope", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])

# Each takes 2 x 3 floats and two indices.
WITH_CHECKED_GRADIENT = {
    "nll_loss": lambda x, i: safeops.nll_loss(x, i, reduction="none", finite="all"),
    "index_fill": lambda x, i: safeops.index_fill(x.detach(), 0, i, x[0, 0], finite="all"),
    "scatter_logsumexp": lambda x, i: torch_scatter.scatter_logsumexp(x, i, 0, finite="all"),
}


@pytest.mark.parametrize("op", WITH_CHECKED_GRADIENT)
def test_a_gradient_that_is_not_finite(op, device):
    x = torch.ones(2, 3, device=device, requires_grad=True)
    result = WITH_CHECKED_GRADIENT[op](x, torch.tensor([0, 1], device=device))
    assert fields(fault_of(result.backward, torch.full_like(result, INF)), "op", "phase") == (op, "backward")


@fused_or_not
def test_a_tensor_that_fills(scope, device):
    x, index, nan = torch.zeros(3, device=device), torch.tensor([1], device=device), torch.tensor(NAN, device=device)
    with scope():
        assert fault_of(safeops.index_fill, x, 0, index, nan).argument == "value"
        assert fault_of(safeops.index_put, x, (x == 0,), nan).argument == "values"
        assert safeops.index_put(x, (x != 0,), nan).tolist() == [0, 0, 0]


@fused_or_not
def test_a_deviation_that_overflows(scope, device):
    src, index = torch.tensor([6e4, -6e4], dtype=torch.float16, device=device), torch.tensor([0, 0], device=device)
    with scope():
        assert fields(fault_of(torch_scatter.scatter_std, src, index), "argument", "value") == ("output", INF)


def test_a_logsumexp_that_overflows(device):
    src, index = torch.zeros(1, dtype=torch.float16, device=device), torch.tensor([0], device=device)
    # No count of terms that fits in a test can add 16 to a logarithm, but eps can.
    fault = fault_of(torch_scatter.scatter_logsumexp, src + 65504, index, eps=1e30)
    assert fields(fault, "argument", "value") == ("output", INF)


def test_a_nan_with_a_bad_index_gets_no_gradient_from_a_product(device):
    src, index = torch.tensor([2.0, NAN], device=device, requires_grad=True), torch.tensor([0, 9], device=device)
    with safeops.collect():
        product = safeops.scatter_reduce(src.new_full((1,), 3), 0, index, src, "prod", finite="off")
    assert torch.autograd.grad(product.sum(), src, create_graph=True)[0].tolist() == [3, 0]


def test_a_sparse_gradient_holds_no_bad_index(device):
    table = torch.ones(3, 1, device=device, requires_grad=True)
    with safeops.collect():
        safeops.embedding(torch.tensor([2, 9], device=device), table, sparse=True).sum().backward()
    assert (table.grad._indices().tolist(), table.grad._values().tolist()) == ([[2, 0]], [[1], [0]])


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: safeops.index_put_(x, (x == 1,), x.new_tensor(NAN)),
        lambda x, i: safeops.index_add_(x, 0, i, x + 1),
        lambda x, i: torch_scatter.segment_sum_csr(x + 1, i.new_tensor([0, 2, 9]), x),
    ],
)
def test_a_call_that_raises_leaves_its_destination_and_its_version(write, device):
    x = torch.ones(2, device=device)
    fault_of(write, x, torch.tensor([0, 9], device=device))
    assert (x.tolist(), x._version) == ([1, 1], 0)


def test_a_result_is_not_blamed_for_a_bad_source(device):
    src, index = torch.tensor([1, NAN], device=device), torch.tensor([0, 0], device=device)
    with safeops.collect() as faults:
        torch_scatter.scatter_std(src, index)
    assert [fields(fault, "argument", "repeats") for fault in faults] == [("src", 0)]


def test_a_nan_among_rows_whose_extremes_have_positions(device):
    src = torch.zeros(3, 20, device=device)
    src[2, 17] = NAN
    fault = fault_of(torch_scatter.scatter_max, src, torch.tensor([0, 1, 0], device=device), 0)
    assert fields(fault, "argument", "position") == ("src", (2, 17))


def test_an_id_in_no_bag_reads_no_gradient(device):
    """Before the gradient lies a row of NaN, where the number -1 would point."""
    table, ids = torch.ones(3, 2, device=device, requires_grad=True), torch.tensor([0, 1, 2], device=device)
    sums = safeops.embedding_bag(ids, table, ids.new_tensor([0, 2]), mode="sum", include_last_offset=True, finite="all")
    grad = torch.tensor([[NAN, NAN], [1, INF]], device=device)[1:]
    assert fields(fault_of(sums.backward, grad), "position", "value", "count") == ((0, 1), INF, 2)


def test_threads_are_balanced_from_a_sample_with_far_indices(set_threads):
    set_threads(2)
    good = torch.randint(100_000, (100_000,))
    index, table = torch.stack([good, good + 2**60], 1).flatten(), torch.zeros(100_000, 16)
    with safeops.collect() as faults:
        safeops.index_add_(table, 0, index, torch.ones(200_000, 16))
    assert [fault.count for fault in faults] == [100_000]
    assert table.equal(good.bincount(minlength=100_000)[:, None].expand(-1, 16).float())


def test_a_zero_with_a_bad_index_is_not_the_position_of_a_maximum(device):
    with safeops.collect():
        _, places = torch_scatter.scatter_max(
            torch.tensor([0.0, 5.0], device=device), torch.tensor([9, 0], device=device), dim_size=1
        )
    assert places.tolist() == [1]


@pytest.mark.usefixtures("deterministic")
def test_a_nan_in_a_sorted_assignment(sim):
    with sim.tuned(last_writer_keys_per_row=0), sim.profiled() as profile:
        fault = fault_of(safeops.index_copy, torch.zeros(9), 0, torch.tensor([4, 4]), torch.tensor([NAN, 1]))
    assert "assign_last_kernel" in profile.kernels
    assert fields(fault, "argument", "position") == ("source", (0,))


def test_huge_addends_of_a_hot_row_overflow_where_it_is_seen(sim):
    source, index = torch.full((4000, 4), 3e38), torch.zeros(4000, dtype=torch.long)
    with sim.tuned(hot_search_rows=1):
        fault = fault_of(safeops.index_add, torch.zeros(2, 4), 0, index, source)
    assert fields(fault, "argument", "position", "count") == ("output", (0, 0), 4)


def test_a_tracked_maximum_refuses_an_out_that_is_its_source(device):
    values = torch.ones(2, device=device, requires_grad=True).clone()
    with pytest.raises(RuntimeError, match="single memory location"):
        torch_scatter.scatter_max(values, torch.tensor([1, 0], device=device), out=values)


@fused_or_not
def test_a_value_that_fills_nothing_is_not_checked(scope, device):
    table, index = torch.zeros(3, 0, device=device), torch.tensor([2], device=device)
    with scope():
        assert safeops.index_fill(table, 0, index, table.new_tensor(NAN)).shape == (3, 0)
