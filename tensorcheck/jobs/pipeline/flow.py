"""One tensor on its way through a pipeline: the changes made to it so far, and what is to be measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.errors import NumericsError
from tensorcheck.core.source import Derived, Fetcher, Retiled, Source
from tensorcheck.core.tensor import Tensor
from tensorcheck.formats.common.sinks import Sink
from tensorcheck.jobs.inputs import Selected
from tensorcheck.jobs.measure import Measured, measure_block
from tensorcheck.measure.plan import Job
from tensorcheck.numerics.decode import is_missing
from tensorcheck.numerics.pattern import Marks
from tensorcheck.numerics.stats import Stats

T = TypeVar("T")

Probe = Callable[[Array, Box], Any]  # Returns something with a `merge` method.
Change = Callable[[Array, Box], tuple[Array, Sequence[Array | None]]]  # Also marks values, for each to be counted.


class Results(list[Any]):
    def merge(self, other: "Results") -> "Results":
        return Results(mine.merge(theirs) for mine, theirs in zip(self, other, strict=True))


@dataclass
class Reading(Generic[T]):
    """A value that the next pass fills in. A tensor with no blocks keeps the first one."""

    value: T


class Stage(NamedTuple):
    work: Probe | Change
    changes: bool
    reading: Reading[Any] | None  # None, once a pass has filled it.


class Flow:
    def __init__(self, each: Selected) -> None:
        self.each, self.tensor, self.path, self.name = each, each.tensor, each.file.path, each.tensor.name
        self.dtype, self.missing = each.tensor.dtype, each.tensor.missing
        self.stages: list[Stage] = []
        self.tile: Shape | None = None  # Set by a change that needs blocks of one shape.
        self.recipe: list[object] = []  # Equal for tensors whose values change by the same rule.
        self.positional = False  # Whether a change depends on where a value is.
        self.stands_for: Callable[[Array, tuple[int, ...]], Array] | None = None  # A sparse tensor's summed values.
        self.dense_size: int | None = None
        self.excused: set[str] = set()  # Kinds of NaN or Inf that a step was asked to make.
        self._measured: Reading[Measured] | None = None

    @property
    def changes(self) -> list[Change]:
        return [stage.work for stage in self.stages if stage.changes]

    @property
    def waiting(self) -> bool:
        return any(stage.reading for stage in self.stages)

    def probe(self, work: Probe, empty: T) -> Reading[T]:
        reading = Reading(empty)
        self.stages.append(Stage(work, False, reading))
        return reading

    def measured(self) -> Reading[Measured]:
        """The statistics after the changes so far. Steps that ask at the same point share them."""
        if self._measured is None:
            self._measured = self.probe(partial(measure_block, self.dtype, self.missing), Measured(Stats()))
        return self._measured

    def change(
        self, rule: object, work: Change, dtype: DType | None = None, missing: Array | None = None
    ) -> Reading[Sequence[Marks]]:
        """`missing` has the fill values in the new type, if there is one."""
        if self.missing is not None:
            kept = self.missing if missing is None else missing
            work, self.missing = partial(_sparing_missing, work, self.missing, kept, self.name), kept
        reading: Reading[Sequence[Marks]] = Reading((Marks(), Marks()))
        self.recipe.append(rule)
        self.stages.append(Stage(work, True, reading))
        self.dtype, self._measured = dtype or self.dtype, None
        return reading

    def source(self, name: Tensor | None = None, wish: Shape | None = None) -> Source:
        """The stored values, in blocks that suit the changes, or else both the file and a writer's `wish`."""
        tensor = name or self.tensor
        tile = self.tile or (wish and boxes.common_tile(wish, tensor.source.tile)) or tensor.source.tile
        dense = tensor.gaps and tensor.gaps.are_values
        usual = tile == tensor.source.tile or (tensor.gaps and not self.tile)
        return tensor.source if usual and not dense else Retiled(tensor.source, tile)

    def snapshot(self) -> Tensor:
        """The tensor as it is after the changes so far."""
        changed = Changed(self.source(), self.changes)
        return Tensor(self.name, self.dtype, changed, nan_is_fill=self.tensor.nan_is_fill)

    def job(self, sink: Sink | None = None) -> Job:
        stages = [(stage.work, stage.changes, stage.reading is not None) for stage in self.stages]
        return Job(
            self.source(wish=sink.tile if sink else None), partial(_run_stages, stages, sink), self.tensor.nbytes
        )

    def receive(self, results: Results | None) -> None:
        readings = [stage.reading for stage in self.stages if stage.reading]
        for reading, result in zip(readings, results or (), strict=False):
            reading.value = result
        self.stages = [stage._replace(reading=None) for stage in self.stages if stage.changes]


def _run_stages(stages: list[tuple[Any, bool, bool]], sink: Sink | None, block: Array, box: Box) -> Results:
    results = Results()
    for work, changes, wanted in stages:
        if changes:
            block, masks = work(block, box)
            if wanted:
                results.append(Results(Marks.of(mask, box) for mask in masks))
        else:
            results.append(work(block, box))
    if sink:
        sink.write(box, block)
    return results


def copy_job(source: Source, changes: Sequence[Change], sink: Sink, nbytes: int) -> Job:
    return Job(source, partial(_run_stages, [(change, True, False) for change in changes], sink), nbytes)


def without_missing(block: Array, missing: Array | None) -> Array:
    return block if missing is None else np.where(is_missing(block, missing), block.dtype.type(0), block)


def _sparing_missing(
    change: Change, before: Array, after: Array, name: str, block: Array, box: Box
) -> tuple[Array, Sequence[Array | None]]:
    present = ~is_missing(block, before)
    result, masks = change(without_missing(block, before), box)
    if np.any(is_missing(result, after) & present):
        raise NumericsError(f"a value of {name} would become its fill value, and so be read as missing")
    for old, new in zip(before, after, strict=True):
        result = np.where(block == old, new, result)
    return result, [None if mask is None else mask & present for mask in masks]


class Changed(Derived):
    def __init__(self, inner: Source, changes: Sequence[Change]) -> None:
        super().__init__(inner)
        self.changes = changes

    def read(self, box: Box, fetcher: Fetcher) -> Any:
        block = self.inner.read(box, fetcher)
        for change in self.changes:
            block, _ = change(block, box)
        return block
