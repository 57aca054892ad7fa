"""Where a variable's missing values are."""

from typing import NamedTuple

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.dtypes import Array
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import Tensor
from tensorcheck.measure.engine import read_block
from tensorcheck.numerics.decode import is_missing
from tensorcheck.numerics.pattern import Marks
from tensorcheck.numerics.stats import Stats

_USUAL_TAIL = 0.01  # A series of observations often ends in a few that are not in yet.


class Absences(NamedTuple):
    last_steps: int = 0  # How many at the end of the time axis hold nothing.
    default_fills: Marks = Marks()


def _may_stop_early(tensor: Tensor, stats: Stats) -> bool:
    if tensor.time_axis is None or not stats.finite or (tensor.gaps and tensor.gaps.is_loss):
        return False
    return (stats.missing + (stats.nan if tensor.nan_is_fill else 0)) * tensor.shape[tensor.time_axis] >= tensor.size


def _may_hold_default_fill(tensor: Tensor, stats: Stats) -> bool:
    return tensor.stored.default_fill is not None and stats.missing > 0 and stats.finite > 0


def may_have_absences(tensor: Tensor, stats: Stats) -> bool:
    return _may_stop_early(tensor, stats) or _may_hold_default_fill(tensor, stats)


def absences(tensor: Tensor, stats: Stats) -> Absences:
    empty = _empty_last_steps(tensor) if _may_stop_early(tensor, stats) else 0
    if len(tensor.shape) == 1 and empty < _USUAL_TAIL * tensor.size:
        empty = 0
    return Absences(empty, _default_fills(tensor.stored) if _may_hold_default_fill(tensor, stats) else Marks())


def _is_present(tensor: Tensor, block: Array) -> Array:
    present = block == block if tensor.nan_is_fill else np.ones(block.shape, bool)
    return np.asarray(present if tensor.missing is None else present & ~is_missing(block, tensor.missing))


def _empty_last_steps(tensor: Tensor) -> int:
    """Reads from the end, so that a healthy variable costs one block."""
    source, fetcher, axis, whole = tensor.source, Fetcher(), tensor.time_axis or 0, boxes.whole(tensor.shape)
    steps, others = tensor.shape[axis], tuple(other for other in range(len(whole)) if other != axis)
    for start in reversed(range(0, steps, source.tile[axis])):
        stop, filled = min(start + source.tile[axis], steps), 0
        for box in boxes.grid((*whole[:axis], slice(start, stop), *whole[axis + 1 :]), source.tile):
            present = _is_present(tensor, read_block(source, box, fetcher))
            if (held := np.flatnonzero(present.any(axis=others))).size:
                filled = max(filled, box[axis].start + int(held[-1]) + 1)
            if filled == stop:
                break
        if filled:
            return steps - filled
    return steps


def _default_fills(stored: Tensor) -> Marks:
    marks, fetcher, fill = Marks(), Fetcher(), np.array(stored.default_fill, stored.dtype.storage)
    for box in stored.source.blocks():
        marks = marks.merge(Marks.of(read_block(stored.source, box, fetcher) == fill, box))
    return marks
