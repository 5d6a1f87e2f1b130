"""A fault that stems from a DataLoader's batch names its samples, or none."""

import operator
import os
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler, Subset

import safeops
from safeops._faults import batches, samples
from tests.support import NAN

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")
BAD = (5, 6, 21)
WORDS = 50


class Reviews(torch.utils.data.Dataset):
    def __init__(self, bad=BAD, lengths=lambda _: 6):
        self.bad, self.lengths, self.reads = bad, lengths, 0

    def __len__(self):
        return 32

    def __getitem__(self, key):
        self.reads += 1
        ids = torch.tensor(random.Random(key).choices(range(WORDS), k=self.lengths(key)), dtype=torch.int32)
        ids[2] = 77 if key in self.bad else ids[2]
        return {"key": key, "ids": ids}


def embed(ids):
    return F.embedding(ids, torch.ones(WORDS, 2, device=ids.device))


def predict(labels):
    return F.cross_entropy(torch.zeros(labels.numel(), WORDS, device=labels.device), labels.reshape(-1).long())


def blamed_and_true(loader, use, device="cpu", bad=BAD):
    """For each batch that faulted: the samples that were named, and those that hold the bad id."""
    pairs = []
    with safeops.guard():
        for batch in loader:
            try:
                use(batch["ids"].to(device, copy=True))
            except safeops.SafeOpsError as fault:
                pairs.append((fault.samples, tuple(key for key in batch["key"].tolist() if key in bad)))
    assert pairs
    return [list(each) for each in zip(*pairs, strict=True)]


LOADERS = {
    "shuffled": lambda: DataLoader(Reviews(), 8, shuffle=True),
    "workers": lambda: DataLoader(Reviews(), 4, shuffle=True, num_workers=2, prefetch_factor=3),
    "batch sampler": lambda: DataLoader(Reviews(), batch_sampler=[np.array([9, 6, 5]), torch.tensor([21, 0])]),
    "distributed": lambda: DataLoader(Reviews(), 4, sampler=DistributedSampler(Reviews(), 2, 1, shuffle=False)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_every_bad_sample_is_named_in_batch_order(name, device, monkeypatch):
    monkeypatch.setattr(Reviews, "__getitem__", lambda self, key, get=Reviews.__getitem__: get(self, int(key)))
    blamed, true = blamed_and_true(LOADERS[name](), embed, device)
    assert blamed == true


def test_persistent_workers_after_a_broken_epoch():
    loader = DataLoader(Reviews(), 4, shuffle=True, num_workers=1, persistent_workers=True)
    next(iter(loader))
    for _ in range(2):
        blamed, true = blamed_and_true(loader, embed)
        assert blamed == true


USES = {
    "flattened": predict,
    "shifted": lambda ids: predict(ids[:, 1:]),
    "shifted and padded": lambda ids: predict(F.pad(ids, (0, 1), value=-100)[:, 1:]),
    "masked": lambda ids: predict(ids.masked_fill(ids < 9, -100)),
    "without the last": lambda ids: embed(ids[:, :-1]),
    "time first": lambda ids: embed(ids.t()),
    "one column": lambda ids: embed(ids[:, 2]),
    "expanded": lambda ids: ids.new_zeros(WORDS, 3).gather(0, ids.long().view(-1, 1).expand(-1, 3)),
}


@pytest.mark.parametrize("name", USES)
def test_what_programs_do_to_their_ids(name, device):
    blamed, true = blamed_and_true(DataLoader(Reviews(), 8, shuffle=True), USES[name], device)
    assert blamed == true


def roll_in_place(ids):
    return embed(ids.copy_(ids.roll(1, 0)))


@pytest.mark.parametrize("use", [lambda ids: embed(ids.roll(1, 0)), lambda ids: embed(ids + 1), roll_in_place])
def test_what_the_program_computed_names_none(use, device):
    with safeops.collect() as faults, safeops.guard():
        for batch in DataLoader(Reviews(), 8):
            use(batch["ids"].to(device))
    assert [(fault.samples, "data:" in str(fault)) for fault in faults] == [((), False)]


def longest_first(rows):
    rows = sorted((row for row in rows if row["key"] != 4), key=lambda row: -len(row["ids"]))
    ids = torch.nn.utils.rnn.pad_sequence([row["ids"] for row in rows], padding_value=0)
    return {"key": torch.tensor(sorted(row["key"] for row in rows)), "ids": ids}


def test_a_collate_function_that_sorts_and_drops():
    dataset = Reviews(lengths=lambda key: 3 + key * 7 % 5)
    state = torch.get_rng_state()
    blamed, true = blamed_and_true(DataLoader(dataset, 8, collate_fn=longest_first, generator=torch.Generator()), embed)
    assert (blamed, dataset.reads, torch.equal(state, torch.get_rng_state())) == (true, 32, True)


def test_reading_again_leaves_an_open_file_where_it_was(tmp_path):
    (tmp_path / "ids").write_bytes(b"".join(bytes([77 if key == 1 else key]) * 1024 for key in range(40)))

    class Records:
        def __getitem__(self, key):
            file.seek(key * 1024)
            return file.read(1024)[0]

    with (tmp_path / "ids").open("rb") as file, safeops.collect() as faults, safeops.guard():
        loader = DataLoader(Records(), 2, sampler=range(40), collate_fn=torch.tensor)
        read = [(embed(batch), batch)[1] for batch in loader]
    assert (torch.cat(read).tolist(), faults[0].samples) == ([0, 77, *range(2, 40)], (1,))


def test_a_random_mask_names_none():
    def masked(rows):
        ids = torch.stack([row["ids"] for row in rows])
        return ids.masked_fill(torch.rand(ids.shape) < 0.15, 77)

    with warnings.catch_warnings(record=True) as caught, safeops.guard(on_fault="warn"):
        warnings.simplefilter("always", safeops.SafeOpsWarning)
        [embed(batch) for batch in DataLoader(Reviews(()), 4, collate_fn=masked)]
    assert {each.message.fault.samples for each in caught if each.category is safeops.SafeOpsWarning} == {()}


def test_a_data_set_that_sorts_what_it_is_asked_for():
    class Sorting(Reviews):
        def __getitems__(self, keys):
            return [self[key] for key in sorted(keys)]

    assert blamed_and_true(DataLoader(Sorting(), batch_sampler=[[9, 5, 0, 1]]), embed)[0] == [(5,)]


def test_a_small_index_that_equals_an_older_batch_by_chance():
    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:
        [F.cross_entropy(torch.zeros(2, 5), y - 1) for y in DataLoader(torch.tensor([1, 5, 2, 3, 2, 6]), 2)]
    assert caught.value.samples == ()


def test_labels_that_are_masked_or_moved_in_place():
    assert operator.eq(*blamed_and_true(DataLoader(Reviews(), 8), lambda y: predict(y.masked_fill_(y < 9, -100))))
    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:  # noqa: PT012
        (ids,) = DataLoader(torch.tensor([77, 1, 2]), 3)
        ids.numpy()[:] = [2, 1, 77]
        embed(ids)
    assert caught.value.samples == ()


def test_the_tensors_of_workers_do_not_use_up_file_descriptors():
    with safeops.guard():
        loader = DataLoader([[torch.rand(2) for _ in range(20)] for _ in range(30)], None, num_workers=1)
        counts = [len(os.listdir("/proc/self/fd")) for _ in loader]
    assert max(counts) - counts[0] < 200


def test_padding_is_no_samples_fault():
    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence([row["ids"] for row in rows], True, -1)

    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:
        embed(next(iter(DataLoader(Reviews((), lambda key: 3 + key), 2, collate_fn=pad))))
    assert (caught.value.samples, "which was made from samples 0 and 1" in str(caught.value)) == ((), True)


def test_a_data_set_that_fails_when_it_is_read_again(monkeypatch):
    monkeypatch.setattr(samples, "_rereads_left", 5)
    dataset = Reviews()
    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:  # noqa: PT012
        batch = next(iter(DataLoader(dataset, 8, collate_fn=longest_first)))
        dataset.lengths = None
        embed(batch["ids"])
    assert (caught.value.samples, caught.value.value) == ((), 77)


def test_the_text_and_keys_of_any_kind():
    table = {"a\nb": torch.tensor(77), ("x", 1): torch.tensor(77), "c": torch.tensor(1)}
    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:
        [embed(batch) for batch in DataLoader(table, batch_sampler=[["c"], list(table)])]
    assert "\n  data: samples 'a\\nb' and ('x', 1) of dict, in batch 1\n" in str(caught.value)
    assert caught.value.to_dict()["samples"] == ["a\nb", ["x", 1]]


def test_a_subset_is_not_unwrapped_and_a_loader_may_not_collate():
    assert blamed_and_true(DataLoader(Subset(Reviews(), [9, 21]), 2), embed)[0] == [(1,)]
    ids, keys = torch.tensor([1, 2, 77, 4]), BatchSampler(SequentialSampler(range(4)), 2, False)
    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:
        [embed(batch) for batch in DataLoader(ids, None, sampler=keys)]
    assert caught.value.samples == ([2, 3],)


def test_an_iterable_data_set_gives_rows():
    class Stream(IterableDataset):
        def __iter__(self):
            return (Reviews()[key]["ids"] for key in range(32))

    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:
        [embed(batch) for batch in DataLoader(Stream(), 4)]
    assert (caught.value.samples, "data: rows 1 and 2 of batch 1 of Stream" in str(caught.value)) == ((), True)


def test_two_loaders_and_a_fault_that_is_read_steps_later(device):
    with safeops.collect() as faults, safeops.guard():
        for first, second in zip(DataLoader(Reviews(()), 4), DataLoader(Reviews((9,)), 4), strict=True):
            embed(first["ids"].to(device))
            predict(second["ids"].to(device)[:, 1:])
    assert [fault.samples for fault in faults] == [(9,)]


def test_equal_batches_that_were_fetched_together_name_none_unless_one_was_read():
    labels = torch.tensor([1, 77, 1, 77])[:, None].repeat(1, 4)
    with safeops.guard():
        _, second = DataLoader(labels, 2)
        for given, expected in [(second.clone(), ()), (second, (3,))]:
            with pytest.raises(safeops.OutOfBoundsError) as caught:
                embed(given)
            assert caught.value.samples == expected


def test_warn_reports_each_new_sample(device):
    with warnings.catch_warnings(record=True) as caught, safeops.guard(on_fault="warn"):
        warnings.simplefilter("always")
        for dataset in [Reviews()] * 2:
            for batch in DataLoader(dataset, 2):
                embed(batch["ids"].to(device))
                safeops.check()
    assert [warning.message.fault.samples for warning in caught] == [(key,) for key in BAD]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_nan_that_watch_follows_from_the_batch(workers, device):
    features, layer = torch.ones(16, 3), torch.nn.Linear(3, 1).to(device)
    features[9, 1] = features[11, 0] = NAN
    with safeops.collect() as faults, safeops.watch():
        for batch in DataLoader(features, 4, num_workers=workers):
            layer(batch.to(device) * 2).sum().backward()
    assert faults[0].samples == (9, 11)


def test_the_batches_that_are_kept_are_bounded(monkeypatch):
    def kept_of(loader):
        with safeops.guard():
            storages = [weakref.ref(batch.untyped_storage()) for batch in loader]
            kept = sum(each() is not None for each in storages)
        assert [each for each in storages if each() is not None] == []
        return kept

    assert kept_of(DataLoader(torch.ones(100, 250))) == 32
    monkeypatch.setattr(batches, "MOST_BYTES", 5000)
    assert [kept_of(DataLoader(torch.ones(100, size))) for size in (250, 9000)] == [5, 2]


@pytest.mark.slow
def test_under_accelerate_and_lightning(tmp_path):
    import accelerate
    import lightning

    blamed, true = blamed_and_true(accelerate.Accelerator(cpu=True).prepare(LOADERS["shuffled"]()), embed)
    assert blamed == true

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            embed(batch["ids"])

        def configure_optimizers(self):
            return None

    with safeops.guard(), pytest.raises(safeops.OutOfBoundsError) as caught:
        lightning.Trainer(max_epochs=1, logger=False, default_root_dir=tmp_path).fit(Model(), DataLoader(Reviews(), 8))
    assert caught.value.samples == (5, 6)


@pytest.mark.slow
def test_three_bad_samples_in_a_trainer_run(tmp_path):
    import transformers

    rows = [Reviews()[key]["ids"].tolist() for key in range(32)]
    dataset = [{"input_ids": [min(each, WORDS - 1) for each in ids], "labels": ids} for ids in rows]
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=WORDS, n_embd=8, n_layer=1, n_head=2))
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, num_train_epochs=2, save_strategy="no"
    )
    with pytest.warns(safeops.SafeOpsWarning) as caught, safeops.guard(on_fault="warn"):
        transformers.Trainer(model, arguments, train_dataset=dataset).train()
    faults = [each.message.fault for each in caught if each.category is safeops.SafeOpsWarning]
    assert sorted(key for fault in faults for key in fault.samples) == list(BAD)
