"""A checked model in the exporters, TorchScript, quantization and peft."""

import copy
import io
import warnings
from types import SimpleNamespace

import onnx
import onnx.reference
import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import safeops
from tests import support
from tests.cases import CASES
from tests.guard.test_convert import Scaled, Subscripted
from tests.support import assert_equal, fault_of, fields, run_script

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IDS, BAD_IDS = torch.tensor([[0, 4], [2, 2]]), torch.tensor([[0, 4], [2, 66]])


class Tables(nn.Module):
    def __init__(self, source=nn, **options):
        super().__init__()
        torch.manual_seed(0)
        self.table = source.Embedding(6, 4, padding_idx=0, **options)
        self.bag = source.EmbeddingBag(6, 4, mode="sum", **options)
        self.head = nn.Linear(4, 2)

    def forward(self, ids):
        return self.head(self.table(ids).sum(1) + self.bag(ids))


def with_subclasses():
    model = Tables()
    model.table = nn.Sequential(Scaled(6, 4))
    model.bag = nn.Sequential(Subscripted(6, 2), nn.Flatten())
    return model


def with_lora(model, **config):
    torch.manual_seed(0)
    config = {"target_modules": ["table"], "r": 2, "init_lora_weights": False, **config}
    return peft.get_peft_model(model, peft.LoraConfig(**config))


def is_stock(model):
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    return not any(cls.__module__.startswith("safeops") or "_safeops_original" in vars(cls) for cls in classes)


PAIRS = {
    "built": (Tables, lambda: Tables(safeops.nn, finite="nan")),
    "converted": (Tables, lambda: safeops.convert(Tables())),
    "subclasses": (with_subclasses, lambda: safeops.convert(with_subclasses())),
    "lora": (lambda: with_lora(Tables()), lambda: safeops.convert(with_lora(Tables()))),
}


@pytest.fixture
def pair(request):
    stock, checked = (make().eval() for make in PAIRS[request.param])
    assert (is_stock(stock), is_stock(checked)) == (True, False)
    return stock, checked


def onnx_model(model, dynamo):
    if dynamo:
        return torch.onnx.export(model, (IDS,), verbose=False).model_proto
    torch.onnx.export(model, (IDS,), stored := io.BytesIO(), dynamo=False)
    return onnx.load_from_string(stored.getvalue())


@pytest.mark.parametrize(
    ("pair", "dynamo"),
    [pytest.param(name, True, marks=[pytest.mark.slow] * (name != "built")) for name in PAIRS]
    + [(name, False) for name in PAIRS],
    indirect=["pair"],
)
def test_onnx_gets_the_stock_graph(pair, dynamo):
    stock, checked = pair
    expected, actual = onnx_model(stock, dynamo), onnx_model(checked, dynamo)
    assert [node.op_type for node in actual.graph.node] == [node.op_type for node in expected.graph.node]
    assert "Gather" in [node.op_type for node in actual.graph.node]
    assert [each.raw_data for each in actual.graph.initializer] == [e.raw_data for e in expected.graph.initializer]
    onnx.checker.check_model(actual)
    assert fault_of(checked, BAD_IDS).value == 66


@pytest.mark.parametrize("dynamo", [True, False])
def test_an_onnx_model_exported_under_the_guard_computes_the_same(dynamo):
    model = nn.Sequential(safeops.nn.Embedding(6, 4), nn.Linear(4, 2)).eval()
    with safeops.guard():
        exported = onnx_model(model, dynamo)
    other_ids = IDS + 1
    (result,) = onnx.reference.ReferenceEvaluator(exported).run(None, {exported.graph.input[0].name: other_ids.numpy()})
    torch.testing.assert_close(torch.tensor(result), model[1](model[0].weight[other_ids]))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.slow
def test_onnx_gets_stock_ops_for_the_functions():
    """In one export, since each takes seconds."""
    cases = [case for case in CASES if not case.name.startswith("torch_scatter")]
    inputs = [case.inputs("cpu", torch.float32) for case in cases]
    # Stock's own functions, where the table's reference is written by hand.
    stock_ops = SimpleNamespace(**vars(support.stock), check_finite=lambda t: t, check_range=lambda t, *_: t)

    def graph(ops):
        def call_all(inputs):
            return [case.call(ops, *each) for case, each in zip(cases, inputs, strict=True)]

        exported = torch.onnx.export(Calls(call_all).eval(), (inputs,), verbose=False, optimize=False).model_proto
        return [
            (node.op_type, [each for each in node.attribute if not each.HasField("g")]) for node in exported.graph.node
        ]

    assert graph(safeops) == graph(stock_ops)


def test_an_exported_function_fills_its_out():
    def look_up(ids):
        out = torch.zeros(2, 2)
        safeops.gather(torch.arange(12.0).view(6, 2), 0, safeops.check_range(ids, 0, 6), out=out)
        return out

    exported = onnx_model(Calls(look_up).eval(), True)
    (result,) = onnx.reference.ReferenceEvaluator(exported).run(None, {exported.graph.input[0].name: IDS.numpy() + 1})
    assert result.tolist() == [[2, 11], [6, 7]]


def test_onnx_names_a_function_that_torch_lacks():
    model = Calls(lambda ids: safeops.torch_scatter.scatter_std(ids.float(), ids, dim_size=5)).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match="cannot export safeops' scatter_std"):
        torch.onnx.export(model, (IDS,), verbose=False)


def test_onnx_falls_back_on_dynamo_and_still_gets_the_stock_graph():
    class OnlyStrict(Tables):
        def forward(self, ids):
            assert torch.compiler.is_dynamo_compiling()
            return self.table(ids)

    assert [node.op_type for node in onnx_model(OnlyStrict(safeops.nn).eval(), True).graph.node] == ["Gather"]


def test_other_tracers_keep_the_checks():
    model = Tables(safeops.nn)
    assert fault_of(torch.export.export(model, (IDS,)).module(), BAD_IDS).value == 66
    with pytest.raises(RuntimeError, match=r"input\[1, 1\] is 66"):
        torch.jit.trace(model, IDS)(BAD_IDS)


@pytest.mark.parametrize("pair", PAIRS, indirect=True)
def test_a_reverted_model_is_stock(pair):
    stock, checked = pair
    assert safeops.revert(checked, all_modules=True) is checked
    for actual, expected in zip(checked.modules(), stock.modules(), strict=True):
        assert (type(actual), vars(actual).keys()) == (type(expected), vars(expected).keys())
    assert_equal(checked(IDS), stock(IDS))


def test_a_reverted_model_loads_without_safeops(tmp_path):
    table, bag = safeops.nn.Embedding(6, 4, on_fault="warn"), safeops.convert(nn.EmbeddingBag(6, 4), finite="off")
    model = nn.ModuleList([safeops.nn.DataParallel(table, ["cpu"] * 2, finite="nan"), bag])
    expected = [part(IDS) for part in model]
    torch.save((safeops.revert(model, all_modules=True), IDS, expected), tmp_path / "model.pt")
    result = run_script(f"""
        import sys, torch
        sys.modules["safeops"] = None
        model, ids, expected = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        torch.testing.assert_close([part(ids) for part in model], expected)
    """)
    assert result.returncode == 0, result.stderr


def test_reverting_keeps_a_parametrization():
    table = parametrize.register_parametrization(safeops.nn.Embedding(6, 4), "weight", nn.Tanh())
    expected = table(IDS)
    assert is_stock(safeops.revert(table, all_modules=True))
    assert_equal(table(IDS), expected)


def test_revert_names_a_subclass_that_it_cannot_turn():
    class Own(safeops.nn.Embedding):
        pass

    model = nn.ModuleDict({"own": Own(2, 2), "plain": safeops.nn.Embedding(2, 2)})
    with pytest.warns(UserWarning, match="left own checked: its class derives from safeops.nn"):
        safeops.revert(model, all_modules=True)
    assert (type(model.own), type(model.plain)) == (Own, nn.Embedding)


@pytest.mark.parametrize(
    "make", [PAIRS["built"][1], PAIRS["converted"][1], lambda: safeops.convert(nn.Sequential(Subscripted(6, 2)))]
)
def test_torchscript_names_the_call_that_makes_it_work(make):
    model = make()
    expected = model(IDS)
    with pytest.raises(torch.jit.frontend.NotSupportedError, match=r"safeops\.revert\(model, all_modules=True\)"):
        torch.jit.script(model)
    torch.testing.assert_close(torch.jit.script(safeops.revert(model, all_modules=True))(IDS), expected)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", ["built", "converted"])
def test_quantize_dynamic_after_revert(kind):
    quantization = pytest.importorskip("torch.ao.quantization")

    def quantized(model):
        tables = dict.fromkeys([nn.Embedding, nn.EmbeddingBag], quantization.float_qparams_weight_only_qconfig)
        return quantization.quantize_dynamic(model, tables)

    stock, checked = (make() for make in PAIRS[kind])
    assert type(quantized(checked).table) is safeops.nn.Embedding  # which is why the docs say to revert
    actual = quantized(safeops.revert(checked, all_modules=True))
    assert (type(actual.table), type(actual.bag)) == (
        torch.ao.nn.quantized.Embedding,
        torch.ao.nn.quantized.EmbeddingBag,
    )
    assert_equal(actual(IDS), quantized(stock)(IDS))


ADAPTERS = {
    "lora": {},
    "dora": {"use_dora": True},
    "trainable tokens": {"target_modules": ["head"], "trainable_token_indices": {"table": [2]}},
}
ORDERS = {
    "convert last": lambda **config: safeops.convert(with_lora(Tables(), **config), on_fault="warn"),
    "convert first": lambda **config: with_lora(safeops.convert(Tables(), on_fault="warn"), **config),
    "built": lambda **config: safeops.convert(with_lora(Tables(safeops.nn, on_fault="warn"), **config)),
}


def output_and_gradients(model, ids):
    output = model(ids)
    return output, torch.autograd.grad(output.sum(), [each for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_on_an_embedding_goes_on_past_a_bad_id(adapter, order, device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "safeops")
        model = ORDERS[order](**ADAPTERS[adapter]).to(device)
    stock, ids = with_lora(Tables(), **ADAPTERS[adapter]).to(device), IDS.to(device)
    assert is_stock(stock)
    torch.testing.assert_close(output_and_gradients(model, ids), output_and_gradients(stock, ids))
    with pytest.warns(safeops.SafeOpsWarning) as caught:  # noqa: PT031
        output, gradients = output_and_gradients(model, BAD_IDS.to(device))
        safeops.check()
    assert {fields(each.message.fault, "position", "value") for each in caught} >= {((1, 1), 66)}
    assert all(tensor.isfinite().all() for tensor in (output, *gradients))
    torch.testing.assert_close(output[0], stock(ids)[0])


def test_a_converted_adapter_copies_saves_and_merges(tmp_path):
    model = safeops.convert(with_lora(Tables()))
    expected = model(IDS)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(Tables(), tmp_path)(IDS), expected)
    with safeops.collect() as faults:
        copy.deepcopy(model).table(BAD_IDS)
    assert [fault.module for fault in faults] == ["base_layer", ""]
    merged = model.merge_and_unload()
    torch.testing.assert_close(merged(IDS), expected)
    assert fault_of(merged, BAD_IDS).module == "table"


def test_a_converted_adapter_compiles_whole():
    model = safeops.convert(with_lora(Tables()))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(IDS), with_lora(Tables())(IDS))
    assert fault_of(compiled, BAD_IDS).value == 66
