"""Sources that show another source's values in another shape or order, or through a function."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

import numpy as np

from tensorcheck.arrays.numerics.decode import flat
from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array
from tensorcheck.core.source import Derived, Extent, Fetcher, Source

Side = TypeVar("Side")


class Mapped(Derived):
    """Another source with a function applied to each block."""

    def __init__(self, inner: Source, function: Callable[[Array], Array]) -> None:
        super().__init__(inner)
        self.function = function

    @np.errstate(all="ignore")
    def read(self, box: Box, fetcher: Fetcher) -> Array:
        return self.function(self.inner.read(box, fetcher))


class Transposed(Derived):
    """Another source with its axes in another order. By default, the last two are swapped."""

    def __init__(self, inner: Source, order: Shape | None = None) -> None:
        rank = len(inner.shape)
        self.order = order or (*range(rank - 2), rank - 1, rank - 2)
        self.inner, self.shape = inner, self._outward(inner.shape)

    def _outward(self, sides: tuple[Side, ...]) -> tuple[Side, ...]:
        return tuple([sides[axis] for axis in self.order])

    def _inward(self, box: Box) -> Box:
        return tuple([box[self.order.index(axis)] for axis in range(len(box))])

    @property
    def tile(self) -> Shape:
        return self._outward(self.inner.tile)

    @property
    def chunk_shape(self) -> Shape | None:
        return self.inner.chunk_shape and self._outward(self.inner.chunk_shape)

    def blocks(self) -> Iterable[Box]:
        return map(self._outward, self.inner.blocks())

    def extent(self, box: Box) -> Extent | None:
        return self.inner.extent(self._inward(box))

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        return np.asarray(self.inner.read(self._inward(box), fetcher)).transpose(self.order)


class Reshaped(Source):
    """Another source in a different shape, with its values in the same C order."""

    def __init__(self, inner: Source, shape: Shape) -> None:
        self.inner, self.shape = inner, shape

    @cached_property
    def tile(self) -> Shape:
        return boxes.tile_of(self.shape, 1)

    @property
    def sequential(self) -> bool:
        return self.inner.sequential

    def _span(self, box: Box) -> tuple[int, int, Box]:
        """Finds a box of the inner source that holds all of this box's values, in one contiguous run.

        Returns the flat position of the first value within that inner box, the length of the run, and the inner box.
        """
        strides = boxes.c_strides(self.shape, 1)
        first = sum(side.start * stride for side, stride in zip(box, strides, strict=True))
        last = sum((side.stop - 1) * stride for side, stride in zip(box, strides, strict=True))
        outer, length, is_split = [], last - first + 1, False
        for size, stride in zip(self.inner.shape, boxes.c_strides(self.inner.shape, 1), strict=True):
            if is_split:
                outer.append(slice(0, size))
            else:
                outer.append(slice(first // stride, last // stride + 1))
                is_split = first // stride != last // stride
                first, last = first % stride, last % stride
        return first, length, tuple(outer)

    def extent(self, box: Box) -> Extent | None:
        return self.inner.extent(self._span(box)[2])

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        pieces, out = list(boxes.grid(box, self.tile)), None
        for piece in pieces:
            first, length, outer = self._span(piece)
            run = flat(self.inner.read(outer, fetcher))[first : first + length]
            values: Array = np.ndarray(
                boxes.shape_of(piece), run.dtype, run, 0, boxes.c_strides(self.shape, run.itemsize)
            )
            if len(pieces) == 1:
                return values
            out = np.empty(boxes.shape_of(box), run.dtype) if out is None else out
            out[boxes.within(piece, box)] = values
        return np.asarray(out)


def in_shape(source: Source, shape: Shape) -> Source:
    """A source that has the shape already keeps its own blocks."""
    return source if source.shape == shape else Reshaped(source, shape)
