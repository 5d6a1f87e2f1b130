"""Small models for whole steps and for generation. `ops` is safeops or STOCK, and nothing here imports safeops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.inputs import edge_targets, ids


class Gpt(nn.Module):
    """Four layers of width 128, 8,192 words, and 4 sequences of 128 tokens."""

    sizes = (8192, 128, 128)

    def __init__(self, ops: Any, shrink: int) -> None:
        super().__init__()
        words, length, width = self.sizes[0] // shrink, max(self.sizes[1] // shrink, 1), self.sizes[2]
        self.ops, self.tokens, self.positions = ops, ids("Zipf", words, 4, length + 1), torch.arange(length)
        self.word_table = nn.Parameter(0.02 * torch.randn(words, width))
        self.position_table = nn.Parameter(0.02 * torch.randn(length, width))
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self) -> Tensor:
        x = self.ops.embedding(self.tokens[:, :-1], self.word_table)
        x = x + self.ops.embedding(self.positions, self.position_table)
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        logits = F.linear(self.norm(x), self.word_table)
        return self.ops.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten())


class LaunchBoundGpt(Gpt):
    """Four layers of width 32, 256 words, and 4 sequences of 8 tokens: an op costs little more than its launch."""

    sizes = (256, 8, 32)


class Gcn(nn.Module):
    """Two layers of width 64, on 20,000 nodes and 200,000 edges."""

    def __init__(self, ops: Any, shrink: int) -> None:
        super().__init__()
        nodes, edges = 20_000 // shrink, 200_000 // shrink
        self.ops, self.features, self.labels = ops, torch.randn(nodes, 64), torch.randint(40, (nodes,))
        self.sources, self.targets = (edge_targets("unsorted", nodes, edges) for _ in range(2))
        scales = self.targets.bincount(minlength=nodes).clamp(min=1).rsqrt()
        self.edge_weights = (scales[self.sources] * scales[self.targets])[:, None]
        self.layers, self.head = nn.ModuleList(nn.Linear(64, 64) for _ in range(2)), nn.Linear(64, 40)

    def forward(self) -> Tensor:
        x = self.features
        for layer in self.layers:
            x = layer(x)
            messages = self.ops.index_select(x, 0, self.sources) * self.edge_weights
            x = self.ops.scatter_add(x, 0, self.targets[:, None].expand_as(messages), messages).relu()
        return self.ops.cross_entropy(self.head(x), self.labels)


class Dlrm(nn.Module):
    """Eight tables of 100,000x32 with dense gradients, and 2,048 samples with 8 ids for each table."""

    def __init__(self, ops: Any, shrink: int) -> None:
        super().__init__()
        rows, samples = 100_000 // shrink, 2048 // shrink
        self.ops, self.dense, self.clicks = ops, torch.randn(samples, 13), torch.rand(samples).round()
        self.bags = [ids("Zipf", rows, samples, 8) for _ in range(8)]
        self.tables = nn.ParameterList(0.05 * torch.randn(rows, 32) for _ in range(8))
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, 32))
        self.top = nn.Sequential(nn.Linear(32 + 9 * 9, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self) -> Tensor:
        dense = self.bottom(self.dense)
        pooled = [self.ops.embedding_bag(*pair, mode="sum") for pair in zip(self.bags, self.tables, strict=True)]
        features = torch.stack([dense, *pooled], 1)
        scores = self.top(torch.cat([dense, (features @ features.mT).flatten(1)], 1))
        return F.binary_cross_entropy_with_logits(scores[:, 0], self.clicks)


class DistilGpt2(nn.Module):
    """transformers' own code and distilgpt2's shape, with random weights, on 2 sequences of 64 tokens."""

    def __init__(self, ops: Any, shrink: int) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        words = 50257 // shrink
        config = GPT2Config(vocab_size=words, n_layer=6, n_embd=768 // shrink, bos_token_id=0, eos_token_id=0)
        self.model, self.tokens = GPT2LMHeadModel(config), ids("Zipf", words, 2, 64)
        self.model.loss_type = "ForCausalLM"

    def forward(self) -> Tensor:
        return self.model(self.tokens, labels=self.tokens).loss


MODELS: dict[str, Callable[[Any, int], nn.Module]] = {
    "GPT": Gpt,
    "GCN": Gcn,
    "DLRM": Dlrm,
    "distilgpt2": DistilGpt2,
    "launch-bound": LaunchBoundGpt,
}


def small_gpt2() -> tuple[nn.Module, Tensor]:
    """transformers' own code with random weights: two layers of width 128, 2,048 words, and 2 sequences of 64."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes: dict[str, Any] = {"vocab_size": 2048, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
    no_dropout: dict[str, Any] = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0, use_cache=False))
    model.loss_type = "ForCausalLM"
    return model, ids("Zipf", 2048, 2, 64)


class Decoder(nn.Module):
    """Two layers of width 64 and 256 words, so that an op costs little more than its launch. Stock's ops only."""

    def __init__(self) -> None:
        super().__init__()
        words, length, width = 256, 8, 64
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(_CachedLayer(width, 4, length) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.mask = torch.ones(length, length, dtype=torch.bool).tril()
        self.steps, self.prompt = torch.arange(length).split(1), torch.randint(words, (1, 1))
        self.gumbel_noise = (-torch.empty(length, 1, 8).exponential_().log()).unbind()

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, mask = self.words(token) + self.positions(position), self.mask[position]
        for layer in self.layers:
            x = layer(x, position, mask)
        logits: Tensor = self.head(self.norm(x[:, -1]))
        return logits

    @torch.no_grad()
    def generate(self) -> Tensor:
        """Eight tokens by top-k sampling, the same on every call. Each takes nine indexing ops."""
        token, tokens = self.prompt, self.prompt.new_zeros(1, len(self.steps))
        for position, noise in zip(self.steps, self.gumbel_noise, strict=True):
            logits, candidates = self(token, position).topk(noise.shape[1])
            token = candidates.gather(1, (logits + noise).argmax(1, keepdim=True))
            tokens[:, position] = token
        return tokens


class _CachedLayer(nn.Module):
    """Attends from one token to a static cache of keys and values."""

    def __init__(self, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.keys, self.values = (torch.zeros(1, heads, length, width // heads) for _ in range(2))

    def forward(self, x: Tensor, position: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).view(3, 1, self.keys.shape[1], 1, -1).unbind()
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        x = x + self.out(F.scaled_dot_product_attention(query, self.keys, self.values, mask).view_as(x))
        result: Tensor = x + self.mlp(x)
        return result
