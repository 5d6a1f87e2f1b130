"""A NaN under DataParallel, from finite inputs. Which replica, which module, an activation or a parameter?

Anomaly mode blames the backward of whichever op first meets the NaN. watch() names where it was born.
"""

import torch

import safeops

GPUS = torch.cuda.device_count()
DEVICES = [number % GPUS for number in range(2)] if GPUS else ["cpu"] * 2


class Attention(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = torch.nn.Linear(width, 3 * width)
        self.out = torch.nn.Linear(width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(hidden).chunk(3, dim=-1)
        return self.out((query @ key.mT).softmax(-1) @ value)


class Encoder(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = Attention(width)
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.norm(features + self.attention(features))


def fault_of_a_step(model: torch.nn.Module, features: torch.Tensor) -> safeops.SafeOpsError:
    with safeops.collect() as faults, safeops.watch(model):
        model(features).float().square().mean().backward()
    (fault,) = faults
    return fault


def main() -> list[safeops.SafeOpsError]:
    torch.manual_seed(0)
    encoder = Encoder(16).to(DEVICES[0], torch.float16)
    model = safeops.nn.DataParallel(encoder, DEVICES)
    features = torch.randn(4, 5, 16, dtype=torch.float16)

    # An activation: one frame of the last sample was never normalised, and overflows float16.
    unnormalised = features.clone()
    unnormalised[3, 2] = 60_000 * encoder.attention.qkv.weight[7].detach().sign().cpu()
    activation = fault_of_a_step(model, unnormalised)

    # A parameter: an earlier update spoiled one weight.
    with torch.no_grad():
        encoder.attention.out.weight[4, 9] = float("nan")
    return [activation, fault_of_a_step(model, features)]


if __name__ == "__main__":
    for fault in main():
        print(f"{type(fault).__name__}: {fault}\n")
