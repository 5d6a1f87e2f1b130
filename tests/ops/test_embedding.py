import copy
import io
import pickle

import pytest
import torch

import safeops
from tests.support import NAN, assert_equal, fields, stock

OPTIONS = [
    {},
    {"padding_idx": 0},
    {"padding_idx": -2},
    {"max_norm": 1.5},
    {"max_norm": 2.0, "norm_type": 1.0},
    {"max_norm": 0.8, "norm_type": float("inf")},
    {"scale_grad_by_freq": True},
    {"scale_grad_by_freq": True, "padding_idx": 3, "max_norm": 1.0},
    {"sparse": True},
    {"sparse": True, "padding_idx": 3},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_trains_as_stock(options, device):
    if device == "cuda" and options.get("norm_type") == float("inf"):
        pytest.skip("stock's CUDA kernel takes every row's infinity norm to be 1")
    theirs = torch.nn.Embedding(9, 6, device=device, dtype=torch.float64, **options)
    ours = safeops.nn.Embedding(9, 6, device=device, dtype=torch.float64, **options)
    ours.load_state_dict(theirs.state_dict())
    optimizer = torch.optim.SGD([ours.weight, theirs.weight], lr=0.3)
    for _ in range(3):
        ids, target = torch.randint(8, (3, 7), device=device), torch.randn(3, 7, 6, device=device)
        optimizer.zero_grad()
        outputs = ours(ids), theirs(ids)
        sum((output - target).square().sum() for output in outputs).backward()
        optimizer.step()
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
        torch.testing.assert_close(ours.weight, theirs.weight)


def test_checkpoints_load_both_ways():
    for source, target in [(safeops.nn.Embedding, torch.nn.Embedding), (torch.nn.Embedding, safeops.nn.Embedding)]:
        saved, loaded, file = source(5, 3), target(5, 3), io.BytesIO()
        torch.save(saved.state_dict(), file)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_equal(loaded.weight, saved.weight)


def test_from_pretrained():
    table = torch.randn(4, 2)
    module = safeops.nn.Embedding.from_pretrained(table, padding_idx=1, finite="nan")
    assert isinstance(module, safeops.nn.Embedding)
    assert not module.weight.requires_grad
    assert repr(module) == "Embedding(4, 2, padding_idx=1, finite='nan')"
    assert_equal(module(torch.tensor([1])), table[1:2])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_keep_their_options(duplicate):
    module = safeops.nn.Embedding.from_pretrained(torch.full((2, 2), NAN), finite="off")
    assert duplicate(module)(torch.tensor(1)).isnan().all()


@pytest.mark.parametrize("bad_id", [-1, 4])
def test_max_norm_rewrites_nothing_before_a_fault(bad_id, device):
    table = torch.full((4, 3), 10.0, device=device)
    with pytest.raises(safeops.OutOfBoundsError) as caught:
        safeops.embedding(torch.tensor([0, bad_id], device=device), table, max_norm=1.0)
    assert fields(caught.value, "position", "value") == ((1,), bad_id)
    assert (table == 10).all()


def test_max_norm_may_not_make_a_nan_unnoticed(device):
    table = torch.tensor([[float("inf"), 1]], device=device)
    with pytest.raises(safeops.NonFiniteError, match="is nan"):
        safeops.embedding(torch.tensor([0], device=device), table, max_norm=1.0, finite="nan")


def test_jagged_ids(device):
    table = torch.randn(5, 2, device=device, requires_grad=True)
    ids = torch.nested.nested_tensor([torch.tensor([1, 4]), torch.tensor([1])], layout=torch.jagged, device=device)
    ours, theirs = safeops.embedding(ids, table), stock.embedding(ids, table)
    assert ours.shape == theirs.shape
    assert_equal(*[(each.values(), torch.autograd.grad(each.values().sum(), table)) for each in (ours, theirs)])
    assert_equal(safeops.embedding_bag(ids, table), stock.embedding_bag(ids, table))


def test_max_norm_past_a_fault_rewrites_only_valid_rows(device):
    table = torch.full((4, 4), 10.0, device=device)
    with safeops.collect() as faults:
        safeops.embedding(torch.tensor([0, -1], device=device), table, max_norm=1.0)
    assert [fault.repeats for fault in faults] == [0]
    torch.testing.assert_close(table[:, 0].cpu(), torch.tensor([0.5, 10, 10, 10]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [8, 3])
def test_gradients_accumulate_in_float32(dtype, width, device):
    """Summed in bfloat16, 4,096 ones stop at 256."""
    table = torch.zeros(3, width, dtype=dtype, device=device, requires_grad=True)
    safeops.embedding(torch.ones(4096, dtype=torch.long, device=device), table).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 4096, 0]


def test_gradient_is_as_close_to_float64_as_stocks(device):
    ids, grad = torch.randint(20, (3000,), device=device), torch.randn(3000, 8, device=device)

    def gradient(ops, dtype):
        table = torch.zeros(20, 8, dtype=dtype, device=device, requires_grad=True)
        return torch.autograd.grad(ops.embedding(ids, table), table, grad.to(dtype))[0]

    exact = gradient(stock, torch.float64)
    assert (gradient(safeops, torch.float32) - exact).norm() <= 2 * (gradient(stock, torch.float32) - exact).norm()


def test_a_sparse_gradient_holds_no_bad_index(device, stock_sees_no_bad_index):
    table = torch.ones(4, 2, device=device, requires_grad=True)
    with safeops.collect():
        safeops.embedding(torch.tensor([3, 7, -1], device=device), table, sparse=True).sum().backward()
    assert table.grad._indices().tolist() == [[3, 0, 0]]
    assert table.grad._values().tolist() == [[1, 1], [0, 0], [0, 0]]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_nan_gradient_is_a_fault_except_for_padding(sparse, device):
    table, ids = torch.ones(4, 2, device=device, requires_grad=True), torch.tensor([[0, 2]], device=device)
    output = safeops.embedding(ids, table, padding_idx=0, sparse=sparse, finite="all")
    output.backward(torch.tensor([[[NAN, NAN], [1, 1]]], device=device), retain_graph=True)
    with pytest.raises(safeops.NonFiniteError) as caught:
        output.backward(torch.tensor([[[NAN, NAN], [1, NAN]]], device=device))
    assert fields(caught.value, "argument", "position", "count") == ("grad", (0, 1, 1), 1)


@pytest.mark.slow
def test_distilgpt2_follows_stocks_loss_curve():
    import transformers

    name, device = "distilbert/distilgpt2", "cuda" if torch.cuda.is_available() else "cpu"
    text = ["An index that is out of range ends the process, and says nothing of where or why."] * 2
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)

    def train(is_checked):
        model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device).eval()
        for attribute in ("wte", "wpe") if is_checked else ():
            weight = getattr(model.transformer, attribute).weight
            checked = safeops.nn.Embedding(*weight.shape, device="meta")
            checked.weight = weight  # the same parameter, so the output layer stays tied to it
            setattr(model.transformer, attribute, checked)
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
        return model, torch.stack(losses).detach()

    (model, losses), (_, expected) = train(True), train(False)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert losses[-1] < losses[0] / 2
    with pytest.raises(safeops.OutOfBoundsError, match=r"from: .*test_embedding\.py") as caught:
        model(ids + 50257)
    assert caught.value.module == "transformer.wte"
