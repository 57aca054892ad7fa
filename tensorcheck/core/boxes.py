"""Boxes: the rectangular parts of a tensor. A box is one slice for each axis, and a block is the values in a box."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tensorcheck.core.dtypes import Array

Shape = tuple[int, ...]
Box = tuple[slice, ...]
BoxKey = tuple[tuple[int, int], ...]  # A box that can be hashed, which slices cannot be before Python 3.12.

# A block of this size is still in the CPU cache when the kernel reads it. Smaller blocks spend more of their time on
# handing over the GIL.
BLOCK_BYTES = 1 << 21
BLOCK_VALUES = 1 << 20  # Limits the temporary arrays of work that converts small types to wider ones.
_MIN_RECORDS_PER_BLOCK = 1 << 13  # Each field of a block is measured apart, which is slow for fewer records.


def whole(shape: Shape) -> Box:
    return tuple([slice(0, length) for length in shape])


def shape_of(box: Box) -> Shape:
    return tuple([side.stop - side.start for side in box])


def origin(box: Box) -> Shape:
    return tuple([side.start for side in box])


def hull(a: Box, b: Box) -> Box:
    """The smallest box that contains both boxes."""
    return tuple([slice(min(p.start, q.start), max(p.stop, q.stop)) for p, q in zip(a, b, strict=True)])


def overlap(a: Box, b: Box) -> Box | None:
    """The intersection of two boxes, or None if it is empty."""
    shared = tuple([slice(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b, strict=True)])
    return shared if all(side.start < side.stop for side in shared) else None


def contains(shape: Shape, box: Box) -> bool:
    """Whether the box lies inside a tensor of this shape."""
    return all(side.stop <= length for side, length in zip(box, shape, strict=True))


def within(box: Box, outer: Box) -> Box:
    """The same box, with indices counted from the corner of `outer`."""
    return tuple([slice(p.start - q.start, p.stop - q.start) for p, q in zip(box, outer, strict=True)])


def part(array: Array, box: Box) -> Array:
    """A view of a box of the array's last axes. Unlike array[box], it is never a scalar, even with no axes."""
    index: Any = (..., *box)
    return array[index]  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def c_strides(shape: Shape, itemsize: int) -> Shape:
    """The strides of an array in C order."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def block_bytes(itemsize: int) -> int:
    """The size of a block in bytes. It is up to four times BLOCK_BYTES for records with many fields."""
    return min(max(BLOCK_BYTES, itemsize * _MIN_RECORDS_PER_BLOCK), 4 * BLOCK_BYTES)


def tile_of(shape: Shape, itemsize: int, chunk_shape: Shape | None = None) -> Shape:
    """The shape of a block for data in C order.

    The block starts as one `chunk_shape` (or else one value), and grows by whole chunks from the last
    axis back, until it has the usual size.
    """
    tile = [max(1, min(pair)) for pair in zip(chunk_shape or (1,) * len(shape), shape, strict=True)]
    budget = min(BLOCK_VALUES, block_bytes(itemsize) // max(itemsize, 1))
    for axis in reversed(range(len(shape))):
        tile[axis] = max(1, min(shape[axis], tile[axis] * max(1, budget // math.prod(tile))))
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def grid(region: Box, tile: Shape, order: Sequence[int] | None = None) -> Iterator[Box]:
    """The boxes of shape `tile` that cover a region. They are aligned to index 0, and cut at the region's edges.

    `order` lists the axes from the slowest to the fastest, and is C order by default.
    """
    axes = range(len(region)) if order is None else order
    box = list(region)

    def cells(depth: int) -> Iterator[Box]:
        if depth == len(axes):
            yield tuple(box)
            return
        axis = axes[depth]
        side, step = region[axis], tile[axis]
        for start in range(side.start - side.start % step, side.stop, step):
            box[axis] = slice(max(start, side.start), min(start + step, side.stop))
            yield from cells(depth + 1)

    return cells(0) if all(shape_of(region)) else iter(())


def first_outside(parts: Sequence[Box], shape: Shape) -> Shape:
    """The first index, in C order, that lies in none of the boxes. They must not overlap, nor cover everything."""
    if not shape:
        return ()
    change_at = {0: 0}  # For an index of the first axis: how many more values are covered there than just before.
    for side, *rest in parts:
        size = math.prod(shape_of(tuple(rest)))
        change_at[side.start] = change_at.get(side.start, 0) + size
        change_at[side.stop] = change_at.get(side.stop, 0) - size
    covered = 0
    for row in sorted(change_at):
        covered += change_at[row]
        if covered < math.prod(shape[1:]):
            break
    return row, *first_outside([box[1:] for box in parts if box[0].start <= row < box[0].stop], shape[1:])


def common_tile(a: Shape, b: Shape, most: int = BLOCK_VALUES) -> Shape:
    """A block shape that is efficient for two sources with tiles `a` and `b`, such as C and Fortran order.

    It has at most `most` values, unless both tiles are larger than that.
    """
    tile = [max(pair) for pair in zip(a, b, strict=True)]
    while math.prod(tile) > max(most, min(math.prod(a), math.prod(b))):
        longest = tile.index(max(tile))
        tile[longest] = (tile[longest] + 1) // 2
    return tuple(tile)


def cells_per_axis(shape: Iterable[int], cell: Shape) -> Shape:
    """How many cells are needed along each axis to cover a shape."""
    return tuple(-(-length // step) for length, step in zip(shape, cell, strict=True))


def size_of(parts: Sequence[Box]) -> int:
    """The total number of values in the boxes."""
    return sum(math.prod(shape_of(box)) for box in parts)


def are_disjoint(parts: Sequence[Box]) -> bool:
    """Whether no two boxes overlap. They must be sorted by their corners, in C order."""
    still_open: list[Box] = []
    for box in parts:
        still_open = [other for other in still_open if not box or other[0].stop > box[0].start]
        if any(overlap(box, other) is not None for other in still_open):
            return False
        still_open.append(box)
    return True


def index_in(box: Box, position: int | np.integer[Any]) -> Shape:
    """The index in the whole tensor of a flat position, in C order, within a box."""
    index, rest = [], int(position)
    for side in reversed(box):
        rest, inside = divmod(rest, side.stop - side.start)
        index.append(side.start + inside)
    return tuple(reversed(index))


def merged_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sorts (start, stop) ranges, and joins those that touch or overlap."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


def key_of(box: Box) -> BoxKey:
    return tuple([(side.start, side.stop) for side in box])


def of_key(key: BoxKey) -> Box:
    return tuple(slice(*each) for each in key)
