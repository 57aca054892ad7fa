"""Remembers the trail of each NaN and Inf, by a small number for each value of an array. It keeps no array alive."""

import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorcheck.core.dtypes import Array
from tensorcheck.tracing.events import Trail
from tensorcheck.tracing.host.arrays import SCALARS
from tensorcheck.tracing.identity import ByIdentity

MOST_TRAILS = 255  # For one array, so that a label is one byte.
_FIRST_SWEEP = 1024  # Numbers that only we still hold are dropped once there are this many.
# Every literal of a program may be one of these very objects. But libraries also return `np.nan` for what is not
# defined, so that has a trail until the program next writes it as a literal.
_CONSTANTS = {id(each) for each in (np.nan, np.inf, math.nan, math.inf)}


class Labels(NamedTuple):
    """A label may be stale, so it is only asked about a value that is not finite."""

    codes: Array  # In the array's shape: 0, or a position in `trails` plus 1.
    trails: Sequence[Trail]

    def recoded(self, trails: list[Trail]) -> Array:
        """The codes for another list of trails, to which its own are added."""
        new = [0, *(_code_for(trail, trails) for trail in self.trails)]
        return self.codes if new == list(range(len(new))) else np.asarray(np.array(new, np.uint8)[self.codes])


class _Shadow(NamedTuple):
    """The labels of a block of memory, laid out as its values are. So every view of the values has a view of them."""

    codes: Array
    trails: list[Trail]
    start: int  # The address of the first value.
    itemsize: int


class LabelStore:
    def __init__(self) -> None:
        self._shadows = ByIdentity[_Shadow]()  # By the NumPy array that owns the memory.
        self._unchanging = ByIdentity[Labels]()  # JAX's arrays.
        # A number cannot be referred to weakly. It is kept, so that no other can get its id.
        self._numbers: dict[int, tuple[Any, Trail]] = {}
        self._next_sweep = _FIRST_SWEEP

    def get(self, holder: Any) -> Labels | None:
        if isinstance(holder, np.ndarray):
            shadow = self._shadows.get(_owner(holder))
            codes = _view(shadow, holder) if shadow else None
            return Labels(codes, shadow.trails) if shadow and codes is not None else None
        if isinstance(holder, SCALARS):
            known = self._numbers.get(id(holder))
            return Labels(np.ones((), np.uint8), [known[1]]) if known else None
        return self._unchanging.get(holder)

    def of_equal_array(self, values: Array) -> Labels | None:
        """The labels of a NumPy array that is bad in the same places. JAX keeps only a copy of what it closes over."""
        for owner in self._shadows:
            if owner.shape == values.shape and np.array_equal(np.isfinite(owner), np.isfinite(values)):
                return self.get(owner)
        return None

    def put(self, holder: Any, labels: Labels, index: Any = ...) -> None:
        """With `index`, as `holder[index] = values` has put them."""
        if isinstance(holder, np.ndarray):
            self._put_in_shadow(holder, labels, index)
        elif not isinstance(holder, SCALARS):
            self._unchanging[holder] = labels
        elif labels.codes and not is_constant_inf(holder):
            self._numbers[id(holder)] = holder, labels.trails[int(labels.codes) - 1]
            if len(self._numbers) >= self._next_sweep:
                self._sweep()

    def forget(self, number: Any) -> None:
        self._numbers.pop(id(number), None)

    def _put_in_shadow(self, array: Array, labels: Labels, index: Any) -> None:
        owner = _owner(array)
        if (shadow := self._shadows.get(owner)) is None:
            start, stop = byte_bounds(owner)
            shadow = _Shadow(np.zeros((stop - start) // owner.itemsize + 1, np.uint8), [], start, owner.itemsize)
            self._shadows[owner] = shadow
        if index is ... and array.size == owner.size:  # All labels are new, so the old trails can go.
            shadow = self._shadows[owner] = shadow._replace(trails=[])
        if (codes := _view(shadow, array)) is not None:
            codes[index] = labels.recoded(shadow.trails)

    def _sweep(self) -> None:
        held_by_us = 2  # The entry, and the argument of getrefcount.
        self._numbers = {
            key: each for key, each in list(self._numbers.items()) if sys.getrefcount(each[0]) > held_by_us
        }
        self._next_sweep = max(_FIRST_SWEEP, 2 * len(self._numbers))


def is_constant(number: Any) -> bool:
    return id(number) in _CONSTANTS


def is_constant_inf(number: Any) -> bool:
    return number is np.inf or number is math.inf


def shares_memory(a: Array, b: Array) -> bool:
    return _owner(a) is _owner(b)


def _owner(array: Array) -> Array:
    while True:
        base = array.base
        if type(base).__name__ == "DummyArray":  # That of as_strided and sliding_window_view.
            base = base.base  # type: ignore[union-attr]
        if not isinstance(base, np.ndarray):
            return array
        array = base


def _view(shadow: _Shadow, array: Array) -> Array | None:
    """None if the array sees the memory as values of a smaller type."""
    strides = [stride if length > 1 else 0 for stride, length in zip(array.strides, array.shape, strict=True)]
    if not array.size or any(stride % shadow.itemsize for stride in strides):
        return None
    offset = (array.__array_interface__["data"][0] - shadow.start) // shadow.itemsize
    try:
        return np.ndarray(
            array.shape, np.uint8, shadow.codes, offset, [stride // shadow.itemsize for stride in strides]
        )
    except ValueError:  # The array has been resized in place.
        return None


def same_origin(trail: Trail) -> Hashable:
    """Equal for trails of which one can stand for the others."""
    return trail.birth.identity, trail.birth.cause, trail.has_reached_gradient


def _code_for(trail: Trail, trails: list[Trail]) -> int:
    for position, known in enumerate(trails):
        if same_origin(known) == same_origin(trail):
            return position + 1
    if len(trails) < MOST_TRAILS:
        trails.append(trail)
    return len(trails)
