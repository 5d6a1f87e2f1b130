"""A watch names the buffers that a pass has poisoned."""

import re

import pytest
import torch
from torch import nn

import safeops
from tests.support import INF, NAN, fields

pytestmark = pytest.mark.parametrize("has_model", [False, True], ids=["watch", "watch-model"])


def faults_of(model, has_model, *batches, restore=None):
    found = []
    with safeops.watch(model if has_model else None):
        for batch in batches:
            with safeops.collect(restore=restore) as faults:
                model(batch).sum().backward()
            model.zero_grad()
            found.append(faults)
    return found


def named(faults):
    notes = [note for fault in faults for note in re.findall(r"poisoned buffers? (.*);", str(fault))]
    return {name for note in notes for name in re.findall(r"'(.*?)'", note)}


def not_finite(model):
    return {name for name, buffer in model.named_buffers() if not buffer.isfinite().all()}


def batches(device, bad):
    good = torch.randn(4, 2, device=device)
    return good, good.index_fill(0, torch.tensor([1], device=device), bad)


class Tracker(nn.Module):
    """Its output is finite whatever its buffer gets."""

    def __init__(self, update, start=0.0, persistent=True):
        super().__init__()
        self.update, self.scale = update, nn.Parameter(torch.ones(()))
        self.register_buffer("state", torch.full((2,), start), persistent=persistent)

    def forward(self, x):
        self.state = self.update(self.state, x)
        return x.nan_to_num(0, 0, 0) * self.scale


class Log(nn.Module):
    def forward(self, x):
        return x.log()


def test_those_after_the_birth_and_no_others(has_model, device):
    model = nn.Sequential(nn.BatchNorm1d(2), Log(), nn.Sequential(nn.BatchNorm1d(2))).to(device)
    ((fault,),) = faults_of(model, has_model, torch.randn(4, 2, device=device))
    assert named([fault]) == not_finite(model) == {"2.0.running_mean", "2.0.running_var"}
    assert (fault.origin.op, "collect(restore=model)" in str(fault)) == ("log", True)


@pytest.mark.parametrize("restores", [False, True])
def test_once_for_each_bad_batch(restores, has_model, device):
    model, (good, bad) = nn.Sequential(nn.BatchNorm1d(2)).to(device), batches(device, NAN)
    found = faults_of(model, has_model, good, bad, good, bad.clone(), restore=model if restores else None)
    both = {"0.running_mean", "0.running_var"}
    assert [(len(faults), named(faults)) for faults in found] == [(0, set()), (1, both), (0, set()), (1, both)]
    assert not_finite(model) == (set() if restores else both)


def test_one_that_is_poisoned_though_the_loss_is_finite(has_model, device):
    model = nn.Sequential(Tracker(lambda state, x: 0.9 * state + x.mean(0))).to(device)
    clean, (fault,), later = faults_of(model, has_model, *batches(device, NAN), batches(device, NAN)[0])
    assert (clean, named([fault]), later) == ([], {"0.state"}, [])
    if has_model:
        assert fields(fault, "op", "argument", "position", "phase") == ("watch", "0.state", (0,), "forward")


def test_a_variance_that_overflows(has_model, device):
    model = nn.Sequential(nn.BatchNorm1d(2)).to(device)
    (faults,) = faults_of(model, has_model, batches(device, 1e30)[1])
    assert (named(faults), not_finite(model), faults[0].origin.op) == ({"0.running_var"},) * 2 + ("batch_norm",)


@pytest.mark.parametrize(
    "tracker",
    [
        lambda: Tracker(lambda state, x: state.roll(1), start=NAN),
        lambda: Tracker(lambda state, x: state.clone(), start=INF),
        lambda: Tracker(lambda state, x: state.fill_(NAN)),
        lambda: Tracker(lambda state, x: state.copy_(torch.tensor(INF))),
        lambda: Tracker(lambda state, x: state.copy_(torch.tensor(NAN))),
        lambda: Tracker(lambda state, x: (state * 0).log()),
        lambda: Tracker(lambda state, x: x.mean(0), persistent=False),
    ],
    ids=["placeholder", "minimum", "filled", "reset-to-inf", "reset-to-nan", "mask", "cache"],
)
def test_no_false_alarm(tracker, has_model, device):
    model, bad = tracker().to(device), batches(device, NAN)[1]
    with safeops.watch(model if has_model else None):
        model(bad).sum().backward()
    assert not_finite(model) == {"state"}
