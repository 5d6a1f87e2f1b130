"""A program that knows nothing of safeops, with one bad token. Run it with and without `safeops run`."""

import torch

samples = torch.arange(640).view(80, 8)
samples[37, 5] = 50257
model = torch.nn.Sequential(torch.nn.Embedding(50257, 16), torch.nn.Linear(16, 2))

for batch in torch.utils.data.DataLoader(samples, batch_size=4):
    model(batch).sum().backward()
