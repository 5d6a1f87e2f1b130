"""What test_distributed.py runs under torchrun for the callbacks. Any failure ends the job."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from safeops.integrations import lightning, transformers
from tests.integrations import trainer_runs
from tests.integrations.lightning_runs import Classifier, fit, loader, make_trainer
from tests.support import assert_equal, fault_of, fields


def the_trainer_skips_on_every_rank(folder):
    callback = trainer_runs.fine_tune_with_three_corrupt_samples(folder, ranks=2)
    assert {fault.rank for fault in callback.faults} == {0, 1}


def the_trainer_stops_on_every_rank(folder):
    dataset, callback = trainer_runs.sentences(8, bad_ids=[6]), transformers.SafeOpsCallback()
    trainer = trainer_runs.make_trainer(folder, trainer_runs.language_model(), dataset, callback)
    assert fields(fault_of(trainer.train), "rank", "samples") == (1, (6,))


def the_trainer_evaluates_without_a_bad_batch(folder):
    def loss(dataset, *callbacks):
        return trainer_runs.make_trainer(folder, trainer_runs.language_model(), dataset, *callbacks).evaluate()[
            "eval_loss"
        ]

    dataset = trainer_runs.sentences(8, bad_labels=[6])
    assert loss(dataset, transformers.SafeOpsCallback(max_skips=1)) == loss(dataset[:4])


DDP = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}


def share(batches):
    keys = range(dist.get_rank(), len(batches.dataset), 2)
    return DataLoader(batches.dataset, batch_size=4, sampler=keys)


def lightning_skips_on_every_rank(_):
    callback, options = lightning.SafeOpsCallback(max_skips=2, watch=True), {"accumulate_grad_batches": 2, **DDP}
    trainer = fit(Classifier(), share(loader(64, nans=[17], bad_labels=[42])), callback, **options)
    stock = fit(Classifier(), share(loader(64, without=range(16, 48))), **options)
    assert_equal(trainer.lightning_module.state_dict(), stock.lightning_module.state_dict())
    assert trainer.logger.values.get("loss_step") == stock.logger.values.get("loss_step")
    assert callback.bad_samples == {"train": [17, 42]}


def lightning_stops_on_every_rank(_):
    fault = fault_of(fit, Classifier(), share(loader(16, bad_labels=[9])), lightning.SafeOpsCallback(), **DDP)
    assert fields(fault, "rank", "samples") == (1, (9,))


def lightning_evaluates_uneven_shares(_):
    """Rank 1 has one batch, which is bad, and rank 0 has two."""
    callback, batches, model = lightning.SafeOpsCallback(max_skips=1), loader(16, bad_labels=[3]), Classifier()
    own = DataLoader(batches.dataset, batch_size=4, sampler=[1, 3] if dist.get_rank() else range(0, 16, 2))
    (metrics,) = make_trainer(callback, **DDP).validate(model, own, verbose=False)
    expected = model.eval().loss(torch.utils.data.default_collate(batches.dataset[::2]))
    assert (metrics["val_loss"], callback.bad_samples) == (pytest.approx(expected.item()), {"validation": [3]})


if __name__ == "__main__":
    for scenario in (
        the_trainer_skips_on_every_rank,
        the_trainer_stops_on_every_rank,
        the_trainer_evaluates_without_a_bad_batch,
        lightning_skips_on_every_rank,
        lightning_stops_on_every_rank,
        lightning_evaluates_uneven_shares,
    ):
        scenario(sys.argv[1])
    dist.barrier()
    dist.destroy_process_group()
