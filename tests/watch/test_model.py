"""watch(model) names the birthplace of a NaN or an infinity, once, and nothing else."""

import copy
import dataclasses
import gc
import math
import pickle
import re
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import safeops
from safeops._native import library
from safeops._watch import model as watched_model
from safeops._watch import records, session
from tests.simulator.device import WAITS_AND_COPIES
from tests.support import INF, NAN, assert_equal, fields, next_line, on_another_thread, pending, run_script


class Apply(nn.Module):
    """Calls `function(self, *args)`, with the keywords as children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


def planted(tensor, position, value):
    addend = torch.zeros_like(tensor)
    addend[position] = value
    return tensor + addend


def spoils(value=NAN):
    return Apply(lambda _, x: planted(x, (1, 2), value))


def spoils_gradient():
    """The identity, whose gradient is NaN at [1, 2]: the slope of sqrt at 0 is infinite."""
    return Apply(lambda _, x: x + 0 * planted(0 * x + 1, (1, 2), -1).sqrt())


def around(middle, device):
    layers = OrderedDict(first=nn.Linear(4, 4), block=nn.Sequential(OrderedDict(middle=middle)), last=nn.Linear(4, 4))
    return nn.Sequential(layers).to(device)


def batch(device):
    return torch.randn(3, 4, device=device)


def faults_of(model, *inputs, loss=torch.sum, **options):
    with safeops.collect() as faults, safeops.watch(model, **options):
        output = model(*inputs)
        if loss:
            loss(output).backward()
    return faults


def only_fault(*args, **kwargs):
    (fault,) = faults_of(*args, **kwargs)
    assert (type(fault), fault.op, fault.repeats) == (safeops.NonFiniteError, "watch", 0)
    return fault


def hooks_of(model):
    tables = [table for module in model.modules() for name, table in vars(module).items() if "_hooks" in name]
    return [hook for table in tables + [p._backward_hooks for p in model.parameters()] for hook in table or ()]


@pytest.mark.parametrize("value", [NAN, INF])
def test_born_in_forward(device, value):
    x = batch(device)
    fault = only_fault(around(spoils(value), device), x)
    assert fields(fault, "module", "phase", "argument", "position") == ("block.middle", "forward", "output", (1, 2))
    assert (str(fault.value), fault.count, fault.total, fault.device) == (str(value), 1, 12, x.device)
    assert "born in the forward of block.middle" in str(fault)
    assert "it reached output[1, 0]" in str(fault)


def test_born_in_backward(device):
    fault = only_fault(around(spoils_gradient(), device), batch(device))
    assert fields(fault, "module", "phase", "argument", "position") == (
        "block.middle",
        "backward",
        "grad_input",
        (1, 2),
    )
    assert "it reached first." in str(fault)


def test_backward_on_another_thread(device):
    model = around(spoils_gradient(), device)
    with safeops.collect() as faults, safeops.watch(model):
        on_another_thread(model(batch(device)).sum().backward)
    assert [fault.module for fault in faults] == ["block.middle"]


def test_born_in_the_code_between_two_modules(device):
    middle = Apply(lambda self, x: self.inner(planted(x, (1, 2), NAN)), inner=nn.Linear(4, 4))
    fault = only_fault(around(middle, device), batch(device))
    assert fields(fault, "module", "position") == ("block.middle", (1, 2))
    assert "passed it to block.middle.inner as input" in str(fault)


def test_a_residual_connection_does_not_take_the_blame(device):
    for culprit in (spoils(), spoils_gradient()):
        middle = Apply(lambda self, x: x + self.after(2 * self.inner(x)), inner=culprit, after=nn.Linear(4, 4))
        assert only_fault(around(middle, device), batch(device)).module == "block.middle.inner"


def test_a_bad_input(device):
    fault = only_fault(around(nn.Tanh(), device), planted(batch(device), (2, 1), NAN))
    assert fields(fault, "module", "argument", "position") == ("", "input", (2, 1))


@pytest.mark.parametrize(("name", "value"), [("weight", NAN), ("bias", -INF), ("running_mean", NAN)])
def test_a_bad_parameter_or_buffer(device, name, value):
    model = around(nn.BatchNorm1d(4), device).eval()
    getattr(model.block.middle, name).data[3] = value
    assert fields(only_fault(model, batch(device)), "module", "argument", "position") == ("block.middle", name, (3,))


def test_a_parameter_of_a_child_that_is_never_called(device):
    model = Apply(lambda self, x: self.attention(x, x, x)[0], attention=nn.MultiheadAttention(4, 2)).to(device)
    model.attention.out_proj.weight.data[1, 3] = NAN
    assert fields(only_fault(model, batch(device)), "module", "argument") == ("attention", "out_proj.weight")


def test_what_the_nan_spoiled_afterwards_is_not_blamed(device):
    model = around(nn.Sequential(spoils(), nn.BatchNorm1d(4)), device)
    with safeops.collect() as faults, safeops.watch(model):
        model(batch(device)).sum().backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
    assert [fields(fault, "module", "argument") for fault in faults] == [("block.middle.0", "output")]


def test_born_in_the_loss(device):
    model = around(nn.Tanh(), device)
    fault = only_fault(model, batch(device), loss=lambda output: (output * planted(output.detach(), (0, 3), INF)).sum())
    assert fields(fault, "module", "phase", "argument", "position") == ("", "backward", "grad_output", (0, 3))
    fault = only_fault(model, batch(device), loss=lambda output: output.sum() + (0 * model.last.bias).sqrt().sum())
    assert fields(fault, "phase", "argument") == ("backward", "last.bias.grad")


def test_born_in_a_loss_on_an_intermediate_value(device):
    model, features = around(nn.Linear(4, 4), device), []
    model.block.register_forward_hook(lambda _, __, output: features.append(output))
    fault = only_fault(model, batch(device), loss=lambda output: output.sum() + (0 * features[0]).sqrt().sum())
    assert fields(fault, "module", "phase", "argument") == ("block.middle", "backward", "grad_output")
    assert "a loss or a hook that uses this intermediate value" in str(fault)


def test_born_in_a_function_that_writes_over_its_gradient(device):
    class Overwrite(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient.mul_(INF))

    fault = only_fault(around(Apply(lambda _, x: Overwrite.apply(x)), device), batch(device))
    assert ("born in the backward of block.middle" in str(fault), fault.origin.op, fault.hints) == (
        True,
        "Overwrite",
        (),
    )


def test_a_gradient_penalty_is_named(device):
    x = batch(device).requires_grad_()

    def penalty(output):
        return (0 * torch.autograd.grad(output.sum(), x, create_graph=True)[0]).square().sum().sqrt()

    assert only_fault(nn.Linear(4, 4).to(device), x, loss=penalty).origin.op == "sqrt"


def test_submodules_that_are_called_directly(device):
    model = around(Apply(lambda _, x: x / 0), device)
    with safeops.collect() as faults, safeops.watch(model):
        model.forward(batch(device)).sum().backward()
    assert [fields(fault, "module", "repeats") for fault in faults] == [("block.middle", 0)]


def test_an_exception_that_the_caller_is_handling_gains_no_note(device):
    model = Apply(lambda *_: None)
    try:
        raise KeyError
    except KeyError as error:
        assert faults_of(model, NAN * batch(device), loss=None) == []
        handled = error
    assert not hasattr(handled, "__notes__")


def test_a_model_that_calls_itself(device):
    model = Apply(lambda self, x, depth: self.spoil(self(x, depth - 1)).clone() if depth else x, spoil=spoils())
    assert only_fault(model, batch(device), 1, loss=None).module == "spoil"
    model = Apply(lambda self, x, depth: self(x, depth - 1) / 0 if depth else x)
    assert only_fault(model, batch(device), 1, loss=None).module == ""


def test_a_pass_after_an_interrupted_one(device):
    def forward(self, x, interrupts):
        if interrupts:
            raise KeyboardInterrupt
        return self.spoil(x)

    model = Apply(forward, spoil=spoils())
    with safeops.collect() as faults, safeops.watch(model):
        with pytest.raises(KeyboardInterrupt):
            model(batch(device), True)
        model(batch(device), False)
    assert [fault.module for fault in faults] == ["spoil"]


def test_a_lazy_module_that_is_never_called(device):
    model = Apply(lambda _, x: planted(x, (0, 0), -INF), spare=nn.LazyBatchNorm1d())
    assert faults_of(model, batch(device), loss=None) == []


def test_empty_tensors_and_unusual_dtypes(device):
    x = batch(device)
    for each in (x[:0], x[0, 0], x.to(torch.float8_e5m2), x.to(torch.float8_e4m3fnuz), x.cfloat().conj()):
        assert faults_of(Apply(lambda _, x: x.clone()), each, loss=None) == []


def test_a_nan_that_is_masked_out_of_the_output_but_not_of_a_gradient(device):
    model = Apply(lambda self, x: self.net(x)[::2], net=around(spoils(), device))
    assert faults_of(model, batch(device), loss=None) == []
    fault = only_fault(model, batch(device))
    assert fields(fault, "module", "phase") == ("net.block.middle", "forward")
    assert "net.last.weight.grad" in str(fault)


def test_a_harmless_nan_is_no_fault_and_takes_no_blame(device):
    def placeholder():
        return Apply(lambda self, x: self.inner(x).nan_to_num(), inner=spoils())

    assert faults_of(around(placeholder(), device), batch(device)) == []
    assert only_fault(around(nn.Sequential(placeholder(), spoils()), device), batch(device)).module == "block.middle.1"


def masked_softmax(mask):
    masker = Apply(lambda _, x: x.masked_fill(mask.to(x.device), -INF))
    return nn.Sequential(OrderedDict(mask=masker, halve=Apply(lambda _, x: x / 2), softmax=nn.Softmax(-1)))


def test_masks(device):
    causal = torch.ones(3, 4, dtype=torch.bool).triu(1)
    assert faults_of(around(masked_softmax(causal), device), batch(device)) == []
    assert faults_of(masked_softmax(causal).mask, batch(device), loss=None) == []
    causal[2] = True
    fault = only_fault(around(masked_softmax(causal), device), batch(device))
    assert fields(fault, "module", "position") == ("block.middle.softmax", (2, 0))
    assert re.search("given -inf from masked_fill, .* in block.middle.mask", str(fault))


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_value_that_comes_after_a_mask(device, value):
    model = nn.Sequential(Apply(lambda _, x: planted(x, (0, 0), -INF)), spoils(value), nn.Identity())
    fault = only_fault(model, batch(device).mT.contiguous().mT, loss=None)
    assert (fault.module, fault.position, str(fault.value)) == ("1", (1, 2), str(value))


def test_nested_outputs(device):
    box = dataclasses.make_dataclass("Box", ["scores"])
    model = Apply(lambda _, x: {"ids": x.long(), "parts": [None, box((x, planted(x, (1, 2), NAN)))], "name": "a"})
    assert only_fault(model, batch(device), loss=None).argument == 'output["parts"][1].scores[1]'


@pytest.mark.parametrize(("culprit", "phase"), [(spoils, "forward"), (spoils_gradient, "backward")])
def test_in_place_activations(device, culprit, phase):
    def model_with(middle):  # on three dimensions, a Linear returns a view
        relu = nn.LeakyReLU(inplace=True)
        return nn.Sequential(nn.Linear(4, 4), relu, middle, nn.Linear(4, 4), relu).to(device)

    x = torch.randn(2, 3, 4, device=device)
    assert faults_of(model_with(nn.Tanh()), x) == []
    assert fields(only_fault(model_with(culprit()), x), "module", "phase") == ("2", phase)


def test_born_in_place(device):
    model = around(Apply(lambda _, x: x.sub_(100).log_()), device)
    assert fields(only_fault(model, batch(device)), "module", "argument") == ("block.middle", "output")


def test_a_shared_module(device):
    shared = nn.Linear(4, 4)
    assert only_fault(nn.Sequential(shared, spoils(), shared).to(device), batch(device)).module == "1"
    assert only_fault(nn.Sequential(shared, spoils_gradient(), shared), batch(device)).module == "1"
    log = Apply(lambda _, x: x.log())  # harmless the first time
    assert only_fault(nn.Sequential(nn.Sigmoid(), log, log), batch(device), loss=None).module == "1"


def selective():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": selective}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointing(device, options):
    def model_with(middle):
        def forward(self, x):
            return checkpoint(lambda x: 2 * self.inner(x + 1), x, **options)

        return around(Apply(forward, inner=nn.Sequential(nn.Linear(4, 4), middle, nn.Tanh())), device)

    assert faults_of(model_with(nn.Tanh()), batch(device)) == []
    for culprit, phase in ((spoils(), "forward"), (spoils_gradient(), "backward")):
        if "context_fn" not in options:  # which refuses the in-place write that plants the value
            fault = only_fault(model_with(culprit), batch(device))
            assert fields(fault, "module", "phase") == ("block.middle.inner.1", phase)
    assert only_fault(nn.Sequential(model_with(nn.Tanh()), spoils_gradient()), batch(device)).module == "1"


def test_a_recurrent_state_gives_one_report(device):
    cell = Apply(lambda self, x, step: self.spoil(x) if step == 1 else self.mix(x), spoil=spoils(), mix=nn.Linear(4, 4))
    state = batch(device)
    with safeops.collect() as faults, safeops.watch(cell.to(device)):
        for step in range(70):  # past an interim wait
            state = cell(state, step)
        state.sum().backward()
    assert [fields(fault, "module", "repeats") for fault in faults] == [("spoil", 0)]


@pytest.mark.parametrize("culprit", [spoils, spoils_gradient])
def test_repeats_count_passes(device, culprit):
    model = around(culprit(), device)
    with safeops.collect() as faults, safeops.watch(model):
        for _ in range(3):
            model(batch(device)).sum().backward()
    assert [fault.repeats for fault in faults] == [2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes_and_inference_mode(device, dtype):
    with torch.inference_mode():
        fault = only_fault(nn.Sequential(nn.Identity(), spoils()), batch(device).to(dtype), loss=None)
    assert fields(fault, "module", "position") == ("1", (1, 2))


def test_sparse_gradients_lazy_modules_and_transforms(device):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), spoils_gradient(), nn.LazyLinear(2)).to(device)
    assert only_fault(model, torch.arange(3, device=device)).module == "1"
    model, x = around(nn.Tanh(), device), batch(device)
    expected = torch.vmap(torch.func.jacrev(model))(x)
    with safeops.watch(model):
        assert_equal(torch.vmap(torch.func.jacrev(model))(x), expected)


def test_where_it_is_raised(device):
    model = around(spoils(), device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = copy.deepcopy(model.state_dict())
    with safeops.watch(model):
        site = next_line()
        model(batch(device))
        assert fields(pending(), "module", "call_site") == ("block.middle", site)
        model(batch(device)).sum().backward()
        with pytest.raises(safeops.NonFiniteError):
            optimizer.step()
        with pytest.raises(safeops.NonFiniteError):
            optimizer.step(lambda: model(batch(device)).sum().backward())
    assert_equal(model.state_dict(), before)
    with pytest.raises(safeops.NonFiniteError), safeops.watch(model), safeops.watch(model):
        model(batch(device))
    with pytest.warns(safeops.SafeOpsWarning, match="block.middle"), safeops.options(on_fault="warn"):  # noqa: SIM117
        with safeops.watch(model):
            model(batch(device))


def test_another_exception_leaves_the_fault_pending_and_no_hook(device):
    model = around(spoils(), device)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), safeops.watch(model):
        model(model(batch(device))[:, :3])
    assert (pending().module, hooks_of(model)) == ("block.middle", [])


def test_an_exception_inside_the_model_learns_of_the_birthplace(device):
    model = around(nn.Sequential(spoils(), nn.Linear(4, 4), Apply(lambda _, x: safeops.check_finite(x))), device)
    with pytest.raises(safeops.NonFiniteError) as caught, safeops.watch(model):
        model(batch(device))
    (note,) = caught.value.__notes__
    assert (caught.value.op, "born in the forward of block.middle.0" in note) == ("check_finite", True)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught, safeops.watch(model):
        model(batch(device)[:, :3])
    assert not hasattr(caught.value, "__notes__")


def test_a_block_that_never_ends_fails_the_process():
    result = run_script("""
        import torch, safeops
        model = torch.nn.Linear(1, 1)
        block = safeops.watch(model)
        block.__enter__()
        torch.compile(lambda x: model(x), backend="eager")(torch.tensor([float("nan")]))  # the first use of Dynamo
    """)
    assert (result.returncode, "watch: input[0] is nan" in result.stderr) == (1, True)


def test_a_scaler(device):
    def train(model, steps, told=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**24)
        with safeops.watch(model, scaler=scaler if told else None):
            for _ in range(steps):
                optimizer.zero_grad()
                with torch.autocast(device, torch.float16):
                    loss = model(batch(device)).float().sum()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return scaler.get_scale()

    assert train(around(nn.Tanh(), device), 12) < 2.0**16  # so it did overflow
    for middle, steps, told, phase in [
        (spoils(), 1, False, "forward"),
        (spoils(), 1, True, "forward"),
        (spoils_gradient(), 41, True, "backward"),  # no scale helps
    ]:
        with pytest.raises(safeops.NonFiniteError) as caught:
            train(around(middle, device), steps, told)
        assert caught.value.phase == phase


def test_the_scaler_of_an_inner_block(device):
    model, scaler = nn.Linear(4, 4).to(device), torch.amp.GradScaler(device)
    with safeops.watch(model):
        with safeops.watch(model, scaler=scaler):
            (0 * model(batch(device))).sqrt().sum().backward()
        (0 * model(batch(device))).sqrt().sum().backward()
        assert fields(pending(), "phase", "repeats") == ("backward", 0)


def test_it_changes_nothing_and_leaves_nothing(device):
    model, x = around(nn.ReLU(inplace=True), device), batch(device)
    twin = copy.deepcopy(model)
    twin(x).square().sum().backward()
    with safeops.watch(model):
        assert hooks_of(model)
        model(x).square().sum().backward()
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert all(each(NAN * x).isnan().all() for each in copies)
        late = model(x)
    assert_equal([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert hooks_of(model) == []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watched_model.WatchedModel, "sight", lambda *_: pytest.fail("a node kept its hook"))
        late.backward(torch.full_like(late, NAN))


def test_it_keeps_no_activation(device):
    seen = []
    model = around(Apply(lambda _, x: seen.append(weakref.ref(x)) or x.square()), device)
    gc.disable()
    try:
        with safeops.watch(model):
            model(batch(device))
            assert seen[0]() is None
    finally:
        gc.enable()


def test_a_long_block_does_not_grow(device):
    model = around(masked_softmax(torch.eye(3, 4, dtype=torch.bool)), device)  # its -inf is remembered

    def records_after(steps):
        for _ in range(steps):
            model(batch(device)).sum().backward()
        model(batch(device))
        gc.collect()
        return sum(type(each) is records.ModuleCall and each.module.module() is model for each in gc.get_objects())

    with pytest.MonkeyPatch.context() as patch, safeops.watch(model):
        patch.setattr(session, "_MOST_PASSES", 2)
        assert 0 < records_after(12) <= 3


def test_a_compiled_model_runs_eagerly_inside(device):
    model = around(spoils(), device)
    compiled = torch.compile(model, backend="eager")
    compiled(batch(device))
    assert only_fault(compiled, batch(device)).module == "block.middle"


@pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit|weight_norm)")
def test_torchs_own_layers(device):
    x = torch.randn(2, 3, 4, device=device)
    padding = torch.tensor([[False, False, True], [False] * 3], device=device)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).to(device).eval()
    with torch.no_grad():  # it then passes nested tensors between its layers
        assert faults_of(encoder, x, None, padding, loss=None) == []
        encoder.layers[1].linear2.bias[0] = NAN
        assert only_fault(encoder, x, None, padding, loss=None).module == "layers.1.linear2"
    packed = nn.utils.rnn.pack_padded_sequence(planted(x, (0, 0, 1), NAN), [3, 2], batch_first=True)
    assert only_fault(nn.LSTM(4, 4).to(device), packed, loss=None).argument == "input.data"
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    normed.parametrizations.weight.original1.data[2] = 0
    assert only_fault(around(normed, device), x).module == "block.middle.parametrizations.weight.0"
    assert faults_of(around(nn.Tanh(), "meta"), x.to("meta")) == []
    scripted = torch.jit.script(nn.Tanh())
    assert faults_of(around(scripted, device), x) == []
    with pytest.raises(TypeError, match="TorchScript"):
        safeops.watch(scripted)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"'model' must be a torch.nn.Module, not Tensor"):
        safeops.watch(torch.ones(1))
    with pytest.raises(TypeError, match=r"'scaler' must be a torch.amp.GradScaler, not bool"):
        safeops.watch(nn.Tanh(), scaler=True)


@pytest.mark.simulator
@pytest.mark.parametrize("is_given", [False, True])
def test_only_the_step_waits_however_deep_the_model(sim, is_given):
    def waits_of(function):
        before = sum(sim.counts(*WAITS_AND_COPIES).values())
        function()
        return sum(sim.counts(*WAITS_AND_COPIES).values()) - before

    def waits_at(depth):
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(depth)])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with safeops.watch(model if is_given else None):
            assert waits_of(lambda: model(batch("cpu")).sum().backward()) == 0
            return waits_of(optimizer.step)

    assert waits_at(20) == waits_at(1) > 0


@pytest.mark.simulator
def test_more_censuses_than_slots(sim):
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(9)], spoils_gradient(), nn.Linear(4, 4))
    library.set_census_slots(7)
    try:
        assert fields(only_fault(model, batch("cpu")), "module", "position") == ("9", (1, 2))
    finally:
        library.set_census_slots()


def train_gpt2(model, device):
    ids = torch.randint(model.config.vocab_size, (2, 8), device=device)
    mask = torch.ones_like(ids)
    mask[1, 5:] = 0
    with safeops.collect() as faults, safeops.watch(model):
        loss = model(input_ids=ids, attention_mask=mask, labels=ids).loss
        loss.backward()
    assert math.isfinite(loss.item()) == (not faults)
    assert all("modeling_gpt2" in fault.call_site.filename and "test_model.py" in str(fault) for fault in faults)
    return [fields(fault, "module", "argument", "position") for fault in faults]


def check_gpt2(model, device):
    assert train_gpt2(model, device) == []
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    assert train_gpt2(model, device) == []
    model.transformer.h[1].mlp.c_fc.weight.data[3, 5] = NAN
    assert train_gpt2(model, device) == [("transformer.h.1.mlp.c_fc", "weight", (3, 5))]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_small_gpt2(device, attention):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    check_gpt2(transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device), device)


@pytest.mark.slow
def test_distilgpt2():
    import transformers

    check_gpt2(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), "cpu")
