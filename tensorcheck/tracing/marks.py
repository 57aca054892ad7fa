"""Remembers which trail the NaN and Inf in each storage have. That covers views, and keeps no tensor alive."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tensorcheck.tracing.events import Kind, Trail
from tensorcheck.tracing.values import Values, View

_MOST_MARKS = 32  # For one storage, such as a cache that is filled row by row.


class _Mark(NamedTuple):
    view: View
    kind: Kind
    trail: Trail


class Marks:
    """A mark may be stale, so it is only asked about values that are there."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[Any, list[_Mark]] = WeakKeyDictionary()
        self.any_alive = self._marks.data.__len__  # type: ignore[attr-defined]  # Faster than len().

    def has(self, storage: Any) -> bool:
        return storage in self._marks

    def add(self, part: Values, kind: Kind, trail: Trail) -> None:
        view, storage = part.view(), part.storage()
        marks = [mark for mark in self._marks.get(storage, ()) if (mark.view, mark.kind) != (view, kind)]
        if len(marks) >= _MOST_MARKS:
            del marks[_MOST_MARKS // 2]
        self._marks[storage] = [*marks, _Mark(view, kind, trail)]

    def wipe(self, part: Values) -> None:
        """It has been overwritten with finite values."""
        if marks := self._marks.get(storage := part.storage()):
            view = part.view()
            marks[:] = [mark for mark in marks if mark.view != view]
            if not marks or part.fills_storage():
                del self._marks[storage]

    def forget_unread(self, storage: Any) -> None:
        """Other ranks are about to write to it, and no op will show that."""
        if marks := self._marks.get(storage):
            marks[:] = [mark for mark in marks if not mark.trail.is_unread]

    def trail_of(self, part: Values, kind: Kind, as_read: Values | None = None) -> Trail | None:
        """For the first such value. `as_read` is a copy of the tensor from before it was overwritten."""
        marks = [mark for mark in self._marks.get(part.storage(), ()) if mark.kind == kind]
        view = part.view()
        if not marks or marks[-1].view == view:
            return marks[-1].trail if marks else None
        found = (as_read or part).where(kind)
        offset = view.offset_of(part.first(found))
        return next((mark.trail for mark in reversed(marks) if mark.view.holds(offset)), None)

    def trails(self, part: Values) -> list[tuple[Kind, Trail]]:
        """Of a tensor whose earlier values are gone."""
        view = part.view()
        marks = self._marks.get(part.storage(), ())
        return [
            (mark.kind, mark.trail) for mark in marks if mark.view.holds(view.offset) or view.holds(mark.view.offset)
        ]
