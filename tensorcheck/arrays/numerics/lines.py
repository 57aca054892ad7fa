"""Finds the rows and columns of a tensor that are plainly wrong, though the error of the whole may be small."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays import numerics
from tensorcheck.arrays.numerics import twin
from tensorcheck.core.boxes import Box, BoxKey, Shape, key_of, of_key, shape_of
from tensorcheck.core.dtypes import Array

Axes = tuple[int, ...]  # A line is the values that share their indices on these axes.

MIN_LINE_VALUES = 8  # The error of a shorter line says little.
SMALLEST_JUDGED_SHARE = 0.5  # A line that is smaller than this share of a typical one is judged as if it were not.
TIMES_TYPICAL_ERROR = 3  # Coarse codes can round a small line to zero, but then all lines have about that error.
_MIN_STACKED_ROW_VALUES = 64  # Rows this long are judged singly in a stack of matrices, too.
_MAX_STACKED_ROWS = 1 << 21
_SAME_NORMS = 0.5  # Of how much the norms vary from line to line. Unrelated ones differ by 1.4 times that.
_MAX_LISTED = 1000
_SAFE_FLOAT64 = 1e140  # The squares of values beyond this, or under its inverse, need a wider type.


class PartialSums(dict[tuple[Hashable, BoxKey], Array]):
    """Sums over blocks, by a key and the box that they cover in that key's array. `merge` changes it in place."""

    def add(self, key: Hashable, box: Box, sums: Array) -> None:
        self[key, key_of(box)] = sums

    def merge(self, other: "PartialSums") -> "PartialSums":
        for place, sums in other.items():
            self[place] = self[place] + sums if place in self else sums
        return self

    def joined(self, key: Hashable, shape: Shape) -> Array:
        parts = {ranges: sums for (own, ranges), sums in self.items() if own == key}
        whole = np.zeros(shape, np.result_type(float, *{sums.dtype for sums in parts.values()}))
        for ranges, sums in parts.items():
            whole[of_key(ranges)] += sums
        return whole


class WrongLines(NamedTuple):
    axes: Axes
    total: int
    lines: int  # How many there are, right or wrong.
    first: list[Shape]  # The indices of the first of them.
    error: float  # The largest, relative to the line's size.
    are_zero: bool
    share: float  # Of the tensor's squared error.


def judged_axes(shape: Shape) -> list[Axes]:
    size = math.prod(shape)
    axes: list[Axes] = [(axis,) for axis, length in enumerate(shape) if 1 < length <= size / MIN_LINE_VALUES]
    is_stack = sum(length > 1 for length in shape[:-1]) > 1 and shape[-1] >= _MIN_STACKED_ROW_VALUES
    if is_stack and size <= _MAX_STACKED_ROWS * shape[-1]:
        axes.append(tuple(range(len(shape) - 1)))
    return axes


def sums_of_lines(name: str, values: Array, box: Box, judged: Sequence[Axes]) -> PartialSums:
    """The sums of squares in each line of a flat block of finite values."""
    shape, values = shape_of(box), np.abs(values) if values.dtype.kind == "c" else values
    is_float32 = values.dtype == np.float32
    is_safe = is_float32 or 1 / _SAFE_FLOAT64 < (float(np.abs(values).max()) or 1) < _SAFE_FLOAT64
    rows, columns = (np.empty(each, float if is_safe else np.longdouble) for each in (shape[:-1], shape[-1]))
    (numerics.kernels if is_float32 else twin).line_squares(values, rows.reshape(-1), columns)
    found = PartialSums()
    for axes in judged:
        others = tuple(axis for axis in range(rows.ndim) if axis not in axes)
        sums = columns if axes == (rows.ndim,) else rows.sum(axis=others)
        found.add((name, axes), tuple(box[axis] for axis in axes), sums)
    return found


def wrong_lines(sums: PartialSums, shape: Shape, threshold: float) -> WrongLines | None:
    """The lines whose relative error is over the threshold. Of several axes, the one that explains it with fewest."""
    found = filter(None, (_wrong_along(sums, shape, axes, threshold) for axes in judged_axes(shape)))
    return min(found, key=lambda each: (not each.are_zero, each.total / each.lines), default=None)


def _wrong_along(sums: PartialSums, shape: Shape, axes: Axes, threshold: float) -> WrongLines | None:
    lengths = tuple(shape[axis] for axis in axes)
    error, reference = (np.sqrt(sums.joined((name, axes), lengths)) for name in ("error", "reference"))
    if not (is_used := reference > 0).any():
        return None
    size = np.maximum(reference, SMALLEST_JUDGED_SHARE * _median(reference[is_used]))
    is_wrong = (error >= threshold * size) & (error > TIMES_TYPICAL_ERROR * _median(error[is_used]))
    if not is_wrong.any():
        return None
    first = list(map(tuple, np.argwhere(is_wrong)[:_MAX_LISTED].tolist()))
    are_zero = not sums.joined(("own", axes), lengths)[is_wrong].any()
    worst = float((error / size)[is_wrong].max())
    share = float(np.square(error[is_wrong]).sum() / np.square(error).sum())
    return WrongLines(axes, int(is_wrong.sum()), is_wrong.size, first, worst, are_zero, share)


def keeps_line_norms(sums: PartialSums, shape: Shape) -> bool:
    """Whether the lines of some axis have the reference's norms, as the columns do when the rows are shuffled."""
    for (axis,) in (axes for axes in judged_axes(shape) if len(axes) == 1 and shape[axes[0]] >= MIN_LINE_VALUES):
        own, reference = (np.sqrt(sums.joined((name, (axis,)), (shape[axis],))) for name in ("own", "reference"))
        if np.linalg.norm(own - reference) < _SAME_NORMS * np.linalg.norm(reference - reference.mean()):
            return True
    return False


def _median(values: Array) -> Array:
    """The lower of two middle values, so that one wrong line of two stands out."""
    middle = (len(values) - 1) // 2
    return np.asarray(np.partition(values, middle)[middle])
