"""Every rank skips the batch that one rank could not use.

torchrun --standalone --nproc-per-node 2 examples/with_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safeops


def train(device: torch.device) -> tuple[torch.nn.Module, list[safeops.SafeOpsError]]:
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Sequential(safeops.nn.Embedding(10, 4), torch.nn.Linear(4, 1)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    skipped = []
    for step in range(4):
        ids = torch.tensor([step, dist.get_rank()], device=device)
        if (step, dist.get_rank()) == (2, 1):
            ids[0] = 99

        optimizer.zero_grad()
        with safeops.collect(all_ranks=True) as faults:
            model(ids).square().mean().backward()  # goes on past a fault, so DDP's all-reduce is met
        if faults:
            skipped += faults
        else:
            optimizer.step()
    return model, skipped


if __name__ == "__main__":
    local_rank = int(os.environ["LOCAL_RANK"])
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    _, skipped = train(torch.device("cuda", local_rank) if has_gpus else torch.device("cpu"))
    if dist.get_rank() == 0:
        print("skipped a batch:", *skipped)
    dist.destroy_process_group()
