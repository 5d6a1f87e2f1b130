"""Lightning: skip the batches that hold a NaN or a bad label, and list those samples at the end."""

import lightning
import torch
from torch import nn

from safeops.integrations.lightning import SafeOpsCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        features, labels = batch
        return nn.functional.cross_entropy(self.net(features), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


features, labels = torch.randn(64, 4), torch.randint(3, (64,))
features[7, 1] = torch.nan
labels[23] = 3
batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, labels), batch_size=8)

callback = SafeOpsCallback(max_skips=10, watch=True)
trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False, callbacks=[callback])
trainer.fit(Classifier(), batches)
