"""The ways in which a converter may rearrange a tensor, and views of two tensors that undo them."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.decode import decode
from tensorcheck.core import boxes, words
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import FLOAT32, FLOAT64, Array, DType
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.formats.common.views import Mapped, Reshaped, Transposed, in_shape

# By the names in the report, what a tensor is in each.
LAYOUTS = {
    "transposed": "transposed",
    "reshaped": "reshaped",
    "rotary": "stored with rotary interleaving",
    "offset": "stored with an offset of one",
    "part": "fused or split",
    "padded": "padded with zeros on one side",
}


class Lines(NamedTuple):
    """A tensor that is reshaped to a matrix, and seen as a list of its rows (axis 0) or of its columns (axis 1)."""

    matrix: tuple[int, int]
    axis: int

    @property
    def length(self) -> int:
        return self.matrix[self.axis]

    @property
    def width(self) -> int:
        return self.matrix[1 - self.axis]


class Cut(NamedTuple):
    """Some consecutive lines of a tensor."""

    lines: Lines
    start: int
    stop: int

    @staticmethod
    def whole(lines: Lines) -> "Cut":
        return Cut(lines, 0, lines.length)

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_part(self) -> bool:
        return self.length < self.lines.length

    def __str__(self) -> str:
        noun = "values" if self.lines.width == 1 else ("rows", "columns")[self.lines.axis]
        return f"{noun} {self.start:,} to {self.stop - 1:,}"


class Layout(NamedTuple):
    """How a tensor of A holds one of B. By default, it has the same values in the same order."""

    cuts: tuple[Cut, Cut] | None = None  # Of A and of B. The smaller one is padded with zeros.
    head: int = 0  # The size of the heads whose halves A has interleaved. It is negative if B has.
    offset: int = 0  # A - B, for a norm that is stored plus one.
    axes: Shape | None = None  # B's axes in A's order, without those of length 1.

    @property
    def swaps_rows_and_columns(self) -> bool:
        return bool(self.cuts and self.cuts[0].lines.axis != self.cuts[1].lines.axis)

    def flipped(self) -> "Layout":
        """With A and B in each other's place."""
        axes = self.axes and tuple(np.argsort(self.axes).tolist())
        return Layout(self.cuts and (self.cuts[1], self.cuts[0]), -self.head, -self.offset, axes)

    def simplest(self) -> "Layout":
        """One form for the layouts that mean the same, as matching rows with rows and columns with columns do."""
        if not self.cuts or self.head or any(cut.is_part for cut in self.cuts):
            return self
        a, b = (cut.lines for cut in self.cuts)
        if a.axis == b.axis and a.matrix == b.matrix:
            return self._replace(cuts=None)
        return self._replace(cuts=(Cut.whole(Lines(a.matrix, 0)), Cut.whole(Lines(b.matrix, a.axis ^ b.axis))))

    def steps(self, a: Shape, b: Shape) -> list[str]:
        """What it does to tensors of these shapes, by the names in the report."""
        done = {"transposed": bool(self.axes), "reshaped": len(a) != len(b) if self.axes else a != b}
        done |= {"rotary": bool(self.head), "offset": bool(self.offset)}
        if self.cuts:
            of_a, of_b = self.cuts
            done["transposed"], done["reshaped"] = self.swaps_rows_and_columns, len(a) != len(b)
            done["part"] = of_a.is_part or of_b.is_part
            done["padded"] = (of_a.length, of_a.lines.width) != (of_b.length, of_b.lines.width)
        return [name for name, is_done in done.items() if is_done]

    def fits(self, a: Shape, b: Shape) -> bool:
        if self.cuts:
            sizes = [math.prod(cut.lines.matrix) for cut in self.cuts]
            return sizes == [math.prod(a), math.prod(b)]
        if self.axes:
            return len(squeezed(b)) == len(self.axes) and squeezed(a) == tuple(squeezed(b)[at] for at in self.axes)
        return math.prod(a) == math.prod(b)


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def rotary_order(length: int, head: int) -> Array:
    """For each line of A, its place in B. A has each head's lines in the order 0, half, 1, half + 1, and so on."""
    order = np.arange(length)
    if not head:
        return order
    shape = (-1, 2, head // 2) if head > 0 else (-1, -head // 2, 2)
    return order.reshape(shape).swapaxes(1, 2).reshape(-1)


def aligned(a: Tensor, b: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The two tensors in one shape, which keeps A's rows and columns where they are."""
    if layout.cuts:
        of_a, of_b = layout.cuts
        length, width = max(of_a.length, of_b.length), max(of_a.lines.width, of_b.lines.width)
        in_a, in_b = _cut_out(a.source, of_a, length, width, 0), _cut_out(b.source, of_b, length, width, layout.head)
        in_b = Transposed(in_b) if layout.swaps_rows_and_columns else in_b
        if width == 1:
            in_a, in_b = Reshaped(in_a, (length,)), Reshaped(in_b, (length,))
    else:
        in_b = Transposed(in_shape(b.source, squeezed(b.shape)), layout.axes) if layout.axes else b.source
        in_a, in_b = a.source, in_shape(in_b, a.shape)
    a, b = _with_source(a, in_a), _with_source(b, in_b)
    if not (a.dtype.inexact and b.dtype.inexact):  # Indices that are off by one are wrong.
        return a, b
    return _plus_one(a) if layout.offset < 0 else a, _plus_one(b) if layout.offset > 0 else b


def describe(layout: Layout, a: Shape, b: Shape) -> str:
    """As in "it is transposed, and padded with zeros"."""
    interleaved = "with" if layout.head > 0 else "without"
    texts = LAYOUTS | {
        "rotary": f"stored {interleaved} rotary interleaving, in heads of {abs(layout.head)}",
        "offset": f"stored {'plus' if layout.offset > 0 else 'minus'} one",
    }
    return words.listing([texts[step] for step in layout.steps(a, b)])


def _with_source(tensor: Tensor, source: Source) -> Tensor:
    return tensor if source is tensor.source else replace(tensor, source=source, gaps=None)


def _cut_out(source: Source, cut: Cut, length: int, width: int, head: int) -> Source:
    source, lines = in_shape(source, cut.lines.matrix), cut.lines
    if cut.is_part or head or length > cut.length:
        source = _Picked(source, lines.axis, cut.start, cut.length, length, head)
    return _Picked(source, 1 - lines.axis, 0, lines.width, width, 0) if width > lines.width else source


class _Picked(Source):
    """`count` rows or columns of a matrix, from `start` on and perhaps interleaved, followed by zeros."""

    def __init__(self, inner: Source, axis: int, start: int, count: int, length: int, head: int) -> None:
        self.inner, self.axis, self.start, self.count, self.head = inner, axis, start, count, head
        self.shape = (length, inner.shape[1]) if axis == 0 else (inner.shape[0], length)

    @property
    def tile(self) -> Shape:
        return tuple(map(min, self.inner.tile, self.shape))

    @property
    def sequential(self) -> bool:
        return self.inner.sequential

    @property
    def chunk_shape(self) -> Shape | None:
        return self.inner.chunk_shape

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        side = box[self.axis]
        wanted = np.arange(side.start, min(side.stop, self.count))
        if self.head:
            within = wanted % abs(self.head)
            wanted += rotary_order(abs(self.head), self.head)[within] - within
        first, last = (int(wanted.min()), int(wanted.max())) if wanted.size else (0, 0)
        hull = slice(self.start + first, self.start + last + 1)
        values: Array = self.inner.read((hull, box[1]) if self.axis == 0 else (box[0], hull), fetcher)
        if self.head or not wanted.size:
            values = values.take(wanted - first, self.axis)
        if values.shape == (shape := boxes.shape_of(box)):
            return values
        padded = np.zeros(shape, values.dtype)
        padded[boxes.whole(values.shape)] = values
        return padded


def _plus_one(tensor: Tensor) -> Tensor:
    wide = FLOAT64 if tensor.dtype is FLOAT64 else FLOAT32
    return replace(tensor, dtype=wide, source=Mapped(tensor.source, partial(_add_one, tensor.dtype, wide)), gaps=None)


def _add_one(dtype: DType, wide: DType, block: Array) -> Array:
    return np.asarray(decode(block, dtype) + 1, wide.storage)
