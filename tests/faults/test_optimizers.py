"""In "defer", no step applies a faulty gradient."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import LBFGS, SGD, AdamW

import safeops
from tests.support import NAN, assert_equal, run_script

OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.1, momentum=0.9),
    "adamw_foreach": partial(AdamW, lr=0.1, foreach=True),
    "adamw_fused": partial(AdamW, lr=0.1, fused=True),
}
GOOD, BAD = [0, 1, 2], [0, 9, 2]


def backward(model, optimizer, ids, scale=lambda loss: loss):
    optimizer.zero_grad()
    loss = model(torch.tensor(ids, device=model.weight.device)).square().sum()
    scale(loss).backward()
    return loss


def plain_step(model, optimizer, ids, _):
    backward(model, optimizer, ids)
    optimizer.step()


def closure_step(model, optimizer, ids, _):
    optimizer.step(lambda: backward(model, optimizer, ids))


def keyword_closure_step(model, optimizer, ids, _):
    optimizer.step(closure=lambda: backward(model, optimizer, ids))


def scaled_step(model, optimizer, ids, scaler):
    backward(model, optimizer, ids, scaler.scale)
    scaler.step(optimizer)
    scaler.update()


def clipped_scaled_step(model, optimizer, ids, scaler):
    backward(model, optimizer, ids, scaler.scale)
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


def scaled_step_that_always_updates(model, optimizer, ids, scaler):
    backward(model, optimizer, ids, scaler.scale)
    try:
        scaler.step(optimizer)
    finally:
        scaler.update()


STEPS = [
    plain_step,
    closure_step,
    keyword_closure_step,
    scaled_step,
    clipped_scaled_step,
    scaled_step_that_always_updates,
]


def compare_with_skipping_the_batch(make_optimizer, step, device):
    theirs = torch.nn.Embedding(3, 4, device=device)
    ours = safeops.nn.Embedding.from_pretrained(theirs.weight.detach().clone(), freeze=False, on_fault="defer")
    runs = [(model, make_optimizer(model.parameters()), torch.amp.GradScaler(device)) for model in (ours, theirs)]
    for ids in (BAD, GOOD, BAD, GOOD):
        if ids is GOOD:
            for model, optimizer, scaler in runs:
                step(model, optimizer, ids, scaler)
        else:
            before = copy.deepcopy(ours.weight)
            with pytest.raises(safeops.OutOfBoundsError):
                step(ours, runs[0][1], ids, runs[0][2])
            assert_equal(ours.weight, before)
            assert ours.weight.grad is None
        torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_loop_that_catches_the_fault_trains_on(name, step, device):
    compare_with_skipping_the_batch(OPTIMIZERS[name], step, device)


def test_lbfgs(device):
    compare_with_skipping_the_batch(partial(LBFGS, lr=0.1, max_iter=3), closure_step, device)


def test_a_compiled_step(device):
    def compiled_sgd(parameters):
        optimizer = SGD(parameters, lr=0.1)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    torch.compiler.reset()
    compare_with_skipping_the_batch(compiled_sgd, plain_step, device)


@pytest.mark.parametrize("clears_after_a_fault", [False, True])
def test_no_other_optimizer_applies_the_gradient(clears_after_a_fault, device):
    table, head = safeops.nn.Embedding(3, 4, device=device, on_fault="defer"), torch.nn.Linear(4, 1, device=device)
    table.weight.detach()[1] = NAN
    optimizers, raised = [SGD(table.parameters(), lr=0.1), SGD(head.parameters(), lr=0.1)], []
    for batch, ids in enumerate(([1], [0], [2])):
        head(table(torch.tensor(ids, device=device))).sum().backward()
        try:
            for optimizer in optimizers:
                optimizer.step()
        except safeops.NonFiniteError:
            raised.append(batch)
            if not clears_after_a_fault:
                continue
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert head.weight.isfinite().all()
    assert raised == ([0] if clears_after_a_fault else [0, 1])


def test_an_optimizer_that_moves_before_its_closure(device):
    class Sharpness(SGD):
        def step(self, closure):
            model.weight.detach().add_(model.weight.grad)
            closure()

    model = safeops.nn.Embedding(3, 4, device=device, on_fault="defer")
    optimizer, before = Sharpness(model.parameters(), lr=0.1), model.weight.detach().clone()
    backward(model, optimizer, BAD)
    with pytest.raises(safeops.OutOfBoundsError):
        optimizer.step(lambda: backward(model, optimizer, BAD))
    assert_equal(model.weight.detach(), before)


class Takes(SGD):
    def step(self, model, closure=None):
        return model, closure


class PassesOn(SGD):
    def step(self, *args, **kwargs):
        return super().step(*args, **kwargs)


class Counted:
    def __init__(self, function=lambda: None):
        self.function, self.calls = function, 0

    def __call__(self):
        self.calls += 1
        return self.function()


def test_only_a_closure_is_wrapped_and_it_keeps_its_attributes():
    model, closure = safeops.nn.Embedding(3, 4, on_fault="defer"), Counted()
    received, guarded = Takes(model.parameters()).step(model, closure)
    guarded()
    guarded.label = "set by the step"
    assert (received, guarded.calls, closure.label) == (model, 1, "set by the step")


@pytest.mark.parametrize("kind", [Takes, PassesOn])
def test_a_closure_is_found_by_its_name(kind, device):
    model = safeops.nn.Embedding(3, 4, device=device, on_fault="defer")
    optimizer = kind(model.parameters())
    closure = Counted(lambda: backward(model, optimizer, BAD))
    with pytest.raises(safeops.OutOfBoundsError):
        optimizer.step(model, closure)[1]() if kind is Takes else optimizer.step(closure)
    assert model.weight.grad is None


def test_the_first_deferred_call_of_a_process_is_in_a_closure():
    result = run_script("""
        import safeops, torch

        class Shows(torch.optim.SGD):
            def step(self, closure):
                print(closure is bad)
                return super().step(closure)

        def bad():
            weight.sum().backward()
            safeops.embedding(torch.tensor([9]), weight, on_fault="defer").sum().backward()

        weight = torch.zeros(3, 1, requires_grad=True)
        optimizer = Shows([weight], lr=1)
        for _ in range(2):
            try:
                optimizer.step(bad)
            except safeops.OutOfBoundsError as fault:
                print(fault.value, weight.any().item(), weight.grad)
        bad()
        try:
            safeops.check()
        except safeops.OutOfBoundsError:
            print("deferred")
    """)
    assert result.stdout.splitlines() == ["True", "9 False None", "False", "9 False None", "deferred"], result.stderr


def test_a_scaler_that_skips_the_step_still_raises(device):
    model = safeops.nn.Embedding.from_pretrained(torch.full((3, 4), NAN, device=device), freeze=False, on_fault="defer")
    with pytest.raises(safeops.NonFiniteError):
        scaled_step(model, SGD(model.parameters()), GOOD, torch.amp.GradScaler(device))


@pytest.mark.parametrize("mode", ["raise", "defer"])
def test_a_scalers_own_overflows_raise_nothing(mode, device):
    model = safeops.nn.Embedding(3, 4, device=device, on_fault=mode)
    head, scaler = torch.nn.Linear(4, 1, device=device), torch.amp.GradScaler(device, init_scale=2.0**24)
    optimizer, before = SGD(model.parameters(), lr=0.1), model.weight.detach().clone()
    for _ in range(16):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = head(model(torch.tensor(GOOD, device=device))).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**24
    assert (model.weight != before).all()
