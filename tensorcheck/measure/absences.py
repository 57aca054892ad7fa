"""Finds missing values that suggest that a writer stopped early: empty last time steps, and undeclared fill values."""

from typing import NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.decode import is_missing
from tensorcheck.arrays.numerics.pattern import Marks
from tensorcheck.arrays.numerics.stats import Stats
from tensorcheck.core import boxes
from tensorcheck.core.dtypes import Array
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import Tensor
from tensorcheck.measure import read_block, read_blocks
from tensorcheck.measure.gaps import is_newest_first

_USUAL_TAIL = 0.01  # A healthy series may lack under this share at its end, as the latest values are not in yet.


class Absences(NamedTuple):
    last_steps: int = 0  # How many steps at the end of the time axis hold nothing.
    default_fills: Marks = Marks()  # The values that equal a fill value which the file does not declare.
    # Whether `default_fills` look unwritten, as they fill whole rows or the end. A mask that was saved without a fill
    # value does neither.
    is_default_fill_unwritten: bool = False


def _may_stop_early(tensor: Tensor, stats: Stats) -> bool:
    """Whether enough values are missing to make up one whole time step."""
    if tensor.time_axis is None or not stats.finite:
        return False
    absent = stats.missing + (stats.nan if tensor.nan_is_fill else 0)
    if gaps := tensor.gaps:
        if _is_present(tensor, gaps.fill) or (gaps.is_loss and not tensor.declares_fill):
            return False  # Its absent chunks either are real values, or are already reported as unwritten.
        absent += 0 if gaps.are_values else gaps.size
    return absent * tensor.shape[tensor.time_axis] >= tensor.size


def _may_hold_default_fill(tensor: Tensor, stats: Stats) -> bool:
    return tensor.stored.default_fill is not None and stats.missing > 0 and not tensor.unwritten


def may_have_absences(tensor: Tensor, stats: Stats) -> bool:
    """Whether the statistics give a reason to read the tensor again with `absences`."""
    holds_initial_fill = tensor.initial_fill is not None and tensor.initial_fill in (stats.low, stats.high)
    return holds_initial_fill or _may_stop_early(tensor, stats) or _may_hold_default_fill(tensor, stats)


def absences(tensor: Tensor, stats: Stats) -> Absences:
    may_stop_early = _may_stop_early(tensor, stats)
    ends_last = not (may_stop_early and is_newest_first(tensor))
    empty_steps = _empty_steps(tensor, at_end=ends_last) if may_stop_early else 0
    is_usual_tail = len(tensor.shape) == 1 and empty_steps < _USUAL_TAIL * tensor.size
    # A rolling mean is healthy, and lacks as many steps at its start as at its end.
    if empty_steps and (is_usual_tail or empty_steps <= _empty_steps(tensor, at_end=not ends_last)):
        empty_steps = 0
    if tensor.initial_fill is not None and not tensor.encoded:
        marks, is_unwritten = _find_fill(tensor, tensor.initial_fill)
        return Absences(empty_steps, marks, is_unwritten) if is_unwritten else Absences(empty_steps)
    if not _may_hold_default_fill(tensor, stats):
        return Absences(empty_steps)
    marks, is_unwritten = _find_fill(tensor.stored, tensor.stored.default_fill)
    is_placeholder = tensor.role == "coordinate" and not tensor.shape
    return Absences(empty_steps, marks, is_unwritten and not (tensor.declares_fill or is_placeholder))


def _is_present(tensor: Tensor, block: Array) -> Array:
    """A mask of the values that are not missing."""
    present = block == block if tensor.nan_is_fill else np.ones(block.shape, bool)
    return np.asarray(present if tensor.missing is None else present & ~is_missing(block, tensor.missing))


def _empty_steps(tensor: Tensor, *, at_end: bool) -> int:
    """How many time steps at one end hold no values. It reads inward from that end, so usually only one block."""
    axis, fetcher = tensor.time_axis or 0, Fetcher()
    steps, others = tensor.shape[axis], tuple(other for other in range(len(tensor.shape)) if other != axis)

    def distance(box: boxes.Box) -> int:
        return int(steps - box[axis].stop if at_end else box[axis].start)

    empty_steps = steps
    for box in sorted(tensor.source.blocks(), key=distance):
        if distance(box) >= empty_steps:
            break
        has_values = np.asarray(_is_present(tensor, read_block(tensor.source, box, fetcher)).any(axis=others))
        if has_values.any():
            empty_steps = min(empty_steps, distance(box) + int((has_values[::-1] if at_end else has_values).argmax()))
    return empty_steps


def _find_fill(stored: Tensor, value: float) -> tuple[Marks, bool]:
    """Where a fill value is, and whether that looks like values that were never written."""
    marks, fill = Marks(), np.array(value, stored.dtype.storage)
    is_series = len(stored.shape) < 2
    fills_per_row = np.zeros(0 if is_series else stored.shape[0], int)
    for block, box in read_blocks(stored.source):
        is_fill = np.asarray(block == fill)
        marks = marks.merge(Marks.of(is_fill, box))
        if not is_series:
            fills_per_row[box[0]] += is_fill.sum(axis=tuple(range(1, is_fill.ndim)))
    if marks.first is None:
        return marks, False
    first = sum(at * stride for at, stride in zip(marks.first, boxes.c_strides(stored.shape, 1), strict=True))
    fills_the_end = first + marks.total == stored.size
    if is_series:
        return marks, fills_the_end and marks.total >= _USUAL_TAIL * stored.size
    row_size = stored.size // stored.shape[0]
    return marks, (fills_the_end and marks.total >= row_size) or bool(np.isin(fills_per_row, (0, row_size)).all())
