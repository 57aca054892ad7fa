"""Learns a distance between pairs. One pair is a duplicate, and the loss goes NaN a step later."""

import torch
from torch import nn

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.01)
pairs = torch.randn(10, 2, 32, 8)
pairs[6, 1, 20] = pairs[6, 0, 20]

for left, right in pairs:
    gap = encoder(left) - encoder(right)
    distance = gap.square().sum(dim=1).sqrt()
    optimizer.zero_grad()
    distance.mean().backward()
    optimizer.step()
