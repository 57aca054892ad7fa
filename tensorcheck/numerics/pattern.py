"""Where marked values lie in a tensor, and the pattern that they form."""

import math
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import boxes, words
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array

Runs = list[tuple[int, int]]  # Sorted ranges of indices that do not touch.

MOST_RUNS = 4096


class Location(NamedTuple):
    first: Shape
    where: str  # Completes "3 NaN …".


def index_in(box: Box, position: int | np.integer[Any]) -> Shape:
    """The tensor's index of a position, counted in C order, within a block."""
    inside = np.unravel_index(position, boxes.shape_of(box))
    return tuple(int(at) + side.start for at, side in zip(inside, box, strict=True))


class Marks(NamedTuple):
    """How many values are marked, and where the first is."""

    total: int = 0
    first: Shape | None = None

    @staticmethod
    def of(mask: Array | None, box: Box) -> "Marks":
        if mask is None or not (total := int(np.count_nonzero(mask))):
            return Marks()
        return Marks(total, index_in(box, mask.argmax()) if mask.shape == boxes.shape_of(box) else boxes.origin(box))

    def merge(self, other: "Marks") -> "Marks":
        firsts = [marks.first for marks in (self, other) if marks.first is not None]
        return Marks(self.total + other.total, min(firsts, default=None))


class Pattern:
    """Collects, for each axis, the indices at which a value is marked."""

    def __init__(self, shape: Shape, total: int) -> None:
        self.shape, self.total = shape, total
        self.first: Shape | None = None
        self.runs: list[Runs] | None = [[] for _ in shape]  # None, once the values are known to be scattered.

    def needs(self, box: Box) -> bool:
        return self.runs is not None or self.first is None or boxes.origin(box) < self.first

    def add(self, marked: Array, box: Box) -> None:
        if not marked.any():
            return
        first = index_in(box, marked.argmax())
        self.first = min(first, self.first or first)
        if self.runs is None:
            return
        for axis, side in enumerate(box):
            hit = marked.any(axis=tuple(other for other in range(marked.ndim) if other != axis))
            edges = np.flatnonzero(np.diff(hit, prepend=False, append=False)) + side.start
            self.runs[axis] = _joined(
                self.runs[axis] + list(map(tuple, edges[: 4 * MOST_RUNS].reshape(-1, 2).tolist()))
            )
        if self._spanned() > max(8 * self.total, 1 << 20) or any(len(runs) > MOST_RUNS for runs in self.runs):
            self.runs = None

    def _spanned(self) -> int:
        return math.prod(map(_length, self.runs or []))

    def location(self) -> Location:
        assert self.first is not None
        if self.total == 1:
            return Location(self.first, f"at {words.index(self.first)}" if self.shape else "")
        return Location(self.first, f"{self._describe()}, first at {words.index(self.first)}")

    def _describe(self) -> str:
        if self.runs is None:
            return "scattered"
        partial = [axis for axis, runs in enumerate(self.runs) if _length(runs) < self.shape[axis]]
        if self._spanned() == self.total:
            if len(self.shape) == 2 and len(partial) == 1:
                return f"in all of {_lines(('row', 'column')[partial[0]], self.runs[partial[0]])}"
            if all(len(runs) <= 4 for runs in self.runs):
                return f"in all of [{', '.join(map(_slice, self.runs, self.shape))}]"
            if len(partial) == 1 and len(self.shape) > 2:
                return f"in all of axis {partial[0]}'s {_lines('position', self.runs[partial[0]])}"
        if len(self.shape) > 1 and 0 in partial and len(self.runs[0]) <= 3:
            return f"within {_lines('row', self.runs[0])}"
        return "scattered"


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for start, stop in sorted(runs):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _length(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def _lines(noun: str, runs: Runs) -> str:
    names = [str(start) if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in runs]
    if len(names) > 6:
        return f"{_length(runs):,} {noun}s ({', '.join(names[:5])}, …)"
    return f"{noun}{'s' * (_length(runs) > 1)} {words.listing(names)}"


def _slice(runs: Runs, length: int) -> str:
    if runs == [(0, length)]:
        return ":"
    names = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in runs]
    return names[0] if len(names) == 1 else "{" + ", ".join(names) + "}"
