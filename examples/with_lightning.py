"""Lightning: skip a batch with a bad id or a NaN, and say where it was."""

import lightning
import torch

import safeops


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(safeops.nn.Embedding(10, 4), torch.nn.Linear(4, 1))
        self.automatic_optimization = False  # so that backward runs inside the block
        self.skipped: list[safeops.SafeOpsError] = []

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(ids).squeeze(-1), targets)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        with safeops.collect(all_ranks=True) as faults:
            self.manual_backward(self(*batch))
        self.skipped += faults
        if not faults:
            optimizer.step()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(samples: list[tuple[int, float]]) -> Regressor:
    torch.manual_seed(0)
    model = Regressor()
    batches = torch.utils.data.DataLoader([(item, torch.tensor(target)) for item, target in samples], batch_size=2)
    trainer = lightning.Trainer(
        max_epochs=1, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    with safeops.watch(model):
        trainer.fit(model, batches)
    return model


if __name__ == "__main__":
    for fault in fit([(1, 0.5), (2, 1.0), (99, 0.0), (3, 1.0), (4, float("nan")), (5, 0.0)]).skipped:
        print("skipped a batch:", fault)
