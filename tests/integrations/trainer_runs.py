"""Small runs of the transformers Trainer. The reference is a stock run that never gets the dropped steps' samples."""

import random

import peft
import pytest
import torch
import transformers

from safeops._guard import switch
from safeops.integrations.transformers import SafeOpsCallback

VOCABULARY = 50


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def sentences(count, bad_ids=(), bad_labels=()):
    ids = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    ids[list(bad_ids), 2], labels[list(bad_labels), 3] = VOCABULARY + 7, -1
    return [{"input_ids": row, "labels": targets} for row, targets in zip(ids, labels, strict=True)]


class InOrder(transformers.Trainer):
    order = None

    def _get_train_sampler(self, *_):
        return self.order or list(range(len(self.train_dataset)))


def make_trainer(folder, model, dataset, *callbacks, order=None, compute_metrics=None, **arguments):
    arguments = {
        "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "num_train_epochs": 1, "logging_steps": 1,
        "learning_rate": 0.01, "lr_scheduler_type": "constant", "weight_decay": 0.1, "save_strategy": "no",
        "disable_tqdm": True, "report_to": [], "use_cpu": True, **arguments,
    }  # fmt: skip
    trainer = InOrder(
        model, transformers.TrainingArguments(str(folder), **arguments), train_dataset=dataset, eval_dataset=dataset,
        callbacks=list(callbacks), compute_metrics=compute_metrics,
    )  # fmt: skip
    trainer.order = order
    return trainer


def logged(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def fine_tune_with_three_corrupt_samples(folder, ranks, tolerance=0):
    dataset, corrupt = sentences(500, bad_ids=[17, 499], bad_labels=[256]), {17, 256, 499}
    order = random.Random(0).sample(range(500), 500)
    steps = {number + 1: order[20 * number : 20 * number + 20] for number in range(25)}
    clean_steps = {number: keys for number, keys in steps.items() if not corrupt & set(keys)}

    def fine_tune(*callbacks, **arguments):
        adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "embed_tokens"], task_type="CAUSAL_LM")
        renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
        trainer = make_trainer(
            folder, peft.get_peft_model(language_model(), adapters), dataset, *callbacks, max_grad_norm=0.01,
            per_device_train_batch_size=5, gradient_accumulation_steps=4 // ranks, ddp_find_unused_parameters=False,
            **{"activation_checkpointing" if renamed else "gradient_checkpointing": True}, **arguments,
        )  # fmt: skip
        return trainer, trainer.train()

    callback = SafeOpsCallback(max_skips=3)
    trainer, result = fine_tune(callback, order=order, logging_steps=5)
    assert not switch.is_on()
    stock, stock_result = fine_tune(order=[key for keys in clean_steps.values() for key in keys])

    assert (result.global_step, callback.skipped_steps, len(clean_steps)) == (25, 3, 22)
    assert callback.bad_samples == {"train": [key for key in order if key in corrupt]}
    assert any(
        getattr(module, "gradient_checkpointing", False) or getattr(module, "activation_checkpointing", False)
        for module in trainer.model.modules()
    )
    assert min(logged(stock, "grad_norm").values()) > 0.01  # so clipping acted
    torch.testing.assert_close(trainer.model.state_dict(), stock.model.state_dict(), rtol=0, atol=tolerance)
    losses = dict(zip(clean_steps, logged(stock, "loss").values(), strict=True))
    windows = {end: [losses[n] for n in range(end - 4, end + 1) if n in losses] for end in range(5, 26, 5)}
    assert logged(trainer, "loss") == pytest.approx(
        {end: sum(each) / len(each) for end, each in windows.items()}, rel=1e-5
    )
    assert result.training_loss == pytest.approx(stock_result.training_loss, rel=1e-5)
    return callback
