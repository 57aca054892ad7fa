"""Trains a tiny model with Adam, and saves its checkpoints: `python samples/train.py FOLDER [--healthy]`.

Unless the run is healthy, three batches hold a corrupt feature, each worse than the last. It needs PyTorch.
"""

import sys
from pathlib import Path

import torch
from torch import nn

CORRUPT_TOKEN = 17
CORRUPT_FEATURES = {450: 2e10, 650: 1e25, 750: float("inf")}  # By step.


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(8))
        self.gain = nn.Parameter(torch.ones(8))
        self.embed = nn.Embedding(32, 8)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))

    def forward(self, tokens):
        return self.layers(self.embed(tokens) * self.gain + self.offset)


def train(folder, healthy):
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 1001):
        tokens = torch.randint(32, (64,))
        loss = nn.functional.cross_entropy(model(tokens), tokens % 4)
        if not healthy and step in CORRUPT_FEATURES:
            loss = loss + CORRUPT_FEATURES[step] * model.embed.weight[CORRUPT_TOKEN].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loss": loss.item()}
            torch.save(state, folder / f"step_{step}.pt")


if __name__ == "__main__":
    train(Path(sys.argv[1]), healthy="--healthy" in sys.argv)
