import copy
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import safeops
from tests.support import ROOT, assert_equal, fault_of, fields


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


class Offset(nn.Embedding):
    def forward(self, ids, shift=1):
        return F.embedding(ids + shift, self.weight * 2, padding_idx=0)


class Subscripted(nn.Embedding):
    def forward(self, ids):
        return self.weight[ids] + self.weight[:1]


class Sliced(nn.Embedding):
    def forward(self, ids):
        mask = torch.zeros(6, device=ids.device).log()
        return self.weight[None, ids, ..., :4][0] + mask[ids % 6].exp()[..., None]


class Selected(nn.Embedding):
    def forward(self, ids):
        return self.weight.index_select(0, ids.flatten()).view(*ids.shape, -1)


class Inherited(nn.Embedding):
    finite = "its own attribute"


class ScaledBag(nn.EmbeddingBag):
    def forward(self, ids):
        return super().forward(ids) * 3


KINDS = [nn.Embedding, nn.EmbeddingBag, Scaled, Offset, Subscripted, Sliced, Selected, Inherited, ScaledBag]


class Tied(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.head = kind(6, 4), nn.Linear(4, 6)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


def good(device="cpu"):
    return torch.tensor([[0, 4], [2, 2]], device=device)


def train(model, optimizer, ids):
    optimizer.zero_grad()
    logits = model(ids)
    logits.square().sum().backward()
    optimizer.step()
    return logits.detach()


@pytest.mark.parametrize("kind", KINDS)
def test_it_computes_what_it_did_and_is_checked(kind, device):
    model = Tied(kind).to(device)
    reference = copy.deepcopy(model)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, reference)]
    calls, table = [], model.table
    table.register_forward_hook(lambda *_: calls.append(None))
    for step in range(3):
        if step == 1:
            assert safeops.convert(model) is model
        torch.testing.assert_close(*map(train, (model, reference), optimizers, [good(device)] * 2))
    assert (model.table, len(calls), type(table).__name__) == (table, 3, kind.__name__)
    assert isinstance(table, kind)
    assert model.head.weight is table.weight
    assert list(model.state_dict()) == list(reference.state_dict())
    assert fields(fault_of(model, good(device) * 2), "module", "count") == ("table", 1)

    assert safeops.revert(safeops.convert(model)) is model
    assert type(table) is kind
    assert vars(table).keys() == vars(reference.table).keys()


@pytest.mark.parametrize("kind", KINDS)
def test_it_compiles_whole(kind):
    torch.compiler.reset()
    model = Tied(kind)
    expected = model(good())
    compiled = torch.compile(safeops.convert(model), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(good()), expected)
    fault = fault_of(compiled, good() * 2)
    assert (fault.module, fault.call_site.filename) == ("table", __file__)


@pytest.mark.parametrize("kind", KINDS)
def test_it_pickles_and_copies(kind):
    model, stored = safeops.convert(Tied(kind), on_fault="warn"), io.BytesIO()
    torch.save(model, stored)
    stored.seek(0)
    for twin in (torch.load(stored, weights_only=False), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_equal(twin(good()), model(good()))
        with safeops.collect() as faults:
            twin(good() * 2)
        assert len(faults) == 1
        assert type(safeops.revert(twin).table) is kind


@pytest.mark.parametrize("kind", [nn.Embedding, Inherited, Subscripted])
def test_options(kind):
    model = safeops.convert(Tied(kind), on_fault="defer", finite="off")
    model.table.weight.data[0] = torch.nan
    model(good() * 2)
    assert fields(fault_of(safeops.check), "value", "others") == (8, ())
    assert getattr(safeops.revert(model).table, "finite", None) == getattr(kind, "finite", None)
    with pytest.raises(ValueError, match="choose from"):
        safeops.convert(model, finite="yes")


def test_a_parametrized_table():
    model = Tied(nn.Embedding)
    parametrize.register_parametrization(model.table, "weight", nn.Tanh())
    twin, expected = copy.deepcopy(model), model(good())
    assert_equal(safeops.convert(model)(good()), expected)
    assert not isinstance(twin.table, safeops.nn.Embedding)
    parametrize.remove_parametrizations(model.table, "weight")
    assert fault_of(model, good() * 2).module == "table"
    assert type(safeops.revert(model).table) is nn.Embedding


def test_tensors_that_we_do_not_take_go_to_stock():
    class Sparse(nn.Embedding):
        def forward(self, ids):
            return self.weight.to_sparse().index_select(0, ids).to_dense()

    table = Sparse(3, 2)
    assert_equal(safeops.convert(table)(torch.tensor([2])), table.weight[2:])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_refuses_rather_than_drop_the_checks():
    with pytest.raises(torch.jit.frontend.NotSupportedError):
        torch.jit.script(safeops.convert(Subscripted(3, 2)))


def test_revert_leaves_modules_that_were_built_checked():
    model = safeops.revert(safeops.convert(Tied(safeops.nn.Embedding)))
    assert type(model.table) is safeops.nn.Embedding


def test_it_says_what_it_cannot_check():
    class ShardedEmbedding(nn.Module):
        num_embeddings = 5

    model = nn.ModuleDict({"own": ShardedEmbedding(), "patched": nn.Embedding(2, 2), "plain": nn.Embedding(2, 2)})
    model.patched.forward = model.patched.forward
    with pytest.warns(UserWarning, match=r"(?s)unchecked.*own \(ShardedEmbedding\).*patched \(Embedding\)") as caught:
        safeops.convert(model)
    assert "plain" not in str(caught[0].message)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        safeops.convert(model.state_dict())


def test_a_stored_converted_model_opens(monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.test_convert", sys.modules[__name__])  # where it says that `Scaled` is
    model = torch.load(ROOT / "tests" / "stored" / "converted.pt", weights_only=False)
    assert [table(torch.tensor(1)).item() for table in model] == [2, 6]
    assert [fault_of(table, torch.tensor(2)).value for table in model] == [2, 2]
    assert [type(table) for table in safeops.revert(model)] == [nn.Embedding, Scaled]
