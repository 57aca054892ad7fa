"""Follows a tensor's gaps from one time step to the next. It keeps two steps' masks, at a bit for each cell."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.decode import decode, is_missing
from tensorcheck.core import boxes
from tensorcheck.core.axes import MAX_AXIS_LENGTH
from tensorcheck.core.boxes import Box, BoxKey, Shape
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.source import Fetcher, Retiled
from tensorcheck.core.tensor import Tensor
from tensorcheck.measure import read_block, read_blocks

MIN_FIXED_STEPS, MIN_SPREADING_STEPS = 2, 3

Event = tuple[int, Shape]  # A step, and a cell within it.


class Course(Enum):
    """What a tensor's gaps do over time."""

    FIXED = auto()
    MOVING = auto()  # They come and go, or there are too few steps to tell.
    SPREADING = auto()


class _Ends(NamedTuple):
    """The masks at the first and the last of some steps in a row."""

    start: int
    stop: int
    first: Array
    last: Array


def _earliest(*events: Event | None) -> Event | None:
    return min(filter(None, events), default=None)


@dataclass
class GapHistory:
    """`merge` takes later blocks, and changes it in place."""

    steps: int | None = None  # How many there will be, if that is known. Masks are dropped once all are seen.
    first_present: int | None = None  # The first and the last step that hold any value.
    last_present: int = -1
    last_gain: int = -1  # The last step at which some cell gets a value that it lacked.
    first_gap: Event | None = None
    first_loss: Event | None = None
    ends: dict[BoxKey, _Ends] = field(default_factory=dict)

    def merge(self, other: "GapHistory") -> "GapHistory":
        firsts = [each for each in (self.first_present, other.first_present) if each is not None]
        self.first_present, self.last_present = min(firsts, default=None), max(self.last_present, other.last_present)
        self.last_gain = max(self.last_gain, other.last_gain)
        self.first_gap = _earliest(self.first_gap, other.first_gap)
        self.first_loss = _earliest(self.first_loss, other.first_loss)
        for cells, later in other.ends.items():
            if earlier := self.ends.pop(cells, None):
                self._note_change(earlier.last, later.first, later.start, cells)
                later = _Ends(earlier.start, later.stop, earlier.first, later.last)
            if (later.start, later.stop) != (0, self.steps):
                self.ends[cells] = later
        return self

    def _note_change(self, before: Array, after: Array, step: int, cells: BoxKey) -> None:
        if (before & ~after).any():
            self.last_gain = max(self.last_gain, step)
        if (lost := after & ~before).any():
            cell = boxes.index_in(boxes.of_key(cells), np.unpackbits(lost.view(np.uint8)).argmax())
            self.first_loss = _earliest(self.first_loss, (step, cell))

    def course(self, steps: int) -> Course:
        """Wholly missing steps at the start do not count, nor as many at the end, as a rolling mean has both."""
        if self.first_present is None:
            return Course.MOVING
        if steps - 1 - self.last_present > self.first_present:
            return Course.SPREADING
        counted = self.last_present - self.first_present + 1
        if self.last_gain > self.first_present:
            return Course.MOVING
        if self.loses_cells:
            return Course.SPREADING if counted >= MIN_SPREADING_STEPS else Course.MOVING
        return Course.FIXED if counted >= MIN_FIXED_STEPS else Course.MOVING

    @property
    def loses_cells(self) -> bool:
        """Whether some cell loses its value while others keep theirs, and none regains one."""
        is_lost = self.first_loss is not None and self.first_loss[0] <= self.last_present
        return is_lost and self.last_gain <= (self.first_present or 0)

    def with_whole_steps(self, shape: Shape) -> "GapHistory":
        """With one mask for all cells, so that it can merge with the history of a file that has other chunks."""
        first, last = np.zeros(shape, bool), np.zeros(shape, bool)
        for cells, ends in self.ends.items():
            for whole, packed in (first, ends.first), (last, ends.last):
                part = boxes.part(whole, boxes.of_key(cells))
                part[...] = np.unpackbits(packed, count=part.size).reshape(part.shape)
        start, stop = next(iter(self.ends.values()))[:2]
        self.ends = {boxes.key_of(boxes.whole(shape)): _Ends(start, stop, np.packbits(first), np.packbits(last))}
        return self


@dataclass(slots=True)
class FollowGaps:
    """The probe. Without an axis, the whole tensor is one step. Steps are counted from `first_step`."""

    dtype: DType
    missing: Array | None
    nan_is_fill: bool
    axis: int | None
    steps: int | None = None
    first_step: int = 0

    @staticmethod
    def of(tensor: Tensor, axis: int | None) -> "FollowGaps":
        steps = 1 if axis is None else tensor.shape[axis]
        return FollowGaps(tensor.dtype, tensor.missing, tensor.nan_is_fill, axis, steps)

    def mask(self, block: Array) -> Array:
        if self.missing is None:
            return np.asarray(np.isnan(decode(block, self.dtype)))
        found = is_missing(block, self.missing)
        return np.asarray(found | np.isnan(decode(block, self.dtype)) if self.nan_is_fill else found)

    def __call__(self, block: Array, box: Box) -> GapHistory:
        return self.of_mask(self.mask(block), box)

    def of_mask(self, mask: Array | None, box: Box) -> GapHistory:
        """None stands for a block without gaps."""
        axis, side = self.axis or 0, slice(0, 1) if self.axis is None else box[self.axis]
        space = box if self.axis is None else box[:axis] + box[axis + 1 :]
        start, stop, found = self.first_step + side.start, self.first_step + side.stop, GapHistory(self.steps)
        if mask is None:
            found.first_present, found.last_present = start, stop - 1
            first = last = np.zeros(-(-boxes.size_of([space]) // 8), np.uint8)
        else:
            by_step = (mask[None] if self.axis is None else np.moveaxis(mask, axis, 0)).reshape(stop - start, -1)
            _summarise(found, by_step, start, space)
            first, last = np.packbits(by_step[0]), np.packbits(by_step[-1])
        if (start, stop) != (0, self.steps):
            found.ends[boxes.key_of(space)] = _Ends(start, stop, first, last)
        return found


def _summarise(found: GapHistory, mask: Array, start: int, space: Box) -> None:
    """`mask` has a row for each step."""

    def first_of(marked: Array, first_step: int) -> Event | None:
        step, cell = divmod(int(marked.argmax()), marked.shape[1])
        return (first_step + step, boxes.index_in(space, cell)) if marked[step, cell] else None

    if (present := np.flatnonzero(~mask.all(axis=1))).size:
        found.first_present, found.last_present = start + int(present[0]), start + int(present[-1])
    found.first_gap = first_of(mask, start)
    if len(mask) > 1 and not np.array_equal(mask[1:], mask[:-1]):
        found.first_loss = first_of(mask[1:] > mask[:-1], start + 1)
        if (gains := np.flatnonzero((mask[1:] < mask[:-1]).any(axis=1))).size:
            found.last_gain = start + 1 + int(gains[-1])


def history_of(tensor: Tensor, probe: FollowGaps) -> GapHistory:
    """Reads a tensor again. Chunks that are not stored are read too, as their fill."""
    source = Retiled(tensor.source, tensor.source.tile)
    found: Iterable[GapHistory] = (probe(block, box) for block, box in read_blocks(source))
    return reduce(GapHistory.merge, found, GapHistory(probe.steps))


def is_newest_first(tensor: Tensor) -> bool:
    """Whether its time axis runs backwards."""
    if (times := tensor.times) is None or len(times.shape) != 1 or not 1 < times.size <= MAX_AXIS_LENGTH:
        return False
    values = decode(read_block(times.source, boxes.whole(times.shape), Fetcher()), times.dtype)
    return bool((values[1:] < values[:-1]).all())


def reversed_history_of(tensor: Tensor, axis: int) -> GapHistory:
    """The history from the last index of the axis to the first. Its steps are counted in that order."""
    source, probe, fetcher = Retiled(tensor.source, tensor.source.tile), FollowGaps.of(tensor, axis), Fetcher()
    found, steps = GapHistory(probe.steps), tensor.shape[axis]
    for box in sorted(source.blocks(), key=lambda box: -box[axis].start):
        mirrored = (*box[:axis], slice(steps - box[axis].stop, steps - box[axis].start), *box[axis + 1 :])
        found.merge(probe(np.flip(read_block(source, box, fetcher), axis), mirrored))
    return found


def index_at(event: Event, axis: int | None) -> Shape:
    step, cell = event
    return cell if axis is None else (*cell[:axis], step, *cell[axis:])


def cells_shape(tensor: Tensor, axis: int | None) -> Shape:
    return tuple(length for at, length in enumerate(tensor.shape) if at != axis)


def mask_at(tensor: Tensor, axis: int | None, step: int) -> Array:
    """One step's mask, packed."""
    region, probe, fetcher = boxes.whole(tensor.shape), FollowGaps.of(tensor, axis), Fetcher()
    if axis is not None:
        region = (*region[:axis], slice(step, step + 1), *region[axis + 1 :])
    mask = np.empty(boxes.shape_of(region), bool)
    for box in boxes.grid(region, tensor.source.tile):
        mask[boxes.within(box, region)] = probe.mask(read_block(tensor.source, box, fetcher))
    return np.packbits(mask)
