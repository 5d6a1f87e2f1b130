"""The transformers Trainer: skip the batches that hold a bad token, and list those samples at the end."""

import tempfile

import transformers

from safeops.integrations.transformers import SafeOpsCallback

config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
dataset = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(40)]
dataset[7]["input_ids"][1] = 50
dataset[23]["labels"][2] = -1

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=2, disable_tqdm=True
    )
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[SafeOpsCallback(max_skips=10)]).train()
