"""Logs say "NaN or Inf found in input tensor" with no place, and then validation dies in DataParallel's gather.

Both come from a replica whose part of the batch has no label to learn from.
"""

import torch
import torch.nn.functional as F

import safeops

GPUS = torch.cuda.device_count()
DEVICES = [number % GPUS for number in range(3)] if GPUS else ["cpu"] * 3
UNLABELLED = -100


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(8, 4)

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.head(features)
        if not self.training and (labels == UNLABELLED).all():
            return {"logits": logits, "loss": logits.new_zeros(())}  # the bug: the other losses have shape [1]
        return {"logits": logits, "loss": F.cross_entropy(logits, labels).view(1)}  # the mean of nothing is NaN


def main() -> list[safeops.SafeOpsError]:
    model = safeops.nn.DataParallel(Classifier().to(DEVICES[0]), DEVICES)
    features, labels = torch.randn(6, 8), torch.tensor([0, 3, UNLABELLED, UNLABELLED, 1, 2])
    faults = []
    for is_training in (True, False):
        try:
            model.train(is_training)(features, labels)
        except safeops.SafeOpsError as fault:
            faults.append(fault)
    return faults


if __name__ == "__main__":
    for fault in main():
        print(f"{type(fault).__name__}: {fault}\n")
