"""watch() names the op and the line where a NaN was born, and is silent about those that do no harm."""

import copy
import gc
import json
import math
import os
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import safeops
from tests.support import INF, NAN, assert_equal, fields, next_line, on_another_thread, run_python, run_script
from tests.watch.test_model import Apply

HERE = os.path.relpath(__file__)


def faults_of(program):
    with safeops.collect() as faults, safeops.watch():
        program()
    return faults


def only_fault(program):
    (fault,) = faults_of(program)
    assert type(fault) is safeops.NonFiniteError
    return fault


def fault_of_loss(function, values, device, dtype=torch.float32):
    """`function` is a lambda on one line, which takes the blame."""
    x = torch.tensor(values, device=device, dtype=dtype, requires_grad=True)
    fault = only_fault(lambda: function(x).sum().backward())
    assert fault.origin.call_site == (__file__, function.__code__.co_firstlineno)
    return fault


def test_the_whole_report(device):
    def normalize(_, x):
        sites.append(next_line())
        scale = torch.tensor([4.0, -3.0, 1.0], device=device).pow(-0.5)
        return x * scale

    def step():
        sites.append(None)
        loss = model(torch.ones(3, device=device)).sum()
        sites[0] = next_line()
        loss.backward()

    sites, model = [], nn.Sequential(nn.Linear(3, 3), nn.Sequential(Apply(normalize)), nn.Linear(3, 1)).to(device)
    fault = only_fault(step)
    assert fault.origin == safeops.Origin("pow", "forward", sites[1], "1.0", (-3.0, -0.5))
    assert fields(fault, "op", "position", "count", "total", "call_site") == ("pow", (1,), 1, 3, sites[1])
    assert str(fault).startswith(f"pow made nan from (-3.0, -0.5) at [1], on {fault.device}\n")
    assert f"1 of 3 values; it reached the loss at {HERE}:{sites[0][1]}" in str(fault)
    assert fault.hints == ("a negative base with a fractional exponent",)
    assert pickle.loads(pickle.dumps(fault)).origin == fault.origin
    assert json.loads(json.dumps(fault.to_dict(), allow_nan=False))["origin"]["operands"] == [-3.0, -0.5]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_keeps_other_values_beneath_the_operands(device):
    @torch.jit.script
    def scripted(masked, x):
        return masked.exp() + torch.log(x)

    masked, x = torch.tensor([7.0, -INF], device=device), torch.tensor([-1.0, 1.0], device=device, requires_grad=True)
    with torch.jit.optimized_execution(False):  # as after the runs that profile it
        fault = only_fault(lambda: scripted(masked, x).sum().backward())
    assert (fault.origin.op, fault.origin.operands) == ("log", (-1.0,))


def labels(x, *values):
    return torch.tensor(values, device=x.device)


FORWARD = {
    "0 / 0": (lambda x: x / x, [1.0, 0.0], "div", (0.0, 0.0)),
    "a division by 0": (lambda x: 1 + x / 0, [1.0], "div", (1.0, 0.0)),
    "the log of 0": (lambda x: (x * x.log()).neg(), [1.0, 0.0], "log", (0.0,)),
    "the log of a negative": (lambda x: x.log(), [1.0, -2.0], "log", (-2.0,)),
    "the root of a negative": (lambda x: (x - 3).sqrt(), [4.0, 1.0], "sqrt", (-2.0,)),
    "outside [-1, 1]": (lambda x: x.acos(), [1.5], "acos", (1.5,)),
    "inf - inf": (lambda x: x.exp() - x.exp(), [1.0, 200.0], "exp", (200.0,)),
    "0 * inf": (lambda x: x.masked_fill(x > 0, -INF) * 0, [0.0, 1.0], "mul", (-INF, 0.0)),
    "wholly masked": (lambda x: F.softmax(x.masked_fill(x > 0, -INF), -1), [[0.0, 1.0], [1.0, 1.0]], "softmax", None),
    "the input is empty": (lambda x: x[x > 5].mean(), [1.0], "mean", None),
    "every label is": (lambda x: F.cross_entropy(x, labels(x, -100)), [[1.0, 2.0]], "cross_entropy", None),
    "at least two values": (lambda x: x.std(), [1.0], "std", None),
    "too large for its dtype": (lambda x: x @ x, [1e30], "matmul", None),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("hint", FORWARD)
def test_born_in_forward(hint, device):
    function, values, op, operands = FORWARD[hint]
    fault = fault_of_loss(function, values, device)
    assert fields(fault.origin, "op", "phase", "operands") == (op, "forward", operands)
    assert (hint in " ".join(fault.hints), "float16" in str(fault)) == (True, False)


BACKWARD = {
    "sqrt": (lambda x: x.sqrt(), [1.0, 0.0], "infinite at 0"),
    "pow": (lambda x: x.square().sum() ** 0.5, [0.0, 0.0], "infinite at 0"),
    "log": (lambda x: torch.where(x > 0, x.log(), 0), [1.0, 0.0], "masked out"),
    "acos": (lambda x: x.acos(), [1.0], "infinite at -1 and 1"),
    "div": (lambda x: torch.where(x != 0, x.cos() / x, 0), [1.0, 0.0], "divided by 0"),
}


@pytest.mark.parametrize("op", BACKWARD)
def test_born_in_backward_names_the_forward_op_and_line(op, device):
    function, values, hint = BACKWARD[op]
    fault = fault_of_loss(function, values, device)
    assert (fault.origin.op, fault.origin.phase, hint in " ".join(fault.hints)) == (op, "backward", True)
    assert f"the backward of {op} made" in str(fault)


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 12.0), (torch.bfloat16, 99.0), (torch.float64, 999.0)])
def test_float16_is_named_only_when_it_is(dtype, value, device):
    fault = fault_of_loss(lambda x: x.exp(), [value], device, dtype)
    assert ("overflow" in str(fault), "65,504" in str(fault)) == (dtype != torch.float16, dtype == torch.float16)


def test_an_epsilon_that_underflows(device):
    fault = fault_of_loss(lambda x: F.normalize(x, dim=0), [0.0, 0.0], device, torch.float16)
    assert (fault.origin.op, "underflows" in str(fault)) == ("normalize", True)


def test_an_infinity_and_the_nan_that_it_became(device):
    def program():
        sites.append(next_line())
        scores = x.exp()
        sites.append(next_line())
        (scores / scores.sum()).sum().backward()

    sites, x = [], torch.tensor([1.0, 100.0], device=device, requires_grad=True)
    fault = only_fault(program)
    assert fields(fault.origin, "op", "call_site") == ("exp", sites[0])
    assert f"became NaN later: div made nan from (inf, inf) at [1], at {HERE}:{sites[1][1]}" in str(fault)


def test_what_does_no_harm_is_no_fault_and_takes_no_blame(device):
    def harmless():
        scratch = torch.empty(64, device=device).fill_(NAN)
        del scratch
        torch.empty(64, device=device)[:2].copy_(x.detach())
        ratio = (x.detach() * 0 / 0).nan_to_num()
        masked = (x + torch.tensor([0, -INF], device=device)).softmax(0)
        return ratio + masked + torch.where(x > 0, x, (-x.detach()).log())

    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    assert faults_of(lambda: harmless().sum().backward()) == []
    assert only_fault(lambda: (harmless() + (-x).sqrt()).sum().backward()).origin.op == "sqrt"


@pytest.mark.parametrize(
    "join", [lambda a, b: torch.where(a.isnan(), b, a), lambda a, b: torch.cat([a, b])[2:], lambda a, b: (a * b)[1:]]
)
def test_a_harmless_nan_that_shares_a_tensor_with_the_cause(join, device):
    def program():
        harmless = zeros / zeros
        (weight * join(harmless, (zeros - 1).sqrt())).sum().backward()

    zeros, weight = torch.zeros(2, device=device), torch.ones((), device=device, requires_grad=True)
    fault = only_fault(program)
    assert (fault.origin.op, "may have reached it too: div made nan" in str(fault)) == ("sqrt", True)


def test_an_overflow_beside_a_mask_is_no_masked_row(device):
    mask = torch.full((1, 2, 2), -INF, device=device, dtype=torch.half).triu(1)
    fault = fault_of_loss(lambda x: mask.baddbmm(x, x.mT).softmax(-1), [[[300.0], [1.0]]], device, torch.half)
    assert (fault.origin.op, "65,504" in str(fault), "wholly masked" in str(fault)) == ("baddbmm", True, False)


def test_a_masked_target(device):
    mask = torch.tensor([[True, False]], device=device)
    fault = fault_of_loss(lambda x: F.cross_entropy(x.masked_fill(mask, -INF), labels(x, 0)), [[1.0, 2.0]], device)
    assert (fault.origin.op, "the label names it" in str(fault)) == ("cross_entropy", True)


@pytest.mark.parametrize("rows", [4, 1000])
@pytest.mark.parametrize("kind", [safeops.nn.Embedding, safeops.nn.EmbeddingBag, nn.Embedding])
def test_a_value_is_followed_through_our_own_kernels(kind, rows, device):
    table = kind(rows, 64).to(device)
    optimizer = torch.optim.SGD(table.parameters())
    with safeops.guard(on_fault="defer"), safeops.watch(), pytest.raises(safeops.NonFiniteError) as caught:  # noqa: PT012
        (table(torch.tensor([[1, 2]], device=device)) * 0).sqrt().sum().backward()
        optimizer.step()
    assert (caught.value.origin.op, bool(table.weight.isfinite().all())) == ("sqrt", True)


def test_what_is_masked_after_a_module_in_training_is_no_fault(device):
    x, root = -torch.ones(2, device=device, requires_grad=True), Apply(lambda _, x: x + x.detach().sqrt())
    assert faults_of(lambda: checkpoint(root, x, use_reentrant=True).nan_to_num().sum().backward()) == []
    root.eval()
    assert faults_of(lambda: [root(x).nan_to_num().sum().backward() for _ in range(100)]) == []


def test_every_way_to_spoil_a_parameter(device):
    class Rescaling(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            weight.div_(0)

    def in_a_subclass():
        Rescaling([weight]).step()

    def by_hand():
        weight.data -= (weight.grad - 1).log()

    def from_a_loaded_state():
        optimizers.append(optimizer := torch.optim.SGD([weight], momentum=0.9))
        optimizer.state[weight]["momentum_buffer"] = torch.from_numpy(np.full(1, NAN, np.float32)).to(device)
        optimizer.step()

    optimizers = [torch.optim.SGD([torch.ones(1)])]  # which gives the base's step its hooks too
    for update, op in [(in_a_subclass, "div"), (by_hand, "log"), (from_a_loaded_state, None)]:
        weight = torch.ones(1, device=device, requires_grad=True)
        fault = only_fault(lambda weight=weight, update=update: (weight.sum().backward(), update()))
        assert fault.origin.op == op
    assert ("momentum_buffer" in fault.argument, "checkpoint" in str(fault)) == (True, True)


def test_a_program_that_stops_at_its_own_test_learns_of_the_birthplace(device, capsys):
    def program(stop):
        best = torch.tensor(INF)  # noqa: F841  (which is on purpose)
        if not math.isfinite(torch.tensor(-1.0, device=device).sqrt().item()):
            raise stop

    with pytest.raises(ValueError, match="diverged") as caught, safeops.watch():
        program(ValueError("diverged"))
    assert "sqrt made nan" in caught.value.__notes__[0]
    with pytest.raises(SystemExit), safeops.watch():
        program(SystemExit(1))
    assert "sqrt made nan" in capsys.readouterr().err


def test_a_nan_in_an_unused_part_of_a_tensor_takes_no_blame(device):
    x = torch.tensor([-1.0, 1.0, 2.0], device=device)
    weight = torch.ones((), device=device, requires_grad=True)
    assert only_fault(lambda: (weight * (x.log()[1:] - 1).sqrt()).sum().backward()).origin.op == "sqrt"


def test_a_nan_that_only_reaches_a_gradient_through_what_an_op_saved(device):
    def program():
        scores = x + torch.tensor([[0.0], [-INF]], device=device)
        F.cross_entropy(scores, labels(x, 0, 1), reduction="none")[0].backward()

    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
    assert fields(only_fault(program).origin, "op", "phase") == ("cross_entropy", "forward")


def test_the_profiler_still_sees_inside_an_op():
    with safeops.watch(), torch.profiler.profile() as profile:
        F.linear(torch.ones(2, 2), torch.ones(2, 2), torch.ones(2))
    assert "aten::addmm" in {event.name for event in profile.events()}


@pytest.mark.parametrize("make", [torch.from_numpy, torch.tensor, lambda array: torch.tensor(array.tolist())])
def test_a_value_that_came_with_the_batch(make, device):
    model = nn.Linear(2, 1).to(device)
    array = np.array([[1, 2], [3, NAN]], dtype=np.float32)
    fault = only_fault(lambda: model(make(array).to(device)).sum().backward())
    assert (fault.origin.op, fault.position, "came in with the batch" in str(fault)) == (None, (1, 1), True)


@pytest.mark.parametrize("loads_inside", [False, True])
def test_a_value_that_came_with_a_checkpoint(loads_inside, device):
    def program():
        if loads_inside:
            model.load_state_dict(state)
        model(torch.ones(2, device=device)).sum().backward()

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)
    state = copy.deepcopy(model.state_dict())
    state["1.weight"][0, 1] = NAN
    if not loads_inside:
        model.load_state_dict(state)
    fault = only_fault(program)
    assert (fault.origin.op, fault.position, "checkpoint" in str(fault)) == (None, (0, 1), True)
    assert loads_inside or fault.argument == "1.weight"


@pytest.mark.parametrize("options", [{}, {"foreach": True}])
def test_born_in_a_step(options, device):
    model = nn.Sequential(nn.Embedding(6, 4, dtype=torch.half)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    with pytest.raises(safeops.NonFiniteError) as caught, safeops.watch():  # noqa: PT012
        for _ in range(3):
            model(torch.tensor([1, 2], device=device)).float().sum().backward()
            site = next_line()
            optimizer.step()
    assert fields(caught.value.origin, "op", "phase", "call_site") == ("Adam.step", "step", site)
    assert "Adam.step made nan in 0.weight[0, 0]" in str(caught.value)
    assert "eps=1e-08 underflows to 0 in float16" in str(caught.value)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.LBFGS])
def test_the_weights_are_untouched(kind, device):
    def closure():
        loss = (model(torch.ones(2, device=device)) * 0).sqrt().sum()
        loss.backward()
        return loss

    model = nn.Linear(2, 2).to(device)
    optimizer, before = kind(model.parameters()), copy.deepcopy(model.state_dict())
    with safeops.watch(), pytest.raises(safeops.NonFiniteError, match="backward of sqrt"):
        optimizer.step(closure)
    assert_equal(model.state_dict(), before)


def test_born_between_backward_and_the_step(device):
    weight = torch.zeros(2, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with safeops.watch(), pytest.raises(safeops.NonFiniteError) as caught:  # noqa: PT012
        weight.square().sum().backward()
        site = next_line()
        weight.grad /= weight.grad.norm()
        optimizer.step()
    assert (caught.value.origin.op, caught.value.origin.call_site, weight.tolist()) == ("div", site, [0, 0])


def test_an_earlier_micro_batch(device):
    def program():
        for x in (1.0, -4.0, 2.0):
            (model(torch.tensor([x], device=device).sqrt())).sum().backward()

    model = nn.Linear(1, 1).to(device)
    assert fields(only_fault(program).origin, "op", "operands") == ("sqrt", (-4.0,))


def test_under_autocast(device):
    model = nn.Sequential(nn.Identity(), nn.Linear(2, 2)).to(device)
    nn.init.constant_(model[1].weight, 300)

    def program():
        with torch.autocast(device, torch.float16):
            loss = model(torch.full((1, 2), 300.0, device=device)).softmax(-1).sum()
        loss.backward()

    fault = only_fault(program)
    assert (fault.origin.op, fault.origin.module, "65,504" in str(fault)) == ("linear", "1", True)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_under_checkpointing(is_reentrant, value, phase, device):
    fault = fault_of_loss(lambda x: checkpoint(lambda x: x.sqrt() * 2, x, use_reentrant=is_reentrant), [value], device)
    assert fields(fault.origin, "op", "phase") == ("sqrt", phase)


def test_in_place_and_through_views(device):
    def program():
        y = x.detach().clone()
        y[1].sub_(9).log_()
        y[0].mul_(2)
        (y.t().flatten() * x.sum()).sum().backward()

    x = torch.ones(2, 2, device=device, requires_grad=True)
    assert only_fault(program).origin.op == "log"


@pytest.mark.parametrize(("where", "op"), [(1, "copy"), (slice(1, None), "fill"), ([1], "index_put")])
def test_a_number_that_is_assigned_is_not_said_to_come_with_the_batch(where, op, device):
    def program():
        y = x * 2
        y[where] = NAN
        y.sum().backward()

    x = torch.ones(3, device=device, requires_grad=True)
    assert only_fault(program).origin.op in (op, "fill")


def test_a_custom_function_and_a_hook(device):
    class Spoil(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient / 0)

    def hooked():
        y = x * 2
        y.register_hook(lambda gradient: gradient.neg().log())
        y.sum().backward()

    assert fields(fault_of_loss(lambda x: Spoil.apply(x), [1.0], device).origin, "op", "phase") == ("Spoil", "backward")
    x = torch.ones(1, device=device, requires_grad=True)
    assert fields(only_fault(hooked).origin, "op", "phase") == ("log", "backward")


def test_only_the_outermost_modules_output_counts_and_only_in_inference(device):
    x, root = -torch.ones(2, device=device), Apply(lambda _, x: x.sqrt())
    mended = Apply(lambda self, x: self.root(x).nan_to_num(), root=root)
    assert faults_of(lambda: root(x)) == []
    with torch.no_grad():
        assert faults_of(lambda: mended(x)) == []
        assert only_fault(lambda: root(x)).origin.op == "sqrt"
    assert only_fault(lambda: root.eval()(x)).origin.op == "sqrt"


def test_every_thread_and_replica(device):
    x = torch.ones(1, device=device, requires_grad=True)
    assert only_fault(lambda: on_another_thread(lambda: (-x).log().backward())).origin.op == "log"
    net = nn.Sequential(Apply(lambda _, x: x.sqrt()), nn.Linear(1, 1)).to(device)
    model = safeops.nn.DataParallel(net, [device, device] if device == "cpu" else [0, 0])
    fault = only_fault(lambda: model(torch.tensor([[1.0], [-1.0]])).sum().backward())
    assert (fault.origin.op, fault.origin.module, fault.replica) == ("sqrt", "module.0", 1)


def test_a_scaler_need_not_be_passed(device):
    def train(loss_of, steps):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler(device, 2.0**24)
        with safeops.watch():
            for _ in range(steps):
                optimizer.zero_grad()
                with torch.autocast(device, torch.float16):
                    loss = loss_of(model(torch.ones(4, device=device))).float().sum()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
        return scaler.get_scale()

    model = nn.Linear(4, 4).to(device)
    assert train(torch.tanh, 12) < 2.0**18  # so it did overflow
    for loss_of, steps, phase in [
        (lambda y: (0 * y - 1).sqrt(), 1, "forward"),
        (lambda y: (0 * y).sqrt(), 41, "backward"),
    ]:
        with pytest.raises(safeops.NonFiniteError) as caught:
            train(loss_of, steps)
        assert caught.value.origin.phase == phase


def test_the_guard_does_not_blame_the_victim(device):
    table = nn.Embedding(3, 2).to(device)
    with safeops.guard(), pytest.raises(safeops.NonFiniteError) as caught, safeops.watch():  # noqa: PT012
        for _ in range(2):
            (table(torch.tensor([1], device=device)) * 0).sqrt().sum().backward()
            table.weight.data -= table.weight.grad
    assert caught.value.origin.op == "sqrt"


def test_an_exception_at_a_nan_learns_of_its_birthplace(device):
    with pytest.raises(ValueError, match="Expected parameter") as caught, safeops.watch():
        torch.distributions.Normal(torch.tensor([-1.0], device=device).log(), 1.0, validate_args=True)
    assert "log made nan from (-1.0)" in caught.value.__notes__[0]


def test_it_changes_nothing_and_keeps_nothing(device):
    def gradients():
        torch.manual_seed(0)
        hidden = model[0](torch.randn(3, 4, device=device))
        seen.append(weakref.ref(hidden.untyped_storage()))
        return torch.autograd.grad(model[1:](hidden).square().sum(), list(model.parameters()))

    seen, model = [], nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LayerNorm(4)).to(device)
    patched = torch.autograd._engine_run_backward, torch.amp.GradScaler.scale
    expected = gradients()
    gc.disable()
    try:
        with safeops.watch():
            assert_equal(gradients(), expected)
            assert seen[1]() is None
    finally:
        gc.enable()
    assert (torch.autograd._engine_run_backward, torch.amp.GradScaler.scale) == patched
    assert not nn.modules.module._global_forward_hooks


def test_run_needs_no_edit(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "table = torch.nn.Embedding(3, 2)\n"
        "optimizer = torch.optim.SGD(table.parameters())\n"
        "for _ in range(3):\n"
        "    row = table(torch.tensor([1]))\n"
        "    (row - row).square().sum().sqrt().backward()\n"
        "    optimizer.step()\n"
    )
    result = run_python("-m", "safeops", "run", "--watch", script)
    assert (result.returncode, "the backward of sqrt made inf" in result.stderr) == (1, True), result.stderr
    assert "train.py:6" in result.stderr


@pytest.mark.slow
def test_memory_is_flat_over_ten_thousand_steps():
    result = run_script("""
        import gc, resource, torch, safeops
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
        optimizer, mask = torch.optim.SGD(model.parameters()), torch.tensor([0, 0, 0, -torch.inf])
        with safeops.watch(), safeops.watch(model):
            for step in range(20_001):  # the table of autograd nodes fills during the first half
                optimizer.zero_grad()
                (model(torch.randn(2, 4)) + mask).softmax(-1)[0, 0].backward()
                optimizer.step()
                if step in (10_000, 20_000):
                    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """)
    before, after = map(int, result.stdout.split())
    assert after - before < 512, result.stderr  # KiB, or 52 bytes a step
