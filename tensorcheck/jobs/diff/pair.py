"""Reads two tensors side by side, whatever their layouts."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.source import Extent, Fetcher, Source
from tensorcheck.core.tensor import Tensor


class Pair(Source):
    """The same box of two tensors."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b, self.shape = a.source, b.source, a.shape
        gaps = [
            tensor.gaps and (tensor.dtype, tensor.gaps.fill.tobytes(), list(tensor.source.blocks()))
            for tensor in (a, b)
        ]
        # Two tensors with the same gaps need not be compared there, unless the gaps hold NaN to be counted.
        self.sparse = bool(
            a.gaps and gaps[0] == gaps[1] and a.gaps.fill == a.gaps.fill and not (a.gaps.are_values and a.gaps.fill)
        )
        self.dense = bool(a.gaps) and not self.sparse

    @property
    def tile(self) -> Shape:
        return boxes.common_tile(self.a.tile, self.b.tile) if not self.sequential else self._leader.tile

    @property
    def _leader(self) -> Source:
        return self.b if self.b.sequential and not self.a.sequential else self.a

    @property
    def sequential(self) -> bool:
        return self.a.sequential or self.b.sequential

    def blocks(self) -> Iterable[Box]:
        own = self.sparse or (self._leader is self.a and not self.dense and self.tile == self.a.tile)
        return self.a.blocks() if own else super().blocks()

    def extent(self, box: Box) -> Extent | None:
        return self.a.extent(box)

    def read(self, box: Box, fetcher: Fetcher) -> Any:
        if (extent := self.b.extent(box)) and extent[0].remote:
            fetcher.spare.reach(self.b.extent(boxes.whole(self.shape)))
        return Blocks(self.a.read(box, fetcher), self.b.read(box, fetcher.spare))


class Blocks(NamedTuple):
    a: Any
    b: Any

    @property
    def nbytes(self) -> int:
        return int(self.a.nbytes + self.b.nbytes)
