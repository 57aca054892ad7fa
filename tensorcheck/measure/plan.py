"""Groups blocks into tasks. The cuts depend only on the tensors, so results do not depend on who runs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

from tensorcheck.core.boxes import BLOCK_BYTES, Box
from tensorcheck.core.source import Extent, Source

TASK_BLOCKS = 4
TASK_BYTES = TASK_BLOCKS * BLOCK_BYTES
TASK_TENSORS = 1024
WORTH_SKIPPING = 1 << 15  # A smaller gap between two tensors is cheaper to read than to leave out.


class Job(NamedTuple):
    """`work` maps a block and its box to a result that has a `merge` method."""

    source: Source
    work: Callable[[Any, Box], Any]
    nbytes: int


Piece = tuple[int, Job, Box]  # With the job's position.


class Task(NamedTuple):
    pieces: Iterable[Piece]
    extent: Extent | None = None  # Bytes that may be fetched at once.


def plan(jobs: Sequence[Job]) -> Iterator[Task]:
    batch = _Batch()
    for records, group in groupby(enumerate(jobs), key=lambda item: item[1].source.records):
        if records:
            yield from batch.flush()
            yield from _cut(list(group))
            continue
        for position, job in group:
            blocks = list(islice(job.source.blocks(), 2))
            if len(blocks) == 2:
                yield from batch.flush()
                yield from _cut([(position, job)])
            elif blocks:
                extent = job.source.extent(blocks[0])
                if not batch.has_room(job, extent):
                    yield from batch.flush()
                batch.add((position, job, blocks[0]), extent)
    yield from batch.flush()


def _cut(fields: list[tuple[int, Job]]) -> Iterator[Task]:
    """The tasks of one large tensor, or of the fields of one array of records."""
    if fields[0][1].source.sequential:
        yield Task(_InTurn(fields))
        return
    remaining = iter(_InTurn(fields))
    while pieces := list(islice(remaining, TASK_BLOCKS * len(fields))):
        first, last = (job.source.extent(box) for _, job, box in (pieces[0], pieces[-1]))
        yield Task(pieces, first and last and (first[0], first[1], last[2]))


def _pieces(position: int, job: Job) -> Iterator[Piece]:
    return ((position, job, box) for box in job.source.blocks())


class _InTurn:
    """All pieces of some jobs, made as they are needed. Unlike a generator, it can be pickled."""

    def __init__(self, fields: list[tuple[int, Job]]) -> None:
        self.fields = fields

    def __iter__(self) -> Iterator[Piece]:
        streams = [_pieces(position, job) for position, job in self.fields if job.nbytes]
        return (piece for each in zip(*streams, strict=True) for piece in each)


class _Batch:
    """Small tensors that lie side by side."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.extent: Extent | None = None
        self.nbytes = 0

    def has_room(self, job: Job, extent: Extent | None) -> bool:
        if self.nbytes + job.nbytes > TASK_BYTES or len(self.pieces) >= TASK_TENSORS:
            return False
        if extent is None or self.extent is None:
            return extent is self.extent
        return extent[0] is self.extent[0] and 0 <= extent[1] - self.extent[2] <= WORTH_SKIPPING

    def add(self, piece: Piece, extent: Extent | None) -> None:
        self.pieces.append(piece)
        self.nbytes += piece[1].nbytes
        self.extent = extent and (extent[0], (self.extent or extent)[1], extent[2])

    def flush(self) -> Iterator[Task]:
        if self.pieces:
            yield Task(self.pieces, self.extent)
        self.pieces, self.extent, self.nbytes = [], None, 0
