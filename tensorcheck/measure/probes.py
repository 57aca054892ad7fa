"""Probes: functions from a block and its box to a frozen result that can `merge`. Those of a tensor share a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.tensor import Tensor
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.plan import Job
from tensorcheck.numerics.histogram import Histogram, histogram
from tensorcheck.numerics.stats import Stats, measure


class Results(tuple[Any, ...]):
    """Those of several probes."""

    def merge(self, other: "Results") -> "Results":
        return Results(mine.merge(theirs) for mine, theirs in zip(self, other, strict=True))


class Measured(NamedTuple):
    stats: Stats = Stats()
    suspect: Box | None = None  # Holds every NaN and Inf.
    histogram: Histogram | None = None

    def merge(self, other: "Measured") -> "Measured":
        suspect = self.suspect
        if other.suspect is not None:
            suspect = boxes.hull(suspect or other.suspect, other.suspect)
        counts = other.histogram if self.histogram is None else self.histogram.merge(other.histogram or Histogram())
        return Measured(self.stats.merge(other.stats), suspect, counts)


@dataclass(slots=True)
class Measure:
    dtype: DType
    missing: Array | None
    detail: bool = False

    def __call__(self, block: Array, box: Box) -> Measured:
        stats = measure(block, self.dtype, self.missing)
        counts = histogram(block, self.dtype, self.missing) if self.detail else None
        return Measured(stats, box if stats.nonfinite else None, counts)


def survey(tensors: Sequence[Tensor], engine: Engine, *, detail: bool = False) -> list[Measured | Failure]:
    """Measures tensors as they are stored, in one pass."""
    jobs = [Job(tensor.source, Measure(tensor.dtype, tensor.missing, detail), tensor.nbytes) for tensor in tensors]
    nothing = Measured(histogram=Histogram() if detail else None)
    results = zip(tensors, engine.fold(jobs, "Scanning"), strict=True)
    return [_with_gaps(result or nothing, tensor) for tensor, result in results]


def _with_gaps(result: Measured | Failure, tensor: Tensor) -> Measured | Failure:
    """Adds the values that the format leaves out because they equal its fill value."""
    if not (tensor.gaps and tensor.gaps.are_values) or isinstance(result, Failure):
        return result
    fill, size = tensor.gaps.fill, tensor.gaps.size
    stats = measure(fill, tensor.dtype, tensor.missing).repeated(size)
    counts = Histogram(dict.fromkeys(histogram(fill, tensor.dtype, tensor.missing), size))
    return result.merge(Measured(stats, None, None if result.histogram is None else counts))
