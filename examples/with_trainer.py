"""The transformers Trainer: skip a batch with a bad id or a NaN, and say where it was."""

import tempfile
from typing import Any

import torch
import transformers

import safeops


class SkippingTrainer(transformers.Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.skipped: list[safeops.SafeOpsError] = []

    def training_step(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        with safeops.collect(all_ranks=True) as faults:
            loss = super().training_step(model, *args, **kwargs)
        if not faults:
            return loss
        self.skipped += faults
        model.zero_grad()  # an optimizer leaves a parameter with no gradient alone
        if self.accelerator.scaler:  # it refuses a step with no gradient, and skips one that overflowed
            parameter = next(each for each in model.parameters() if each.requires_grad)
            parameter.grad = torch.full_like(parameter, torch.inf)
        return torch.zeros_like(loss)


def train(sentences: list[list[int]]) -> SkippingTrainer:
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    model.set_input_embeddings(safeops.nn.Embedding.from_pretrained(model.transformer.wte.weight, freeze=False))
    model.tie_weights()
    # The labels go to stock's cross_entropy, so they must be valid.
    dataset = [{"input_ids": ids, "labels": [min(token, 49) for token in ids]} for ids in sentences]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no", disable_tqdm=True
        )
        trainer = SkippingTrainer(model, arguments, train_dataset=dataset)
        with safeops.watch(model):
            trainer.train()
    return trainer


if __name__ == "__main__":
    for fault in train([[1, 2, 3], [4, 50, 6], [7, 8, 9]]).skipped:
        print("skipped a batch:", fault)
