"""Healthy models from other libraries: no false alarm, and the same results."""

import contextlib
import copy
import warnings

import pytest
import torch

import safeops
from tests.support import assert_equal, fault_of, fields

transformers = pytest.importorskip("transformers")

IDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tiny(name):
    t = transformers
    bart = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}
    bert = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    t5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return {
        "gpt2": lambda: t.GPT2LMHeadModel(t.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16, **IDS)),
        "bert": lambda: t.BertForMaskedLM(t.BertConfig(**bert, **IDS)),
        "t5": lambda: t.T5ForConditionalGeneration(t.T5Config(**t5, **IDS)),
        "bart": lambda: t.BartForConditionalGeneration(t.BartConfig(d_model=8, scale_embedding=True, **bart, **IDS)),
    }[name]()


def exercise(model, ids):
    """A training step's loss and gradients, then what each way of generating gives."""
    torch.manual_seed(1)
    model.zero_grad()
    loss = model.train()(input_ids=ids, labels=ids.masked_fill(ids % 5 == 0, -100)).loss
    loss.backward()
    results = [loss.detach(), [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]]
    ways = [
        {"do_sample": True, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "do_sample": True},
        {"cache_implementation": "static", "disable_compile": True},
    ]
    for way in ways if model.can_generate() else ():
        results.append(model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **way))
    return results


def assert_unchanged_by_the_guard(run):
    expected = run()
    with safeops.guard():
        actual = run()
    if torch.is_tensor(expected[0]) and expected[0].is_cuda:  # stock's own atomics vary
        torch.testing.assert_close(actual, expected)
    else:
        assert_equal(actual, expected)
    with safeops.guard(on_fault="defer"):
        torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_small_transformers(name, device):
    model, ids = tiny(name).to(device), torch.randint(3, 64, (2, 6), device=device)
    assert_unchanged_by_the_guard(lambda: exercise(model, ids))


def assert_unchanged_when_compiled(model, run, backend):
    """With as many graphs as stock makes, and no warning of ours."""
    outcomes, counts = [], torch._dynamo.utils.counters
    for scope in (contextlib.nullcontext, safeops.guard):
        torch.compiler.reset()
        counts.clear()
        with scope(), warnings.catch_warnings():
            warnings.filterwarnings("error", "safeops")
            loss = run(torch.compile(model.eval(), backend=backend))
            gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
        outcomes.append((loss, gradients, counts["stats"]["unique_graphs"]))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_compiled_transformers(name, backend):
    model, ids = tiny(name), torch.randint(3, 64, (2, 6))
    assert_unchanged_when_compiled(model, lambda model: model(input_ids=ids, labels=ids).loss, backend)
    ids[1, 2] = 64
    with safeops.guard():
        faults = [fault_of(each, input_ids=ids, labels=ids) for each in (torch.compile(model, backend=backend), model)]
    assert faults[0].to_dict() == faults[1].to_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("CausalLM", "distilbert/distilgpt2"),
        ("MaskedLM", "google-bert/bert-base-uncased"),
        ("Seq2SeqLM", "google-t5/t5-small"),
    ],
)
def test_pretrained_transformers(kind, name):
    model, ids = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name), torch.randint(999, 9999, (2, 6))
    assert_unchanged_by_the_guard(lambda: exercise(model, ids))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GCN", "GAT"])
def test_graph_networks(kind, device):
    model = getattr(pytest.importorskip("torch_geometric.nn"), kind)(8, 16, 2, 3).to(device)
    features, edges = torch.randn(30, 8, device=device), torch.randint(30, (2, 200), device=device)

    def run():
        scores = model(features, edges)
        return [scores.detach(), torch.autograd.grad(scores.square().sum(), list(model.parameters()))]

    assert_unchanged_by_the_guard(run)
    assert_unchanged_when_compiled(model, lambda model: model(features, edges).square().sum(), "inductor")
    edges[1, 7] = 4100
    with safeops.guard(), pytest.raises(IndexError) as caught:
        run()
    fault = caught.value.__context__ if kind == "GAT" else caught.value  # there PyG raises its own from ours
    assert (type(fault), fault.value) == (safeops.OutOfBoundsError, 4100)


def test_faults_inside_the_library_are_named_and_explained(device):
    model = tiny("gpt2").to(device)
    with safeops.guard():
        too_long = fault_of(lambda: model(torch.ones(1, 17, dtype=torch.long, device=device)))
        new_token = fault_of(lambda: model(torch.tensor([[5, 64, 6]], device=device)))
    assert fields(too_long, "module", "position") == ("transformer.wpe", (0, 16))
    assert "sequence is longer" in too_long.hints[0]
    assert (new_token.module, "tokens were added" in new_token.hints[0]) == ("transformer.wte", True)
    assert "modeling_gpt2.py" in new_token.call_site.filename
    assert "from: tests/integrations/test_models.py" in str(new_token)


def test_a_converted_bart_keeps_its_logits(device):
    model, ids = tiny("bart").to(device).eval(), torch.randint(3, 64, (2, 6), device=device)
    converted = safeops.convert(copy.deepcopy(model))
    assert_equal(converted(ids).logits, model(ids).logits)
    assert converted.lm_head.weight is converted.model.shared.weight
    assert fault_of(converted, ids.masked_fill(ids == ids[0, 1], 64)).module == "model.encoder.embed_tokens"
    assert fault_of(converted, ids.repeat(1, 171)).module == "model.encoder.embed_positions"
