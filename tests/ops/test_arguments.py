"""Odd and wrong arguments: the same result as stock, or the same type of exception."""

import numpy as np
import pytest
import torch

import safeops
from tests.support import INF, assert_equal, stock

# Each is evaluated with `m` as stock and then as safeops. x is 3 x 4, i is 2 x 2, v is 2 and e is empty.
CALLS = """
m.gather(x, 0, i.short())
m.gather(x, 0, Z(0))
m.gather(x, 0, Z(0, 9, 2).long())
m.gather(x, 2, i)
m.gather(x, 5, e)
m.gather(x, 1.0, i)
m.gather(x, True, i)
m.gather(x, np.int64(1), i)
m.gather(x, 0, [1])
m.gather(x.to_sparse(), 1, i)
m.gather(T(1.0), 0, T([0, 0]))
m.gather(T([1.0]), 0, T(0))
m.gather(T(1.0), -1, T(0), out=Z(()))
m.gather(x, 0, i, out=Z(0))
m.gather(x, 0, i, out=Z(2, 2).double())
m.gather(x.requires_grad_(), 0, i, out=Z(2, 2))
m.gather(x.view([3] + [1] * 40 + [4]), 0, Z([2] + [1] * 40 + [3]).long()).flatten()
m.index_select(x, 0, T(1))
m.index_select(x, 0, i)
m.index_select(x, 0, v.float())
m.index_select(x, 1, e)
m.index_select(T(1.0), 0, T([0]))
m.index_select(T(1.0), 0, T([0, 0]))
m.index_select(Z(3, 0), 0, v)
m.index_select(input=x, dim=-1, index=v)
m.scatter(x, 0, i, T(2.0))
m.scatter(x, 0, i, value=T(2.0))
m.scatter(x, 0, i, value=np.float32(2))
m.scatter(x, 0, i, src=x)
m.scatter(x, 0, i)
m.scatter(x, 0, i, "2")
m.scatter(x, 0, Z(0), x.double())
m.scatter(x, 0, Z(0), Z(1))
m.scatter(x, 0, i, -INF)
m.scatter(x, 0, i, 1e99)
m.scatter(x, 0, i, 1j)
m.scatter(x.half(), 0, i, 1e9)
m.scatter(x.byte(), 0, i, -1)
m.scatter(x.byte(), 0, i, 300)
m.scatter(x.long(), 0, i, 2.7)
m.scatter(x.long(), 0, i, 2**62 + 1)
m.scatter(x.bool(), 0, i, 2.5)
m.scatter(x, 0, i, 2.0, reduce="multiply")
m.scatter(x, 0, i, 2.0, reduce="max")
m.scatter(x, 0, i, Z(1, 2))
m.scatter(x, 0, Z(1, 5).long(), Z(1, 5))
m.scatter(x, 0, i, x, out=x)
m.scatter(x, 0, i, x + 1, out=x)
m.scatter(Z(3), 0, T(1), T(3.0))
m.scatter(Z(3), 0, T([1]), T(3.0))
m.scatter_(x, 0, i, x)
m.scatter_(x[:2], 0, i % 2, x[1:])
m.scatter_(x[:1], 0, i[:1] * 0, x[1:])
m.scatter_(x[:1].expand(3, 4), 0, i, 1.0)
m.scatter_(x.requires_grad_(), 0, i, 1.0)
m.scatter_(x.requires_grad_()[:], 0, i, 1.0)
m.scatter_add(T(1.0), 0, T([0, 0]), T([3.0, 4.0]))
m.scatter_add_(T(1.0), 0, T(0), T(3.0))
m.scatter_add(x, 0, i, 1.0)
m.index_add(x, 0, T(1), Z(1, 4) + 1)
m.index_add(x, 0, T(1), Z(4))
m.index_add(x, 0, e, Z(0, 4))
m.index_add(x, 0, i, Z(4, 4))
m.index_add(x, 0, v, Z(3, 4))
m.index_add(x, 1, v, Z(2))
m.index_add(x, 0, v, Z(2, 4).double())
m.index_add(Z(3), 0, T([1]), T(1.0))
m.index_add(T(3.0), 0, T([0]), T(1.0))
m.index_add(T(3.0), 0, T([0, 0]), T(1.0))
m.index_add(x.long(), 0, v, x[:2].long(), alpha=2.5)
m.index_add(x.bool(), 0, v, x[:2].bool(), alpha=0)
m.index_add(x, 0, v, x[:2], alpha=1j)
m.index_add(x, 0, v, x[:2], alpha=T(2.0))
m.index_add(x.cfloat(), 0, v, x[:2].cfloat(), alpha=2 - 1j)
m.index_copy(x, 0, v.int(), Z(2, 4))
m.index_copy(Z(3), 0, T(1), T(1.0))
m.index_copy(T(3.0), 0, T([0]), T([1.0]))
m.index_copy(x, 0, v, Z(3, 4))
m.index_copy(x, 0, v, Z(2, 3))
m.index_copy(x, 0, v, Z(2))
m.index_fill(x, 0, v.int(), 1)
m.index_fill(x, 0, i, 1)
m.index_fill(x, 0, v, Z(1))
m.index_fill(x, 1, -v - 1, -INF)
m.index_fill(x, 1, e, 1)
m.index_fill(x.long(), 0, v, T(2.5))
m.index_fill_(T(1.0), 0, T([0, -1]), T(2.0))
m.index_put(x, (-v, i), T(1.0))
m.index_put(x, [v.int()], Z(1, 1, 4))
m.index_put(x, (v,), Z(3))
m.index_put(x, (v,), Z(4).double())
m.index_put(x, (v.float(),), T(1.0))
m.index_put(x, (v, v, v), T(1.0))
m.index_put(x, (v, T([0, 1, 2])), T(1.0))
m.index_put(x, (None, v), T(1.0))
m.index_put(x, (e,), T(1.0))
m.index_put(x, (x > 5,), T(-1.0))
m.index_put(x, (x > 8,), T([1.0, 2.0, 3.0]))
m.index_put(x, (x > 8,), T(1.0), True)
m.index_put(x, (x[:, 0] > 2,), T([-1.0]))
m.index_put(x, (x[:, 0] > 2, v), T([-1.0, -2.0]))
m.index_put(x, (x[0] > 2,), T(1.0))
m.index_put(x, (T(True),), T(1.0))
m.index_put(x, (T(1), T(-1)), T(-1.0))
m.index_put(x.bool(), (x > 5,), T(False))
m.index_put_(x.t(), (i, i), T(1.0), True)
m.index_put_(x, (i, i), T(1.0), True)
m.take_along_dim(x, i)
m.take_along_dim(x, i, out=Z(4))
m.take_along_dim(x, -i[:1], 1)
m.take_along_dim(x[:1], i, 1)
m.take_along_dim(x, i.int(), 1)
m.take_along_dim(x, v, 1)
m.take_along_dim(x, i, 1)
m.take_along_dim(T(1.0), T(0))
m.take_along_dim(T(1.0), T(0), 0)
m.one_hot(v.int())
m.one_hot(e)
m.one_hot(input=i)
m.index_put(x.half(), (x > 5,), T(1))
m.index_put_(b := x > 5, (b,), T(False))
m.cross_entropy(Z(2, 3, 7), Z(2, 3).long() + 6)
m.cross_entropy(x, v + 9)
m.gather(x[0], 0, T(1)).detach_()
m.one_hot(e, 3)
m.one_hot(v, -2)
m.one_hot(T(1))
m.one_hot(i)
m.scatter_reduce(x.long(), 0, i, -x.long(), "mean")
m.scatter_reduce(x.char(), 0, i, -x.char(), "amin", include_self=False)
m.scatter_reduce(x.byte() * 20, 0, i, x.byte(), "amax")
m.scatter_reduce(x.bool(), 0, i, x.bool(), "mean")
m.scatter_reduce(x.cfloat(), 0, i, x.cfloat(), "amax")
m.scatter_reduce(x, 0, i, x, "max")
m.scatter_reduce(x, 0, i, x, "median")
m.scatter_reduce(x, 0, i, x, "mean", out=Z(0))
m.scatter_reduce(x, 0, i[:, :1].expand(2, 2), x, "mean", include_self=False)
m.nll_loss(x, T([0, 1, 2]).byte())
m.nll_loss(x[0], T([1]))
m.nll_loss(x[0], T(1))
m.nll_loss(x, v)
m.nll_loss(x, T([-100] * 3))
m.nll_loss(x[:0], e)
m.nll_loss(x, T([0, 9, 2]), ignore_index=9, reduction="none")
m.cross_entropy(x, T([0, 1, 2]).int())
m.cross_entropy(x, x.long())
m.cross_entropy(x, T([0, 1, 2]), reduction="avg")
m.embedding_bag(v, x, e)
m.embedding_bag(e, x, T([0, 0]))
m.embedding_bag(v, x, e, include_last_offset=True)
m.embedding_bag(v, x, T([0, 1]), mode="sum", include_last_offset=True)
m.embedding_bag(v.short(), x, T([0, 2]))
m.embedding_bag(v, x.long(), T([0]))
m.embedding_bag(v, x)
m.embedding_bag(i, x, v)
m.embedding_bag(i, x[:, :1].expand(3, 4), mode="max")
m.embedding_bag(i, x, mode="min")
m.embedding_bag(i, x, mode="max", sparse=True)
m.embedding_bag(i, x, per_sample_weights=i.float())
m.embedding_bag(i, x, mode="sum", per_sample_weights=v.float())
m.embedding_bag(i, x, padding_idx=3)
m.embedding(T(1), x)
m.embedding(e, x)
m.embedding(v, x, norm_type=None)
m.embedding(v, x, max_norm=T(1.0)).round(decimals=4)
m.embedding(v, Z(3, 0))
m.embedding(e, Z(0, 3))
m.embedding(i.short(), x)
m.embedding(i, x, padding_idx=3)
m.embedding(i, x, padding_idx=-4)
m.embedding(i, x.long(), max_norm=1.0)
m.embedding(i, x.to("meta")).shape
""".strip().splitlines()


def outcome(source, ops, device):
    with torch.device(device):
        names = {"x": torch.arange(12.0).view(3, 4), "i": torch.tensor([[0, 1], [2, 0]]), "v": torch.tensor([0, 2])}
        names |= {"e": torch.zeros(0).long(), "T": torch.tensor, "Z": torch.zeros, "np": np, "INF": INF, "m": ops}
        try:
            return eval(source, names)
        except Exception as error:
            return type(error)


@pytest.mark.parametrize("source", CALLS)
def test_as_stock(source, device):
    expected, actual = outcome(source, stock, "cpu"), outcome(source, safeops, device)
    assert expected not in (NameError, AttributeError, SyntaxError)
    if isinstance(expected, torch.Tensor):
        assert_equal(actual.cpu(), expected)
    elif device == "cuda" and isinstance(expected, type):
        # Where the CPU raises RuntimeError, CUDA may raise a subclass such as NotImplementedError.
        assert isinstance(actual, type)
        assert issubclass(actual, expected)
        assert not issubclass(actual, safeops.SafeOpsError)
    else:
        assert actual == expected


def test_a_refused_write_changes_nothing(device):
    leaf = torch.zeros(3, device=device, requires_grad=True)
    for target in (leaf, leaf[:]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            safeops.scatter_(target, 0, torch.tensor([1], device=device), 1.0)
    assert not leaf.any()


def test_a_write_whose_index_cannot_be_saved_changes_nothing(device):
    with torch.inference_mode():
        index = torch.tensor([0, 2], device=device)
    leaf = torch.ones(3, device=device, requires_grad=True)
    target = leaf * 2
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        safeops.index_add_(target, 0, index, leaf[:2])
    assert (target.tolist(), torch.autograd.grad(target.sum(), leaf)[0].tolist()) == ([2, 2, 2], [2, 2, 2])


def test_a_mean_that_overflows_changes_nothing(device):
    target, index = torch.ones(2, 8, device=device), torch.zeros(2, 8, dtype=torch.long, device=device)
    with pytest.raises(safeops.NonFiniteError):
        safeops.scatter_reduce_(target, 0, index, torch.full_like(target, 3e38), "mean")
    assert (target.unique().tolist(), target._version) == ([1], 0)


def test_a_negated_view_is_written_under_inference_mode(device):
    with torch.inference_mode():
        table = torch.full((2, 4), 3.0, device=device)
        safeops.embedding(torch.tensor([1], device=device), table._neg_view(), max_norm=1.0)
    torch.testing.assert_close(table[:, 0].cpu(), torch.tensor([3, 0.5]))


@pytest.mark.parametrize("bad", [(0, 9, 0), (9, 9, 9), (1, 1, 9), (9, 0, 0)], ids=str)
@pytest.mark.parametrize("first", [0, 1])
def test_no_bad_part_of_a_subscript_lands_elsewhere(bad, first, device):
    table = torch.ones([1] * first + [4, 8, 8], device=device)
    key = (*[slice(None)] * first, *(torch.tensor([part], device=device) for part in bad))
    with safeops.guard(), safeops.collect() as faults:
        table[key] = torch.zeros(1, device=device)
        read = table[key]
    assert (table.all(), read.any(), faults[0].value) == (True, False, 9)


def test_resizing_out_warns(device):
    out = torch.zeros(3, device=device)
    with pytest.warns(UserWarning, match="was resized"):
        safeops.index_select(torch.ones(2, 2, device=device), 0, torch.tensor([1], device=device), out=out)
    assert out.tolist() == [[1, 1]]


def test_mixed_devices_are_refused():
    with pytest.raises(RuntimeError, match="same device, but 'index' is on meta and 'input' is on cpu"):
        safeops.gather(torch.zeros(3), 0, torch.zeros(1, dtype=torch.long, device="meta"))


def test_a_freed_storage_is_refused(device):
    table = torch.zeros(3, 4, device=device)
    table.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="larger than its storage"):
        safeops.embedding(torch.tensor([2], device=device), table)


def test_too_many_elements_are_refused(device):
    index = torch.zeros((), dtype=torch.long, device=device).expand(2**41)
    with pytest.raises(RuntimeError, match=r"at most 2\^40"):
        safeops.scatter(torch.zeros(1, device=device), 0, index, 1.0)
