"""Probes: functions from a block and its box to a result that can `merge`. All probes of a tensor share one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.decode import decode
from tensorcheck.arrays.numerics.stats import Stats, measure
from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, index_in
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.tensor import Tensor
from tensorcheck.measure import Engine, Failure
from tensorcheck.measure.plan import Job

if TYPE_CHECKING:
    from tensorcheck.arrays.numerics.slices import Slices
    from tensorcheck.arrays.numerics.tally import Distribution
    from tensorcheck.measure.gaps import FollowGaps, GapHistory


class Depth(NamedTuple):
    """What a scan measures besides each tensor's overall statistics."""

    distribution: bool = False
    axes: Mapping[Tensor, int] = {}  # For each tensor that gets statistics per slice, the axis.
    counts_small: bool = False  # Whether each slice's zeros and subnormals are counted.


class Results(tuple[Any, ...]):
    """The results of several probes on the same blocks."""

    def merge(self, other: "Results") -> "Results":
        return Results(mine.merge(theirs) for mine, theirs in zip(self, other, strict=True))


class Measured(NamedTuple):
    """What a pass found out about one tensor."""

    stats: Stats = Stats()
    suspect: Box | None = None  # A box that contains every NaN and Inf, or None if the blocks had none.
    distribution: "Distribution | None" = None  # `distribution` and `slices` are added after the last merge.
    slices: "Slices | None" = None
    gaps: "GapHistory | None" = None

    def merge(self, other: "Measured") -> "Measured":
        suspect = self.suspect
        if other.suspect is not None:
            suspect = boxes.hull(suspect or other.suspect, other.suspect)
        gaps = self.gaps.merge(other.gaps) if self.gaps and other.gaps else None
        return Measured(self.stats.merge(other.stats), suspect, None, None, gaps)


@dataclass(slots=True)
class Measure:
    """The probe for a block's statistics."""

    dtype: DType
    missing: Array | None

    def __call__(self, block: Array, box: Box) -> Measured:
        stats = measure(block, self.dtype, self.missing)
        if stats.nonfinite == 1:  # Locating a lone NaN or Inf now saves reading the block again.
            index = index_in(box, np.isfinite(decode(block, self.dtype)).argmin())
            return Measured(stats, tuple([slice(at, at + 1) for at in index]))
        return Measured(stats, box if stats.nonfinite else None)


@dataclass(slots=True)
class MeasureWithGaps:
    """Follows the gaps in the same pass, which spares a compressed file a second one."""

    measure: Measure
    follow: "FollowGaps"

    def __call__(self, block: Array, box: Box) -> Measured:
        found = self.measure(block, box)
        has_gaps = found.stats.missing or (found.stats.nan and self.follow.nan_is_fill)
        return found._replace(gaps=self.follow.of_mask(self.follow.mask(block) if has_gaps else None, box))


def _probe_for(tensor: Tensor) -> Measure | MeasureWithGaps:
    probe = Measure(tensor.dtype, tensor.missing)
    if tensor.time_axis is None or tensor.gap_axis is None or tensor.gaps:
        return probe
    from tensorcheck.measure.gaps import FollowGaps

    return MeasureWithGaps(probe, FollowGaps.of(tensor, tensor.gap_axis))


def measure_tensors(tensors: Sequence[Tensor], engine: Engine) -> list[Measured | Failure]:
    """The statistics of each tensor, from one pass."""
    jobs = [Job(tensor.source, _probe_for(tensor), tensor.nbytes) for tensor in tensors]
    results = zip(tensors, engine.fold(jobs, "Scanning"), strict=True)
    return [
        result if type(result) is Failure else with_gaps(result or Measured(), tensor) for tensor, result in results
    ]


def with_gaps(result: Measured, tensor: Tensor) -> Measured:
    """The result, with the values added that the format does not store because they equal its fill value."""
    if not (tensor.gaps and tensor.gaps.are_values):
        return result
    return result.merge(Measured(measure(tensor.gaps.fill, tensor.dtype, tensor.missing).repeated(tensor.gaps.size)))
