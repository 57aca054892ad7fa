"""The sources from which every quantized layout is put together."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays import numerics
from tensorcheck.arrays.numerics.decode import decode, flat
from tensorcheck.core import boxes
from tensorcheck.core.boxes import BLOCK_VALUES, Box, Shape
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.source import Derived, Extent, Fetcher, Source

_NO_FACTORS = np.empty(0, np.float32)


class Gathered(Source):
    """Columns picked from another source: column i is its column `columns[i]`."""

    def __init__(self, inner: Source, columns: Array) -> None:
        self.inner, self.columns, self.shape = inner, columns, (*inner.shape[:-1], len(columns))

    @property
    def tile(self) -> Shape:
        return boxes.tile_of(self.shape, 4)

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        rows: Array = self.inner.read((*box[:-1], slice(0, self.inner.shape[-1])), fetcher)
        return rows[..., self.columns[box[-1]]]


class Factors(NamedTuple):
    """One scale, and perhaps one zero point, for each block of values."""

    block: Shape
    scales: Source
    zeros: Source | None = None


class Dequantized(Source):
    """The values (table[code] - zero) * scale.

    Each byte of `codes` stands for one row of the table, which gives consecutive values along the last axis. `length`
    is the number of values along that axis.
    """

    def __init__(self, codes: Source, itemsize: int, table: Array, length: int, factors: Factors | None = None) -> None:
        self.codes, self.table, self.factors = codes, np.ascontiguousarray(table, np.float32), factors
        self.shape, self.values_per_item = (*codes.shape[:-1], length), itemsize * table.shape[1]
        self.group = factors.block[-1] if factors and factors.block[-1] < length else None
        self.alignment = math.lcm(self.values_per_item, self.group or 1)

    @cached_property
    def tile(self) -> Shape:
        """The tile of the codes, reduced to at most BLOCK_VALUES values along the axis in which they are read."""
        tile = [*self.codes.tile[:-1], min(self.codes.tile[-1] * self.values_per_item, self.shape[-1])]
        while math.prod(tile) > BLOCK_VALUES:
            long = [axis for axis, length in enumerate(tile) if length > 1]
            axis = next((axis for axis in long if tile[axis] < self.shape[axis]), long[0])
            tile[axis] = -(-tile[axis] // 2)
        return (*tile[:-1], min(-(-tile[-1] // self.alignment) * self.alignment, self.shape[-1]))

    @property
    def sequential(self) -> bool:
        return self.codes.sequential

    def _box_of_codes(self, box: Box) -> Box:
        start = box[-1].start - box[-1].start % self.alignment
        return (*box[:-1], slice(start // self.values_per_item, -(-box[-1].stop // self.values_per_item)))

    def extent(self, box: Box) -> Extent | None:
        return self.codes.extent(self._box_of_codes(box))

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        stored = self._box_of_codes(box)
        start, width = (
            stored[-1].start * self.values_per_item,
            (stored[-1].stop - stored[-1].start) * self.values_per_item,
        )
        scales = zeros = _NO_FACTORS
        if factors := self.factors:
            aligned = (*box[:-1], slice(start, box[-1].stop))
            scales = _factors_per_row(factors.scales, factors.block, aligned, fetcher.spare)
            if factors.zeros:
                zeros = _factors_per_row(factors.zeros, factors.block, aligned, fetcher.spare)
        codes = flat(self.codes.read(stored, fetcher)).view(np.uint8)
        out = np.empty((*boxes.shape_of(box)[:-1], width), np.float32)
        numerics.kernels.dequantize(codes, out, self.table, scales, zeros, width, self.group or width)
        return out[..., box[-1].start - start : box[-1].stop - start]


def _factors_per_row(source: Source, block: Shape, box: Box, fetcher: Fetcher) -> Array:
    """The scales or zero points for a box, as a new array that has a row for each of the box's rows."""
    cells = tuple(slice(side.start // size, -(-side.stop // size)) for side, size in zip(box, block, strict=True))
    values = source.read(cells, fetcher)
    for axis, (side, size) in enumerate(zip(box[:-1], block, strict=False)):
        if size > 1:
            values = values.take(np.arange(side.start, side.stop) // size - cells[axis].start, axis)
    return np.array(values, np.float32, order="C")


class Affine(Derived):
    """The values (code - zero) * scale, for codes that are too wide for a table, or that are not packed."""

    def __init__(self, codes: Source, dtype: DType, factors: Factors) -> None:
        super().__init__(codes)
        self.dtype, self.factors = dtype, factors

    @np.errstate(all="ignore")
    def read(self, box: Box, fetcher: Fetcher) -> Array:
        block, scales, zeros = self.factors
        values = np.array(decode(self.inner.read(box, fetcher), self.dtype), np.float32)
        if zeros:
            values -= _factors_for_box(zeros, block, box, fetcher.spare)
        values *= _factors_for_box(scales, block, box, fetcher.spare)
        return values


def _factors_for_box(source: Source, block: Shape, box: Box, fetcher: Fetcher) -> Array:
    """The scales or zero points for a box, in a shape that broadcasts to it."""
    cells = tuple(slice(side.start // size, -(-side.stop // size)) for side, size in zip(box, block, strict=True))
    values: Array = source.read(cells, fetcher)
    for axis, (side, size) in enumerate(zip(box, block, strict=True)):
        if size > 1 and values.shape[axis] > 1:
            values = values.take(np.arange(side.start, side.stop) // size - cells[axis].start, axis)
    return values
