"""Prints the median seconds of a transformer's training step: plain, and in each way of watching it."""

import contextlib
import statistics
import sys
import time
import warnings
from functools import partial

import torch
from torch import nn

import tensorcheck

VOCABULARY, BATCH, LENGTH = 1000, 8, 64
width, depth, rounds = map(int, sys.argv[1:])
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


WAYS = [
    contextlib.nullcontext,
    tensorcheck.trace,
    partial(tensorcheck.trace, guard=True),
    partial(tensorcheck.trace, steps=range(1)),
    torch.autograd.detect_anomaly,
]
warnings.simplefilter("ignore")
times = {way: [] for way in WAYS}
for _ in range(rounds):
    for way, taken in times.items():
        with way():
            taken += [step() for _ in range(7)][2:]  # The first steps run under the full tracer.
print(sum(each.numel() for each in model.parameters()), *map(statistics.median, times.values()))
