"""A tensor's figures over a run, and what counts as a warning sign in them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import Tensor
from tensorcheck.jobs.measure import locate, read_block
from tensorcheck.jobs.timeline.slots import Owner
from tensorcheck.numerics.decode import decode

JUMP, JUMP_OF_SQUARES = 100, 1000
_SQUARES = re.compile(r"_sq$|square|velocity|\bnu\b|\bsum$")


@dataclass
class Series:
    """One tensor's figures, by the checkpoint's position."""

    role: str
    owner: Owner | None = None
    figures: dict[int, tuple[float, float, int]] = field(default_factory=dict)  # absmax, l2, and NaN or Inf that fail.
    peak: tuple[float, float] = (0, 0)
    nonzero: int = 0  # In how many checkpoints so far.
    flagged: bool = False


def kind_of(name: str, role: str) -> str:
    """Tensors of one kind have values of about one size."""
    return name.rpartition(".")[2] if role == "optimizer" else role


def jump_ratio(key: str, series: Series, now: tuple[float, float], typical: Mapping[str, float]) -> float | None:
    """By how much a tensor has outgrown all its earlier checkpoints, if that is a warning sign."""
    if series.role not in ("data", "optimizer") or not all(series.peak):
        return None
    ratio = max(now[0] / series.peak[0], now[1] / series.peak[1])
    limit = JUMP_OF_SQUARES if series.role == "optimizer" and _SQUARES.search(key) else JUMP
    # What has only just left zero may grow at any rate, until it is well beyond the size of its kind.
    # So may optimizer state, which for some parameters is only rounding noise.
    floor = limit / 10 if series.nonzero < 2 else 10 if series.role == "optimizer" else 0
    return ratio if ratio >= limit and now[0] >= floor * typical[kind_of(key, series.role)] else None


def _mark_above(dtype: DType, limit: float, block: Array) -> Array:
    return np.asarray(np.abs(decode(block, dtype)) > np.float64(limit))


def where_above(tensor: Tensor, limit: float) -> str:
    mark, fetcher = partial(_mark_above, tensor.dtype, limit), Fetcher()
    total = sum(int(mark(read_block(tensor.source, box, fetcher)).sum()) for box in tensor.source.blocks())
    if total in (0, tensor.size):
        return "everywhere"
    return locate(tensor.source, mark, total, boxes.whole(tensor.shape)).location().where
