"""How values are read: a Store holds bytes, a Source cuts a tensor into blocks, and a Fetcher owns the read buffer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array

if TYPE_CHECKING:
    from tensorcheck.core.checksums import Checksum, Run
PAGE = 4096  # The size of a memory page, to which reads and buffers are aligned.


class Descriptor(Protocol):
    """An open file descriptor, which stays open while this object is referenced."""

    number: int


class Store(ABC):
    """Bytes that several threads can read at any offset. It can be pickled, for a worker to read them too."""

    path: str
    size: int
    read_ahead = boxes.BLOCK_BYTES  # How many bytes are worth reading in one request.
    alignment = 1
    sequential = False  # Whether seeking backward means reading from the start again, as in a compressed stream.
    remote = False

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer, or raises ReadError."""

    def read(self, offset: int, size: int) -> bytes:
        """Reads `size` bytes from `offset`, or fewer if the store ends first."""
        buffer = bytearray(max(0, min(size, self.size - offset)))
        if buffer:
            self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def descriptor(self) -> "Descriptor | None":
        """The open file, if the bytes are those of a local file, and otherwise None."""
        return None

    def prefetch(self, offsets: Iterable[int]) -> None:  # noqa: B027
        """A hint that small reads at these offsets will follow."""

    def forget(self) -> None:  # noqa: B027
        """Drops the bytes that were cached while the header was read."""

    def check_unchanged(self) -> None:  # noqa: B027
        """Raises ReadError if the bytes are no longer those that were opened."""


Extent = tuple[Store, int, int]  # A range of bytes: the store, the start and the stop.


class Fetcher:
    """One thread's read buffer. What it returns is valid until its next fetch."""

    def __init__(self, runs: "dict[Checksum, Run] | None" = None) -> None:
        self.runs = {} if runs is None else runs  # The CRCs computed so far. The engine removes them after each block.
        self._buffer: Array = np.empty(0, np.uint8)
        self._spare: Fetcher | None = None
        self.expect(None)

    def expect(self, extent: Extent | None) -> None:
        """Discards what was read, and allows reading ahead within `extent`."""
        self._expected = extent
        self._store: Store | None = None
        self._start = self._stop = 0
        self.decoded: tuple[Source, Box, Array] | None = None  # The last block of records, which their fields share.
        self.cursors: dict[Source, Any] = {}  # Where each source that streams has got to.
        self.spills: dict[Source, Source] = {}  # Temporary copies, for sources that are slow to read in another order.
        if self._spare:
            self._spare.expect(None)

    def reach(self, extent: Extent | None) -> None:
        """Allows reading ahead within `extent`. Unlike `expect`, it keeps what was read."""
        self._expected = extent

    @property
    def spare(self) -> "Fetcher":
        """A second buffer, for work that holds two blocks at once."""
        self._spare = self._spare or Fetcher(self.runs)
        return self._spare

    def fetch(self, store: Store, start: int, stop: int) -> Array:
        """A range of the store's bytes, as a view of the buffer."""
        if store is not self._store or start < self._start or stop > self._stop:
            self._fill(store, start, stop)
        return self._buffer[start - self._start : stop - self._start]

    def fetch_summing(self, checksum: "Checksum", start: int, stop: int) -> Array:
        """Like `fetch`, and also computes the CRC of the bytes while they are in the CPU cache."""
        if (run := self.runs.get(checksum)) is None:
            from tensorcheck.core.checksums import Run

            # A short header before the values is read with them, so that it needs no read of its own later.
            first = checksum.start if start - checksum.start <= PAGE else start
            run = Run(first, first)
        if not start - PAGE <= run.stop < stop:  # These bytes do not continue the run.
            return self.fetch(checksum.store, start, stop)
        first = min(start, run.stop)
        data = self.fetch(checksum.store, first, stop)
        self.runs[checksum] = run.extended(data[run.stop - first :], checksum.modulus)
        return data[start - first :]

    def lend(self, size: int) -> Array:
        """The buffer, for the caller to fill. Reusing it is faster than fresh memory, which the system must zero."""
        if size > len(self._buffer):
            # Some CPUs copy at a third of their speed unless source and destination are aligned alike.
            memory = np.empty(size + 2 * PAGE, np.uint8)
            self._buffer = memory[-memory.__array_interface__["data"][0] % PAGE :]
        self._store = self.decoded = None  # `decoded` may be a view of the buffer, which is about to be overwritten.
        return self._buffer[:size]

    def _fill(self, store: Store, start: int, stop: int) -> None:
        """Reads a range into the buffer. A small range is extended, if the bytes after it are expected."""
        if self._expected and self._expected[0] is store and 2 * (stop - start) <= store.read_ahead:
            stop = max(stop, min(start + store.read_ahead, self._expected[2]))
        start -= start % store.alignment
        store.read_into(start, self.lend(stop - start).data)
        self._store, self._start, self._stop = store, start, stop


class Source(ABC):
    """The values of one tensor. It can be pickled, and several threads can read it at once."""

    __slots__ = ("shape",)
    shape: Shape

    @property
    @abstractmethod
    def tile(self) -> Shape:
        """The shape of the blocks that are cheapest to read."""

    @abstractmethod
    def read(self, box: Box, fetcher: Fetcher) -> Any:
        """The values in any box, as an array of its shape, in the dtype's storage type and any memory order."""

    def blocks(self) -> Iterable[Box]:
        """Boxes that hold each stored value once, in the order in which they are best read."""
        return boxes.grid(boxes.whole(self.shape), self.tile)

    def extent(self, box: Box) -> Extent | None:
        """The bytes that hold a box, or None if that is unknown. It lets neighbouring boxes be fetched in one read."""
        return None

    def row_of(self, index: Shape) -> int | None:
        """For a column of a table, the row that holds a value."""
        return None

    @property
    def sequential(self) -> bool:
        """Whether one thread should read all blocks in turn."""
        return False

    @property
    def chunk_shape(self) -> Shape | None:
        """The shape of the source's compressed chunks, if it has any. Reading any part of one decompresses it all."""
        return None

    @property
    def records(self) -> "Source | None":
        """For a field of a record array, the source of the whole records, so that all fields share one read."""
        return None


class Derived(Source):
    """A source whose values are computed from those of `inner`, block by block."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.shape = inner, inner.shape

    @property
    def tile(self) -> Shape:
        return self.inner.tile

    def blocks(self) -> Iterable[Box]:
        return self.inner.blocks()

    def extent(self, box: Box) -> Extent | None:
        return self.inner.extent(box)

    @property
    def sequential(self) -> bool:
        return self.inner.sequential

    @property
    def chunk_shape(self) -> Shape | None:
        return self.inner.chunk_shape


class Retiled(Derived):
    """Another source, cut into blocks of a different shape. Its blocks also cover chunks that are not stored."""

    def __init__(self, inner: Source, tile: Shape) -> None:
        super().__init__(inner)
        self._tile = tile

    @property
    def tile(self) -> Shape:
        return self._tile

    def blocks(self) -> Iterable[Box]:
        return Source.blocks(self)

    def read(self, box: Box, fetcher: Fetcher) -> Any:
        return self.inner.read(box, fetcher)
