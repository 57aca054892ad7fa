"""The pass that measures tensors, and the further one that finds where their bad values are."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.report import Entry, Report
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Tensor
from tensorcheck.jobs.inputs import Selected
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.plan import Job
from tensorcheck.numerics.decode import decode, nonfinite
from tensorcheck.numerics.pattern import Location, Pattern
from tensorcheck.numerics.stats import Stats, measure
from tensorcheck.storage.stores import CHANGED


@dataclass(slots=True)
class Measured:
    stats: Stats
    suspect: Box | None = None  # Holds every NaN and Inf.

    def merge(self, other: "Measured") -> "Measured":
        self.stats.merge(other.stats)
        if other.suspect is not None:
            self.suspect = boxes.hull(self.suspect or other.suspect, other.suspect)
        return self


def measure_block(dtype: DType, missing: Array | None, block: Array, box: Box) -> Measured:
    stats = measure(block, dtype, missing)
    return Measured(stats, box if stats.nonfinite else None)


def with_gaps(measured: Measured | None, tensor: Tensor) -> Measured:
    """Adds the values that the format leaves out because they equal its fill value."""
    measured = measured or Measured(Stats())
    if tensor.gaps and tensor.gaps.are_values:
        measured.stats.merge(measure(tensor.gaps.fill, tensor.dtype, tensor.missing).repeated(tensor.gaps.size))
    return measured


def measure_all(selected: Sequence[Selected], engine: Engine, report: Report) -> dict[Selected, Measured]:
    """Tensors that cannot be read are among the report's errors instead."""
    tensors = [each.tensor for each in selected]
    jobs = [Job(t.source, partial(measure_block, t.dtype, t.missing), t.nbytes) for t in tensors]
    results = dict(zip(selected, engine.fold(jobs, "Scanning"), strict=True))
    results.update(verify_checksums(selected, engine))
    report.errors += [each.problem(result.message) for each, result in results.items() if type(result) is Failure]
    return {each: with_gaps(result, each.tensor) for each, result in results.items() if type(result) is not Failure}


def verify_checksums(selected: Sequence[Selected], engine: Engine) -> dict[Selected, Failure]:
    checks = {each: each.tensor.verify for each in selected if each.tensor.verify}
    small = {each: check for each, check in checks.items() if each.tensor.nbytes < boxes.BLOCK_BYTES}
    large = {each: check for each, check in checks.items() if each not in small}
    outcomes = [*Engine(1).attempt(small.values()), *engine.attempt(large.values())]
    return {each: outcome for each, outcome in zip([*small, *large], outcomes, strict=True) if outcome}


def locate(source: Source, mark: Callable[[Array], Array], total: int, region: Box) -> Pattern:
    """Reads no more of the region than it takes to find the first marked value and the pattern."""
    pattern, fetcher = Pattern(source.shape, total), Fetcher()
    fetcher.expect(source.extent(region))
    for box in source.blocks():
        if pattern.needs(box) and boxes.overlap(box, region) is not None:
            pattern.add(mark(read_block(source, box, fetcher)), box)
    return pattern


def read_block(source: Source, box: Box, fetcher: Fetcher) -> Array:
    try:
        return source.read(box, fetcher)  # type: ignore[no-any-return]
    except Exception as error:  # Each format's library has errors of its own.
        raise ReadError(cause_of(error)) from error


def mark_nonfinite(dtype: DType, kinds: Collection[str], block: Array) -> Array:
    return nonfinite(decode(block, dtype), kinds)


def locate_nonfinite(tensor: Tensor, measured: Measured, kinds: Collection[str]) -> Location:
    total = sum(measured.stats.by_kind[kind] for kind in kinds)
    if total == tensor.size:
        return Location((0,) * len(tensor.shape), "everywhere" if total > 1 else "")
    mark = partial(mark_nonfinite, tensor.dtype, kinds)
    pattern = Pattern(tensor.shape, total)
    if measured.suspect is not None:
        pattern = locate(tensor.source, mark, total, measured.suspect)
    if tensor.gaps and tensor.gaps.are_values and mark(tensor.gaps.fill):
        first = min(tensor.gaps.first, pattern.first or tensor.gaps.first)
        return Location(first, f"from the fill value of absent chunks, first at {list(first)}")
    if pattern.first is None:
        raise ReadError(CHANGED)
    return pattern.location()


def entry_of(tensor: Tensor, dtype: DType, stats: Stats) -> Entry:
    """A tensor's JSON fields, which are also the names that conditions use."""
    low, high, absmax, mean, std, l2 = stats.summary()
    return {
        "name": tensor.name,
        "role": tensor.role,
        "dtype": dtype.name,
        "shape": list(tensor.shape),
        "elements": tensor.size,
        "nan": stats.nan,
        "posinf": stats.posinf,
        "neginf": stats.neginf,
        "missing": stats.missing,
        "unwritten": tensor.gaps.size if tensor.gaps and not tensor.gaps.are_values else 0,
        "zeros": stats.zeros,
        "subnormal": stats.subnormal,
        "min": low,
        "max": high,
        "absmax": absmax,
        "mean": mean,
        "std": std,
        "l2": l2,
        "first_nonfinite": None,
    }
