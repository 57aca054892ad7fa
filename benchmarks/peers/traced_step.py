"""Prints the median seconds of a transformer's training step: plain, traced, and under detect_anomaly."""

import contextlib
import statistics
import sys
import time
import warnings

import torch
from torch import nn

import tensorcheck

VOCABULARY, BATCH, LENGTH = 1000, 8, 64
width, depth = map(int, sys.argv[1:])
layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
embed, body, head = nn.Embedding(VOCABULARY, width), nn.TransformerEncoder(layer, depth), nn.Linear(width, VOCABULARY)
model = nn.ModuleList([embed, body, head])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)


def step():
    start = time.perf_counter()
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
    logits = head(body(embed(tokens[:, :-1]), mask, is_causal=True))
    optimizer.zero_grad()
    nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    return time.perf_counter() - start


warnings.simplefilter("ignore")
times = {way: [] for way in (contextlib.nullcontext, tensorcheck.trace, torch.autograd.detect_anomaly)}
for _ in range(8):
    for way, taken in times.items():
        with way():
            taken += [step() for _ in range(6)][1:]
print(sum(each.numel() for each in model.parameters()), *map(statistics.median, times.values()))
