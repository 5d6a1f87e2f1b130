"""One of three replicas fails with a NumPy broadcast error. What was it given?

The batch has tensors, a list of references, and the positions in that list. DataParallel splits the
tensors, but hands the whole list to each replica, and the model forgot to use the positions.
"""

import traceback

import numpy as np
import torch

import safeops

GPUS = torch.cuda.device_count()
DEVICES = [number % GPUS for number in range(3)] if GPUS else ["cpu"] * 3


class Scorer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(8, 1)

    def pick(self, references: list[np.ndarray], positions: torch.Tensor) -> list[np.ndarray]:
        return references[: len(positions)]  # the bug: right only in replica 0

    def forward(
        self, frames: torch.Tensor, lengths: torch.Tensor, references: list[np.ndarray], positions: torch.Tensor
    ) -> torch.Tensor:
        predictions = self.head(frames).squeeze(-1).detach().cpu().numpy()
        samples = zip(predictions, lengths.tolist(), self.pick(references, positions), strict=True)
        return frames.new_tensor([np.abs(row[:length] - reference).mean() for row, length, reference in samples])


class MendedScorer(Scorer):
    def pick(self, references: list[np.ndarray], positions: torch.Tensor) -> list[np.ndarray]:
        return [references[position] for position in positions.tolist()]


def score(scorer: Scorer) -> torch.Tensor:
    lengths = torch.full((18,), 43)
    lengths[14] = 30
    references = [np.zeros(length) for length in lengths.tolist()]
    model = safeops.nn.DataParallel(scorer.to(DEVICES[0]), DEVICES)
    return model(torch.randn(18, 43, 8), lengths, references, positions=torch.arange(18))


if __name__ == "__main__":
    try:
        score(Scorer())
    except ValueError as error:
        print("".join(traceback.format_exception(error, limit=-1)))
    print("Picked by position:", score(MendedScorer()).shape)
