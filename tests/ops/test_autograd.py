import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import safeops
from tests.cases import every_case, spoilt
from tests.support import assert_equal, on_another_thread, stock


@every_case
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_gradcheck(case, dtype, device):
    if dtype.is_complex and not case.takes_complex:
        pytest.skip("has no complex form")
    index, *values = case.inputs(device, dtype, requires_grad=True)

    def function(*values):
        return case.call(safeops, index, *values)

    # On a GPU, atomics may sum in another order each time.
    options = {"check_batched_grad": True, "nondet_tol": 1e-12, "fast_mode": dtype.is_complex}
    assert gradcheck(function, values, check_forward_ad=True, **options)
    assert gradgradcheck(function, values, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("options", [{"padding_idx": 1}, {"scale_grad_by_freq": True}], ids=str)
def test_double_backward_of_embedding_options(options, device):
    table = torch.randn(4, 3, dtype=torch.float64, device=device, requires_grad=True)
    ids = torch.tensor([1, 3, 3, 0], device=device)
    assert gradgradcheck(lambda table: safeops.embedding(ids, table, **options), table)


def test_a_complex_alpha_and_a_larger_source(device):
    base, source = (torch.randn(3, 2, dtype=torch.complex128, device=device, requires_grad=True) for _ in range(2))
    index = torch.tensor([2, 0, 2], device=device)
    assert gradcheck(lambda *values: safeops.index_add(values[0], 0, index, values[1], alpha=2 - 1j), (base, source))
    assert gradcheck(lambda *values: safeops.scatter(values[0], 0, index[:2, None], values[1]), (base, source))


def test_an_in_place_op_on_a_view(device):
    base, source = (torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))

    def update_a_slice(base, source):
        result = base * 2
        safeops.index_add_(result[:, 1:3], 0, torch.tensor([2, 0, 2], device=device), source[:, :2])
        return result

    assert gradcheck(update_a_slice, (base, source))


@every_case
def test_backward_on_another_thread(case, device):
    index, *values = case.inputs(device, requires_grad=True)
    loss = case.call(safeops, index, *values).square().sum()
    expected = torch.autograd.grad(case.stock(index, *values).square().sum(), values)
    torch.testing.assert_close(on_another_thread(lambda: torch.autograd.grad(loss, values)), expected)


def test_gather_with_a_sparse_gradient(device):
    table, index = torch.randn(3, 4, device=device, requires_grad=True), torch.tensor([[3, 3], [0, 1]], device=device)
    ours, theirs = (
        torch.autograd.grad(ops.gather(table, 1, index, sparse_grad=True).sum(), table) for ops in (safeops, stock)
    )
    assert_equal(ours, theirs)


def test_a_bad_index_gets_no_gradient(device):
    table, source = (torch.ones(2, 2, device=device, requires_grad=True) for _ in range(2))
    index = torch.tensor([1, 9], device=device)
    with safeops.collect():
        (safeops.embedding(index, table) + safeops.index_add(table.detach(), 0, index, source)).sum().backward()
    assert table.grad.tolist() == [[0, 0], [1, 1]]
    assert source.grad.tolist() == [[1, 1], [0, 0]]


@every_case
def test_an_index_changed_before_backward(case, device):
    index, *values = case.inputs(device, requires_grad=True)
    loss = case.call(safeops, index, *values).sum()
    index.data.copy_(spoilt(index)[0] << 30)  # behind autograd's back
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, values))


def test_writes_are_noticed_by_autograd(device):
    index = torch.tensor([0], device=device)
    writes = [
        lambda target: safeops.scatter_(target, 0, index, 1.0),
        lambda target: safeops.gather(torch.ones(1, device=device), 0, index, out=target),
    ]
    for write in writes:
        factor = torch.zeros(1, device=device)
        product = torch.ones(1, device=device, requires_grad=True) * factor
        write(factor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="needs torch 2.14")
def test_a_node_creation_hook_sees_our_nodes(device):
    rows, ids = torch.ones(2, 3, device=device, requires_grad=True), torch.tensor([1, 0], device=device)
    whole, base, nodes = rows * 1, rows.repeat(2, 1), []
    view = base[:2]
    with torch.autograd.graph.node_creation_hook(nodes.append):
        picked = safeops.index_select(rows, 0, ids)
        safeops.index_add_(whole, 0, ids, rows)
        safeops.index_add_(view, 0, ids, rows)
    assert [nodes.count(tensor.grad_fn) for tensor in (picked, whole, base)] == [1, 1, 1]
