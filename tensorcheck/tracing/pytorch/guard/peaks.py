"""Screens many tensors without waiting for their device, until the answer is asked for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tensorcheck.tracing.pytorch import private, values


class Peaks:
    """Of the tensors as they were when they were added."""

    def __init__(self) -> None:
        self.is_bad = False  # As far as is known without waiting.
        self.on_devices: list[Any] = []  # The largest magnitudes.

    def add(self, tensors: Iterable[Any], *, may_be_masked: bool = False) -> "Peaks":
        """Those that `may_be_masked` may hold -Inf."""
        with private.unobserved():
            elsewhere: list[Any] = []
            for tensor in tensors:
                if not is_at_hand(tensor):
                    elsewhere += map(values.widened, values.parts(tensor))
                elif not (type(tensor) in _PLAIN and not private.is_transformed(tensor) and values.is_clean(tensor)):
                    self.is_bad |= not all(_is_sound(part, may_be_masked) for part in values.parts(tensor))
            if may_be_masked:
                self.on_devices += [part.amax() for part in elsewhere]
            elif elsewhere:
                self.on_devices += private.norms(elsewhere, math.inf)
        return self


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_at_hand(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def _is_sound(part: Any, may_be_masked: bool) -> bool:
    return values.is_clean(part) or (may_be_masked and bool(values.widened(part).amax() < math.inf))


def are_bad(groups: Sequence[Peaks]) -> list[bool]:
    """It waits once for each device."""
    answers, by_device = [group.is_bad for group in groups], defaultdict(list)
    for position, group in enumerate(groups):
        for peak in group.on_devices:
            by_device[peak.device].append((position, peak))
    with private.unobserved():
        for entries in by_device.values():
            are_sound = (torch.stack([peak for _, peak in entries]) < math.inf).tolist()
            for (position, _), is_sound in zip(entries, are_sound, strict=True):
                answers[position] |= not is_sound
    return answers


def bad_among(named: Iterable[tuple[str, Any]], *, may_be_masked: bool = False) -> list[tuple[str, Any]]:
    named = list(named)
    groups = [Peaks().add([tensor], may_be_masked=may_be_masked) for _, tensor in named]
    return [each for each, is_bad in zip(named, are_bad(groups), strict=True) if is_bad]


def has_nonfinite(tensors: Iterable[Any], *, may_be_masked: bool = False) -> bool:
    return bool(bad_among((("", each) for each in tensors), may_be_masked=may_be_masked))
