"""collect(restore=model): a skipped batch leaves nothing in the buffers."""

import copy

import pytest
import torch
from torch import nn

import safeops
from tests.support import NAN, assert_equal, look_up


def buffers(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers(remove_duplicate=False)}


def bad_batch(model, device="cpu"):
    with safeops.collect(restore=model) as faults:
        safeops.check_finite(model(torch.full((4, 3), NAN, device=device)))
    assert len(faults) == 1


class Stateful(nn.Module):
    def __init__(self, change, state, persistent=True):
        super().__init__()
        self.change = change
        self.register_buffer("state", state, persistent)

    def forward(self, x):
        self.change(self, x)
        return x


def test_training_ends_as_if_the_bad_batch_had_never_come(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device)
    reference, batches = copy.deepcopy(model), torch.randn(4, 5, 3, device=device)
    batches[1, 2, 0] = NAN
    optimizer, reference_optimizer = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference))
    for batch in batches:
        optimizer.zero_grad()
        with safeops.collect(restore=model) as faults:
            loss = model(batch).pow(3).mean()
            safeops.check_finite(loss)
            loss.backward()
        if not faults:
            optimizer.step()
    for batch in batches[[0, 2, 3]]:
        reference_optimizer.zero_grad()
        reference(batch).pow(3).mean().backward()
        reference_optimizer.step()
    assert_equal(model.state_dict(), reference.state_dict())


CHANGES = {
    "in place": lambda module, x: module.state.add_(x[0]),
    "assigned": lambda module, x: setattr(module, "state", module.state + x[0]),
    "changed, then assigned": lambda module, x: setattr(module, "state", module.state.add_(x[0]) * 2),
    "new data": lambda module, x: setattr(module.state, "data", x.clone()),
    "resized": lambda module, x: module.state.resize_(x.shape).copy_(x),
    "grown": lambda module, x: setattr(module, "state", torch.cat([module.state, x[0]])),
    "set to None": lambda module, x: setattr(module, "state", None),
    "deleted": lambda module, x: delattr(module, "state"),
    "added": lambda module, x: module.register_buffer("more", x),
}


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_each_way_to_change_a_buffer(change, persistent):
    state = torch.arange(3.0)
    model = Stateful(CHANGES[change], state, persistent)
    bad_batch(model)
    assert model.state is state
    assert_equal(buffers(model), {"state": torch.arange(3.0)})


def test_shared_empty_expanded_sparse_and_inference_buffers():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3), Stateful(lambda m, x: setattr(m, "state", x), None))
    model[1].running_mean = model[0].running_mean
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    model.register_buffer("edges", torch.eye(2).to_sparse())
    model.register_buffer("rows", torch.eye(2).to_sparse_csr())
    with torch.inference_mode():
        model.register_buffer("cache", torch.ones(2))
    before, address = buffers(model), model[0].running_mean.data_ptr()
    bad_batch(model)
    assert_equal(buffers(model), before)
    assert model[0].running_mean.data_ptr() == model[1].running_mean.data_ptr() == address


def test_a_lazy_buffer_gets_its_initial_values():
    model, unused = nn.LazyBatchNorm1d(), nn.LazyBatchNorm1d()
    with safeops.collect(restore=unused):
        look_up([7], "cpu")
    bad_batch(model)
    assert_equal(buffers(model), buffers(nn.BatchNorm1d(3)))
    assert (len(model._forward_pre_hooks), len(unused._forward_pre_hooks)) == (0, 1)  # torch's own


def test_a_scripted_model():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(3)))
    bad_batch(model)
    assert_equal(buffers(model), buffers(nn.Sequential(nn.BatchNorm1d(3))))


def test_a_cache_that_grew_is_kept():
    model = Stateful(lambda module, x: setattr(module, "state", torch.arange(len(x))), torch.arange(2), False)
    bad_batch(model)
    assert model.state.tolist() == [0, 1, 2, 3]


def test_backward_still_works_after_the_block():
    model = nn.BatchNorm1d(3)
    with safeops.collect(restore=model):
        loss = model(torch.randn(4, 3)).sum()
        look_up([7], "cpu")
    loss.backward()
    assert model.bias.grad.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("ids", "error", "batches"), [([7], KeyError, 0), ([0], safeops.SafeOpsError, 0), ([0], KeyError, 1)]
)
def test_when_an_exception_leaves_the_block(ids, error, batches, device):
    model = nn.BatchNorm1d(3)

    def step():
        with safeops.collect(restore=model):
            model(torch.randn(4, 3))
            look_up(ids, device)
            raise error

    with pytest.raises(error):
        step()
    assert model.num_batches_tracked == batches


def test_restore_takes_a_module():
    with (
        pytest.raises(TypeError, match=r"'restore' must be a torch\.nn\.Module, not bool"),
        safeops.collect(restore=True),
    ):
        pass
