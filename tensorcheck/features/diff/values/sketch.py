"""Sketches: for each row and column of a tensor, one number that says what it holds.

That number is the sum of the line's values under fixed random signs. Rounding changes it by the same share as it does
the tensor, and unrelated lines get unrelated numbers, even if their norms are equal.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.decode import decode
from tensorcheck.arrays.numerics.lines import PartialSums
from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.tensor import Tensor
from tensorcheck.features.diff.values.layouts import Lines, squeezed
from tensorcheck.measure import Engine, Failure
from tensorcheck.measure.plan import Job

MIN_LINES = 8  # Fewer numbers may agree by chance.
MAX_LINES = 1 << 19  # Bounds a sketch's memory. The largest vocabularies are shorter.
_SIGN_COUNT = 65_521  # A prime, so that the signs do not repeat with a tensor's rows.


class Sketch(NamedTuple):
    shape: Shape
    profiles: Mapping[Lines, Array]  # A number for each line. For a vector, those are its values.
    of_axes: list[Array]  # With three axes or more: a number for each index of each, whatever the others' order.


@cache
def _signs() -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), _SIGN_COUNT)


def _ways_to_see(shape: Shape) -> dict[Lines, int]:
    """Each with the number of axes that make up the rows of its matrix."""
    size = math.prod(shape)
    if len(squeezed(shape)) < 2:
        return {Lines((size, 1), 0): len(shape)} if size <= MAX_LINES else {}
    rows = {math.prod(shape[:split]): split for split in range(1, len(shape))}
    ways = {Lines((count, size // count), axis): split for count, split in rows.items() for axis in (0, 1)}
    ways = {lines: split for lines, split in ways.items() if 1 < lines.length <= MAX_LINES and lines.width > 1}
    return {lines: split for lines, split in ways.items() if lines.length >= MIN_LINES} or ways


def real_values(block: Array, dtype: DType) -> Array:
    values = decode(block, dtype)
    values = values.real + values.imag if values.dtype.kind == "c" else values
    return values if values.dtype == np.float32 else values.astype(np.float64)


@np.errstate(all="ignore")
def _sketch_block(shape: Shape, dtype: DType, block: Array, box: Box) -> PartialSums:
    values = real_values(block, dtype)
    found = _project(shape, values, box)
    if all(np.isfinite(each).all() for each in found.values()):
        return found
    return _project(shape, np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0), box)


def _project(shape: Shape, values: Array, box: Box) -> PartialSums:
    found, lengths = PartialSums(), boxes.shape_of(box)
    for lines, split in _ways_to_see(shape).items():
        matrix, rows, columns = values.reshape(math.prod(lengths[:split]), -1), slice(split), slice(split, None)
        kept, summed = (rows, columns) if lines.axis == 0 else (columns, rows)
        signs = _signs_in(shape[summed], box[summed]) if lines.width > 1 else np.ones(1, np.float32)
        # BLAS would start threads of its own.
        sums = np.einsum("ij,j->i" if lines.axis == 0 else "ij,i->j", matrix, signs)
        found.add(lines, box[kept], sums.reshape(lengths[kept]).astype(np.float64))
    if len(squeezed(shape)) > 2 and max(shape) <= MAX_LINES:
        signed = values.copy()
        for axis, side in enumerate(box):
            signed *= _signs_in(shape[axis : axis + 1], (side,)).reshape(-1, *[1] * (len(box) - axis - 1))
        for axis in (axis for axis, length in enumerate(shape) if length > 1):
            others = tuple(other for other in range(len(shape)) if other != axis)
            # An axis of length 1 has added a sign that a tensor without that axis lacks.
            found.add(axis, box[axis : axis + 1], signed.sum(others, np.float64) * _signs()[0] ** shape.count(1))
    return found


def _signs_in(shape: Shape, box: Box) -> Array:
    """The sign of each position in a box, by its flat index."""
    positions = np.zeros((), np.int64)
    for length, side in zip(shape, box, strict=True):
        positions = positions[..., None] * length + np.arange(side.start, side.stop)
    return np.asarray(_signs()[positions.reshape(-1) % _SIGN_COUNT])


def _joined(shape: Shape, sums: PartialSums | None) -> Sketch:
    sums = sums or PartialSums()
    profiles = {
        lines: sums.joined(lines, shape[:split] if lines.axis == 0 else shape[split:]).reshape(-1)
        for lines, split in _ways_to_see(shape).items()
    }
    has_axes = len(squeezed(shape)) > 2 and max(shape) <= MAX_LINES
    of_axes = [sums.joined(axis, (length,)) for axis, length in enumerate(shape) if has_axes and length > 1]
    return Sketch(shape, profiles, of_axes)


class Sketches:
    """Reads each tensor once. One that is empty or cannot be read has a blank sketch, which matches nothing."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._known = engine, dict[Tensor, Sketch]()

    def make(self, tensors: Iterable[Tensor]) -> None:
        new = [each for each in dict.fromkeys(tensors) if each not in self._known and each.size]
        jobs = [Job(each.source, partial(_sketch_block, each.shape, each.dtype), each.nbytes) for each in new]
        found = self._engine.fold(jobs, "Sketching", lambda at, sums: _joined(new[at].shape, sums)) if jobs else []
        self._known |= {each: got for each, got in zip(new, found, strict=True) if not isinstance(got, Failure)}

    def __getitem__(self, tensor: Tensor) -> Sketch:
        return self._known.get(tensor) or Sketch(tensor.shape, {}, [])
