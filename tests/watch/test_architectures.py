"""watch() on transformers' own code and on torch's layers, shrunk, with random weights."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import safeops
from tests.support import NAN

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
IMAGE = {"image_size": 16, "patch_size": 4}
WIDTHS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
DECODER = TEXT | WIDTHS | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 16}
SEQ2SEQ = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 32)]
}
# name: (the Auto class, its configuration)
TRANSFORMERS = {
    "gpt2": ("CausalLM", TEXT | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}),
    "llama": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER | {"sliding_window": 4}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 3, "experts_implementation": "eager"}),
    "gpt_neox": ("CausalLM", TEXT | WIDTHS),
    "opt": ("CausalLM", TEXT | WIDTHS | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "bloom": ("CausalLM", TEXT | {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "mamba": ("CausalLM", TEXT | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "bert": ("MaskedLM", TEXT | WIDTHS),
    "distilbert": ("MaskedLM", TEXT | {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}),
    "deberta-v2": ("MaskedLM", TEXT | WIDTHS | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "t5": ("Seq2SeqLM", TEXT | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}),
    "bart": ("Seq2SeqLM", TEXT | SEQ2SEQ | {"d_model": 16}),
    "vit": ("ImageClassification", WIDTHS | IMAGE),
    "swin": ("ImageClassification", IMAGE | {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2}),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "convnext": ("ImageClassification", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}  # fmt: skip


class Recognizer(nn.Module):
    """CTC's tables are full of -inf."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTMCell(4, 8), nn.Linear(8, 5)

    def forward(self, frames, labels):
        state, steps = None, []
        for frame in frames:
            state = self.lstm(frame, state)
            steps.append(self.head(state[0]))
        return F.ctc_loss(torch.stack(steps).float().log_softmax(-1), labels, (6, 4), (3, 2))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)

    def forward(self, x, padding):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return F.mse_loss(self.core(x, x, tgt_mask=causal, src_key_padding_mask=padding), x)


def build(name, device):
    """The model, and a function that gives its loss."""
    if name == "lstm-ctc":
        model, inputs = Recognizer(), (torch.randn(6, 2, 4), torch.randint(1, 5, (2, 3)))
    elif name == "nn.Transformer":
        model, inputs = Translator(), (torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]]))
    else:
        return build_transformer(name, device)
    return model.to(device), lambda: model(*(each.to(device) for each in inputs))


def build_transformer(name, device):
    task, sizes = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    attention = {} if name in ("llama", "bert", "vit") else {"attn_implementation": "eager"}
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, **attention).to(device).train()
    if task == "ImageClassification":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}
    else:
        ids, mask = torch.randint(3, 40, (2, 8)), torch.arange(8) < torch.tensor([[8], [5]])
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return model, lambda: model(**{key: value.to(device) for key, value in inputs.items()}).loss


ARCHITECTURES = [*TRANSFORMERS, "lstm-ctc", "nn.Transformer"]
ON_THE_SIMULATOR = ("gpt2", "resnet", "lstm-ctc")  # which takes seconds for each step


@pytest.fixture(params=ARCHITECTURES)
def name(request):
    is_simulated = request.node.callspec.params["device"] == "simulated"
    if is_simulated and request.param not in ON_THE_SIMULATOR and request.config.option.markexpr:
        pytest.skip("left to `make test-all`")
    return request.param


def test_healthy_training_raises_no_alarm(name, device):
    model, loss_of = build(name, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        scaler, scales = (
            torch.amp.GradScaler(device, 2.0**30, backoff_factor=2.0**-24, enabled=dtype is torch.float16),
            [],
        )
        with safeops.collect() as faults, safeops.watch():
            for _ in range(2):
                optimizer.zero_grad()
                with torch.autocast(device, dtype, enabled=dtype is not torch.float32):
                    loss = loss_of()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
        assert (faults, scales) == ([], [64, 64] if scaler.is_enabled() else [1, 1])  # one step overflowed


class Planter(TorchFunctionMode):
    """Spoils an element of the result of one call, among those that a gradient passes through."""

    def __init__(self, target=None, in_backward=False):
        super().__init__()
        self.target, self.in_backward, self.calls = target, in_backward, 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and all(result is not each for each in args)
        if not is_new or result.grad_fn is None or not result.numel():
            return result
        self.calls += 1
        if self.calls - 1 != self.target:
            return result
        ones = 0 * result.nan_to_num(0, 0, 0) + 1
        ones[tuple(random.randrange(size) for size in result.shape)] -= 1 if self.in_backward else 2
        return result + 0 * (ones.sqrt() if self.in_backward else ones.rsqrt())


def test_a_nan_that_is_planted_at_a_random_op_is_found(name, device):
    def step(planter, block):
        model.zero_grad()
        model.load_state_dict(state)
        torch.manual_seed(0)
        with safeops.collect() as faults, block:
            with planter:
                loss = loss_of()
            loss.backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        return faults, not all(each.isfinite().all() for each in (loss, *gradients))

    random.seed(name)
    model, loss_of = build(name, device)
    state = {key: value.clone() for key, value in model.state_dict().items()}
    step(counter := Planter(), contextlib.nullcontext())
    harmful = 0
    for trial in range(4):
        faults, did_harm = step(Planter(random.randrange(counter.calls), trial % 2 == 1), safeops.watch())
        planted = ("sqrt", "backward") if trial % 2 else ("rsqrt", "forward")
        assert [(fault.origin.op, fault.origin.phase) for fault in faults] == [planted] * did_harm
        harmful += did_harm
    assert harmful >= 2


def test_a_pretrained_weight_is_named():
    model, loss_of = build("llama", "cpu")
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = NAN
    with (
        pytest.raises(safeops.NonFiniteError, match=r"model.layers.1.mlp.up_proj.weight\[3, 5\] was nan"),
        safeops.watch(),
    ):
        loss_of().backward()
