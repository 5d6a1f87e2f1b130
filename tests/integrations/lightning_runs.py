"""Small runs of Lightning. The reference is a stock run that never gets the dropped steps' samples."""

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.support import NAN

QUIET = {
    "accelerator": "cpu",
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Classifier(lightning.LightningModule):
    def __init__(self, optimizer=torch.optim.AdamW):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        self.size = torchmetrics.MeanSquaredError()
        self.make_optimizer = optimizer

    def forward(self, batch):
        return self.net(batch[0])

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.size(batch[0], torch.zeros_like(batch[0]))
        self.log("size", self.size, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.1)


class History(lightning.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.values = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            if name != "epoch":
                self.values.setdefault(name, []).append(value)


def loader(count, nans=(), bad_labels=(), without=()):
    generator = torch.Generator().manual_seed(0)
    features, labels = torch.randn(count, 3, generator=generator), torch.randint(3, (count,), generator=generator)
    features[list(nans), 1], labels[list(bad_labels)] = NAN, 3
    return DataLoader([(features[key], labels[key]) for key in range(count) if key not in without], batch_size=4)


def make_trainer(*callbacks, **options):
    options = {"max_epochs": 1, "devices": 1, "log_every_n_steps": 1, "logger": History(), **QUIET, **options}
    return lightning.Trainer(callbacks=list(callbacks), **options)


def fit(model, loaders, *callbacks, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, *(loaders if isinstance(loaders, tuple) else [loaders]))
    return trainer
