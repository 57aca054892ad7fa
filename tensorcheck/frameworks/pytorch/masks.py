"""Tells masks of large finite numbers, such as -1e9, from values that have grown."""

import math
from typing import Any

import torch

from tensorcheck.frameworks.pytorch import values

LEAST = -1e4  # BERT's.
_MOST_KNOWN = 64
_NEAR = 0.01  # Scores are added to a mask, and it is rounded.


class Masks:
    def __init__(self) -> None:
        lowest = torch.finfo(torch.float32).min
        self._known = {lowest, lowest / 2, -1e9}

    def learn(self, number: float) -> None:
        """The program has filled a tensor with it."""
        if number > -math.inf and len(self._known) < _MOST_KNOWN:
            self._known.add(float(number))

    def holds(self, number: float) -> bool:
        return any(abs(number - mask) <= -mask * _NEAR for mask in self._known)

    def within(self, part: Any) -> Any:
        """Where a tensor holds one, or None if its least value is not one."""
        finite = values.widened(part).nan_to_num(0.0, 0.0, 0.0)
        found = None
        while self.holds(least := float(finite.min())):
            near = finite <= least * (1 - _NEAR)
            found, finite = near if found is None else found | near, finite.masked_fill(near, 0)
        return found
