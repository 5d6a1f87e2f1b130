"""A program that knows nothing of safeops, whose loss is NaN. Run it with and without `safeops run --watch`."""

import torch


class Normalize(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / x.norm(dim=1, keepdim=True)


model = torch.nn.Sequential(Normalize(), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
samples = torch.ones(12, 4)
samples[6] = 0

for batch in torch.utils.data.DataLoader(samples, batch_size=4):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
print("loss:", loss.item())
