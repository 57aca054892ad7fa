"""Remembers which trail the NaN and Inf in each storage have. That covers views, and keeps no tensor alive."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tensorcheck.core.trails import Kind, Trail
from tensorcheck.frameworks.pytorch import values

_MOST_MARKS = 32  # For one storage, such as a cache that is filled row by row.


class _View(NamedTuple):
    """Where a tensor lies in its storage, in bytes."""

    offset: int
    axes: tuple[tuple[int, int], ...]  # Stride and length.

    @staticmethod
    def of(part: Any) -> "_View":
        width = part.element_size()
        axes = tuple((stride * width, length) for stride, length in zip(part.stride(), part.shape, strict=True))
        return _View(part.storage_offset() * width, axes)

    def offset_of(self, index: tuple[int, ...]) -> int:
        return self.offset + sum(position * stride for position, (stride, _) in zip(index, self.axes, strict=True))

    def holds(self, offset: int) -> bool:
        rest = offset - self.offset
        for stride, length in sorted(self.axes, reverse=True):
            if stride and rest > 0:
                rest -= min(rest // stride, length - 1) * stride
        return rest == 0


class _Mark(NamedTuple):
    view: _View
    kind: Kind
    trail: Trail


class Marks:
    """A mark may be stale, so it is only asked about values that are there."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[Any, list[_Mark]] = WeakKeyDictionary()
        self.any_alive = self._marks.data.__len__  # type: ignore[attr-defined]  # Faster than len().

    def may_hold(self, tensor: Any) -> bool:
        try:
            return values.is_dispatching(type(tensor)) or tensor.untyped_storage() in self._marks
        except (RuntimeError, ValueError):  # It has no storage of its own.
            return True

    def add(self, part: Any, kind: Kind, trail: Trail) -> None:
        view, storage = _View.of(part), part.untyped_storage()
        marks = [mark for mark in self._marks.get(storage, ()) if (mark.view, mark.kind) != (view, kind)]
        if len(marks) >= _MOST_MARKS:
            del marks[_MOST_MARKS // 2]
        self._marks[storage] = [*marks, _Mark(view, kind, trail)]

    def wipe(self, part: Any) -> None:
        """It has been overwritten with finite values."""
        if marks := self._marks.get(storage := part.untyped_storage()):
            view = _View.of(part)
            marks[:] = [mark for mark in marks if mark.view != view]
            if not marks or part.nbytes == storage.nbytes():
                del self._marks[storage]

    def trail_of(self, part: Any, kind: Kind, seen: Any = None) -> Trail | None:
        """For the first such value. `seen` is a copy of the tensor from before it was overwritten."""
        marks = [mark for mark in self._marks.get(part.untyped_storage(), ()) if mark.kind == kind]
        view = _View.of(part)
        if not marks or marks[-1].view == view:
            return marks[-1].trail if marks else None
        found = values.where(part if seen is None else seen, kind)
        offset = view.offset_of(values.first(found))
        return next((mark.trail for mark in reversed(marks) if mark.view.holds(offset)), None)

    def trails(self, part: Any) -> list[tuple[Kind, Trail]]:
        """Of a tensor whose earlier values are gone."""
        view = _View.of(part)
        marks = self._marks.get(part.untyped_storage(), ())
        return [
            (mark.kind, mark.trail) for mark in marks if mark.view.holds(view.offset) or view.holds(mark.view.offset)
        ]
