"""What the quantized layouts share: lookup tables for codes, and finding the block of values that each scale covers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.decode import decode
from tensorcheck.core import words
from tensorcheck.core.boxes import Shape, cells_per_axis
from tensorcheck.core.dtypes import DTYPES, E8M0, FLOAT32, Array, DType
from tensorcheck.core.source import Source
from tensorcheck.core.tensor import Encoded, Tensor
from tensorcheck.files.encodings.model import NO_SCHEME, Scheme, values_of
from tensorcheck.files.encodings.sources import Factors, Gathered
from tensorcheck.files.formats.common.views import Mapped, in_shape

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # AWQ's column for each 4-bit field of a word, from the lowest bits up.


class QuantizedWeight(NamedTuple):
    """A weight whose layout was recognised. `source` gives its decoded values."""

    name: str
    label: str
    source: Source
    scales: Sequence[Tensor]
    others: Sequence[Tensor | None] = ()  # Its other parts, such as zero points. None for one that it lacks.

    def in_place_of(self, codes: Tensor) -> Tensor:
        """The tensor of values, which keeps the name of the codes."""
        parts = [part for part in (*self.scales, *self.others) if part]
        tie = codes.tie and (codes.tie, *(part.tie or part.name for part in parts))
        encoded = Encoded(codes, self.name, self.label, frozenset(part.name for part in parts), self.scales)
        return Tensor(codes.name, FLOAT32, self.source, tie=tie, origin=codes.origin, encoded=encoded)


class NotUnderstood(Exception):
    """A tensor is quantized, but its parts do not clearly fit any layout that we know."""


class Incomplete(NotUnderstood):
    """The configuration shows that a part is absent or cut short."""


def require(condition: object) -> None:
    """Raises NotUnderstood unless the condition holds."""
    if not condition:
        raise NotUnderstood


def required(part: Tensor | None) -> Tensor:
    """A part that the layout cannot do without. Raises NotUnderstood if it is absent."""
    if part is None:
        raise NotUnderstood
    return part


def byte_table(values: Array, *, high_first: bool = False) -> Array:
    """A table from each byte to the values of the codes packed in it. `values` has the value of each code.

    Codes have 1, 2, 4 or 8 bits. The first code is in the lowest bits, unless `high_first`.
    """
    bits = len(values).bit_length() - 1
    shifts = np.arange(0, 8, bits)
    codes = (np.arange(256)[:, None] >> (shifts[::-1] if high_first else shifts)) & (len(values) - 1)
    return np.asarray(values[codes], np.float32)


def byte_table_of_dtype(dtype: DType) -> Array:
    return byte_table(decode(np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.storage), dtype))


FP4 = DTYPES["float4_e2m1fn"]


def is_byte_float(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "float" and tensor.dtype.bits == 8


def is_wide_float(tensor: Tensor) -> bool:
    return tensor.dtype.inexact and tensor.dtype.bits > 8


def undo_awq_order(words: Array) -> Array:
    """Reorders the eight 4-bit codes of each word from AWQ's order into that of their columns."""
    words, ordered = words.view(np.uint32), np.zeros(words.shape, np.uint32)
    for place, column in enumerate(_AWQ_ORDER):
        ordered |= ((words >> 4 * place) & 15) << 4 * column
    return ordered


def as_scale(tensor: Tensor) -> Tensor:
    """A tensor of scales with the dtype that its bits mean: uint8 scales are E8M0 powers of two."""
    require(tensor.dtype.kind == "float" or tensor.dtype.name == "uint8")
    return tensor if tensor.dtype.kind == "float" else replace(tensor, dtype=E8M0)


def floats(tensor: Tensor) -> Source:
    """A source of the tensor's values as float32."""
    return Mapped(tensor.source, partial(_as_float32, tensor.dtype))


def _as_float32(dtype: DType, block: Array) -> Array:
    return np.asarray(decode(block, dtype), np.float32)


def factors_for(
    shape: Shape,
    scales: Source,
    zeros: Source | None = None,
    scheme: Scheme = NO_SCHEME,
    groups: Tensor | None = None,
) -> Factors:
    """Works out which block of a weight of this shape each scale and zero point covers.

    `groups` is a `g_idx` tensor, which gives the number of each column's scale.
    """
    grid, hints = _grid_of_scales(shape, scales.shape), scheme.blocks
    require(zeros is None or math.prod(zeros.shape) == math.prod(grid))
    sources = [in_shape(source, grid) for source in (scales, zeros) if source]
    columns = None if groups is None else values_of(groups)
    if columns is not None and not np.all(columns == -1):
        require(len(columns) == shape[-1] and columns.min() >= 0 and columns.max() < grid[-1])
        size = int(np.count_nonzero(columns == 0))
        if size and columns[-1] == grid[-1] - 1 and np.array_equal(columns, np.arange(shape[-1]) // size):
            hints = frozenset([(1, size)])  # The groups are consecutive columns, so they are ordinary blocks.
        else:
            sources, grid = [Gathered(source, columns) for source in sources], (*grid[:-1], shape[-1])
    block = _block_shape(shape, grid, hints)
    spans_rows = len(shape) > 1 and 1 < block[-2] < shape[-2]
    if scheme.method == "compressed-tensors" and spans_rows and block[-2:] not in hints:
        raise Incomplete(f"its scale of shape {words.shape(scales.shape)} does not fit the shape {words.shape(shape)}")
    return Factors(block, *sources)


def _grid_of_scales(shape: Shape, grid: Shape) -> Shape:
    """The shape of the scales, with as many axes as the weight has.

    Scales with another number of axes must be a single one, or one for each index of the weight's first axes.
    """
    if len(grid) != len(shape):
        grid = () if math.prod(grid) == 1 else grid
        while len(grid) > len(shape) and grid[-1] == 1:
            grid = grid[:-1]
        require(grid == shape[: len(grid)])
    return (*grid, *[1] * (len(shape) - len(grid)))


def _block_shape(shape: Shape, grid: Shape, hints: Collection[Shape]) -> Shape:
    """The shape of the block that one scale covers: a configured one that fits, or else what the shapes imply."""
    for hint in sorted(hints):
        block = (1,) * (len(shape) - len(hint)) + hint
        if len(block) == len(shape) and all(size > 0 for size in block) and cells_per_axis(shape, block) == grid:
            return block
    return tuple(_block_length(length, cells) for length, cells in zip(shape, grid, strict=True))


def _block_length(length: int, cells: int) -> int:
    """The length of a block, given that `cells` of them cover an axis.

    Blocks are either all equal, or a power of two with a shorter last one. If both fit and differ, we cannot tell.
    """
    require(0 < cells <= length)
    if cells in (1, length):
        return length // cells
    sizes: set[int] = {2**power for power in range(length.bit_length()) if -(-length // 2**power) == cells}
    if length % cells == 0:
        sizes.add(length // cells)
    require(len(sizes) == 1)
    return sizes.pop()
