"""Takes the labels of NaN and Inf along when values are indexed, assigned or iterated over."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorcheck.tracing.backend import shielded
from tensorcheck.tracing.events import Cause, Where
from tensorcheck.tracing.host.arrays import Held, arrays_in, is_finite, is_integer, is_pandas, package_of, table_behind
from tensorcheck.tracing.host.blame import HostBlame, Operation
from tensorcheck.tracing.host.labels import Labels, shares_memory
from tensorcheck.tracing.host.routes import Route, anywhere
from tensorcheck.tracing.numpy.hooks import Hook
from tensorcheck.tracing.numpy.library import TABLES
from tensorcheck.tracing.numpy.routes import operands_in, route_in_tables
from tensorcheck.tracing.numpy.uses import Uses

_FILES_LIKE_ARRAYS = ("h5py", "zarr", "netCDF4")
_NO_LABELS = Labels(np.zeros((), np.uint8), [])


class Indexing:
    def __init__(self, blame: HostBlame, uses: Uses) -> None:
        self.tracer, self.blame, self._uses = blame.tracer, blame, uses

    def iterated(self, values: Any) -> Any:
        """Each number that comes out of an array is a new object, and needs its label."""
        is_series = (isinstance(values, np.ndarray) or is_pandas(values)) and values.ndim == 1
        held = next(arrays_in(values), None) if is_series else None
        labels = self.blame.store.get(held.holder) if held else None
        return self._labelling(values, labels) if labels and labels.codes.any() else values

    def _labelling(self, values: Any, labels: Labels) -> Iterator[Any]:
        for number, code in zip(values, labels.codes, strict=False):
            for held in arrays_in(number):
                self.blame.label(held.holder, Labels(np.asarray(code), labels.trails))
            yield number

    @shielded
    def before_writing(self, hook: Hook, target: Any) -> None:
        """Labels exactly the values that are bad now, so that an operation in place is blamed for no others."""
        for held in arrays_in(target):
            if not isinstance(held.holder, np.ndarray):
                continue
            if labels := self.blame.operand(held, self.blame.situation(hook.place, "operand")).labels:
                self.blame.label(held.holder, Labels(labels.codes * ~np.isfinite(held.values), list(labels.trails)))
            elif self.blame.store.get(held.holder):
                self.blame.label(held.holder, _NO_LABELS)

    @shielded
    def after_subscript(self, hook: Hook, source: Any, index: Any, result: Any) -> None:
        if isinstance(source, np.ndarray):
            is_view = isinstance(result, np.ndarray) and shares_memory(result, source)
            if not (is_view or source.dtype.names) and (labels := self.blame.store.get(source)):
                for held in self.blame.unexplained(result):
                    codes = np.asarray(labels.codes[index]).reshape(held.values.shape)
                    self.blame.label(held.holder, Labels(codes, labels.trails))
        elif package_of(source) in TABLES:
            table = table_behind(source)
            columns = [key for key in (index if type(index) is tuple else (index,)) if isinstance(key, str)]
            for held in self.blame.unexplained(result):
                column = columns[-1] if columns and not isinstance(held.holder, np.ndarray) else held.column
                route = route_in_tables([table], result, is_pointwise=False)
                self._copy_labels(hook, list(operands_in([table], column)), held, route)

    @shielded
    def after_assignment(self, hook: Hook, target: Any, index: Any, value: Any) -> None:
        if package_of(target) in _FILES_LIKE_ARRAYS or isinstance(target, np.memmap):
            self._uses.sight([value], Where.SAVED, package_of(target))
        elif is_integer(target):
            self._uses.sight([value], Where.INTEGER, target.dtype.name)
        elif isinstance(target, np.ndarray) and any(arrays_in(target)):
            labels = self._labels_of(hook, value)
            if labels.trails or self.blame.store.get(target):
                self.blame.label(np.asarray(target), labels, index)
        elif package_of(target) in TABLES and any(not is_finite(each.values) for each in arrays_in(value)):
            self._assign_to_table(hook, table_behind(target), index, value)

    def _labels_of(self, hook: Hook, value: Any) -> Labels:
        """For a value that is assigned. Unless it is a single array, its likeliest trail stands for all."""
        at = self.blame.situation(hook.place, "assignment")
        given = [self.blame.operand(held, at) for held in arrays_in(value)]
        is_one_array = len(given) == 1 and not isinstance(value, list | tuple) and package_of(value) not in TABLES
        if is_one_array and (labels := given[0].labels):
            return Labels(labels.codes, list(labels.trails))
        found = [each for operand in given for each in self.blame.found_in_operand(operand)]
        found = found or [each for each, _ in self._uses.found_in([value])]
        if not found:
            return _NO_LABELS
        return Labels(np.ones((), np.uint8), [max(found, key=lambda each: each.trail.priority).trail])

    def _assign_to_table(self, hook: Hook, table: Any, index: Any, value: Any) -> None:
        is_whole_column = isinstance(index, str)
        for held in arrays_in(table):
            if (is_whole_column and held.column != index) or is_finite(held.values):
                continue
            sources = list(operands_in([value], held.column))
            if is_whole_column:
                self._copy_labels(hook, sources, held, anywhere)
            else:
                self._copy_labels(hook, [*sources, held], held, anywhere, overwritten=held.holder)

    def _copy_labels(
        self, hook: Hook, sources: Sequence[Held], to: Held, route: Route, overwritten: Any = None
    ) -> None:
        at = self.blame.situation(hook.place, "subscript")
        operands = self.blame.operands(sources, at, overwritten)
        operation = Operation(at, at.op, operands, route, lambda kind: Cause.INPUT, extends=False)
        self.blame.label(to.holder, self.blame.explain(operation, to.values))
