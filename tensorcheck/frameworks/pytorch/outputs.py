"""A module's results, for a listener that measures or saves them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorcheck.core.boxes import BLOCK_VALUES
from tensorcheck.core.dtypes import Array
from tensorcheck.frameworks.pytorch import values
from tensorcheck.frameworks.pytorch.blame import Blame


class TorchOutput(NamedTuple):
    key: str
    part: Any
    blame: Blame

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.part.shape)

    def absmax(self) -> float:
        part = values.widened(self.part)
        low, high = map(float, part.aminmax())
        if math.isfinite(high - low) and not self.blame.masks.holds(low):
            return max(high, -low)
        if any(each.kind != "nan" and each.trail.suspicion for each in self.blame.look_into(self.part, "output")):
            return math.inf
        masked = self.blame.masks.within(part)
        return float((part if masked is None else part.masked_fill(masked, 0)).nan_to_num(0.0, 0.0, 0.0).abs().max())

    def blocks(self) -> Iterator[Array]:
        masked = self.blame.masks.within(self.part)
        part = self.part if masked is None else self.part.masked_fill(masked, -math.inf)
        dtype = torch.float64 if part.dtype is torch.float64 else torch.float32
        for block in part.detach().reshape(-1).split(BLOCK_VALUES):
            yield np.from_dlpack(block.resolve_neg().to("cpu", dtype))  # A call of numpy() would be reported.


def outputs_of(result: Any, blame: Blame) -> list[TorchOutput]:
    found = [(key, part) for key, tensor in values.named_tensors(result) for part in values.parts(tensor)[:1]]
    return [TorchOutput(key if position else "", part, blame) for position, (key, part) in enumerate(found)]
