"""Decides whether a variable's declared gaps are a fixed mask, come and go, or spread as a blow-up does."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import ReadError
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.inspection.coordinates import describe_index
from tensorcheck.inspection.examine import JudgedGaps, MeasuredTensor
from tensorcheck.measure import Engine, Failure
from tensorcheck.measure.gaps import (
    Course,
    FollowGaps,
    GapHistory,
    cells_shape,
    history_of,
    index_at,
    is_newest_first,
    mask_at,
    reversed_history_of,
)

MAX_ABSENT_VALUES = 1 << 34  # A mostly unwritten variable may declare petabytes. Its gaps are then not followed.


def has_gaps(item: MeasuredTensor) -> bool:
    tensor, stats = item.tensor, item.measured.stats
    is_marked = stats.missing or (stats.nan and tensor.nan_is_fill) or tensor.unwritten
    return bool(tensor.may_have_gaps and is_marked and stats.finite) and can_be_followed(tensor)


def can_be_followed(tensor: Tensor) -> bool:
    return not (tensor.gaps and tensor.gaps.size > MAX_ABSENT_VALUES)


def judge_gaps(items: Sequence[MeasuredTensor], engine: Engine) -> dict[Selected, JudgedGaps | Failure]:
    """For tensors that have gaps."""
    histories = {item.tensor: item.measured.gaps for item in items if item.measured.gaps}
    unknown = [item.tensor for item in items if item.tensor not in histories and item.tensor.gap_axis is not None]
    found = engine.attempt(partial(history_of, each, FollowGaps.of(each, each.gap_axis)) for each in unknown)
    masks = _FixedMasks(histories | dict(zip(unknown, found, strict=True)))
    outcomes = engine.local().attempt((partial(_judge, item, masks) for item in items), tiny=True)
    return {item.selected: outcome for item, outcome in zip(items, outcomes, strict=True)}


class _FixedMasks:
    """The histories of a file's variables, and the masks of those whose gaps are fixed. They are read on demand."""

    def __init__(self, histories: dict[Tensor, GapHistory | Failure]) -> None:
        self._histories, self._mask_of = histories, cache(self._fixed_mask)

    def history(self, tensor: Tensor) -> GapHistory:
        found = self._histories.get(tensor) or history_of(tensor, FollowGaps.of(tensor, tensor.gap_axis))
        if isinstance(found, Failure):
            raise ReadError(found.message)
        return found

    def _fixed_mask(self, tensor: Tensor) -> Array | None:
        history = self.history(tensor)
        is_fixed = history.first_gap and history.course(tensor.shape[tensor.gap_axis or 0]) is Course.FIXED
        return mask_at(tensor, tensor.gap_axis, history.last_present) if is_fixed else None

    def _like(self, tensor: Tensor, file: TensorFile) -> Iterator[Tensor]:
        """Those that have been measured come first, since the others need a read."""
        for other in sorted(file.tensors, key=lambda each: each not in self._histories):
            is_in_time = other.gap_axis is not None and other.size and can_be_followed(other)
            if is_in_time and cells_shape(other, other.gap_axis) == cells_shape(tensor, tensor.gap_axis):
                yield other

    def has_mask_of(self, tensor: Tensor, step: int, file: TensorFile) -> bool:
        own = cache(partial(mask_at, tensor, tensor.gap_axis, step))
        masks = (mask for other in self._like(tensor, file) if (mask := self._mask_of(other)) is not None)
        return any(np.array_equal(mask, own()) for mask in masks)


def _judge(item: MeasuredTensor, masks: _FixedMasks) -> JudgedGaps:
    tensor, file, axis = item.tensor, item.selected.file, item.tensor.gap_axis
    has_nan = bool(tensor.nan_is_fill and item.measured.stats.nan)
    if axis is None:
        return JudgedGaps(is_mask=has_nan and masks.has_mask_of(tensor, 0, file))
    history = masks.history(tensor)
    course, first = history.course(tensor.shape[axis]), history.first_gap
    first_index = index_at(first, axis) if first and axis == 0 else None  # It is then the first in C order too.
    if course is Course.MOVING and history.first_present == history.last_present and has_nan:
        return JudgedGaps(is_mask=masks.has_mask_of(tensor, history.last_present, file))
    if is_reversed := course is not Course.FIXED and is_newest_first(tensor):
        history = reversed_history_of(tensor, axis)
        course = history.course(tensor.shape[axis])
    if course is Course.SPREADING and history.loses_cells and history.first_loss and not tensor.is_at_stations:
        step, cell = history.first_loss
        began = index_at((tensor.shape[axis] - 1 - step if is_reversed else step, cell), axis)
        return JudgedGaps(spread_from=describe_index(file, tensor, began), first=first_index)
    return JudgedGaps(is_mask=course is Course.FIXED, first=first_index)
