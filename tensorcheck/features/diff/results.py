"""What diff reports."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorcheck.arrays.numerics.difference import Difference, Worst
from tensorcheck.core.wide import Norm
from tensorcheck.features.diff.compared import Compared
from tensorcheck.features.diff.rules import passing_tolerances


class WorstValue(NamedTuple):
    """The largest error, its index, and the two values there."""

    error: float
    index_: Sequence[int]
    a: Any
    b: Any


class Enough(NamedTuple):
    """An atol and an rtol, either of which would let the tensor pass. None if no tolerance would."""

    atol: float | None
    rtol: float | None


class Matched(NamedTuple):
    """The tensor of B that was found by its values, and the layouts in which A holds it."""

    name: str
    by: Sequence[str]


class DiffEntry(NamedTuple):
    name: str
    file: str
    dtypes: Sequence[str]
    shape: Sequence[int]
    elements: int
    different: int  # Values that are outside the tolerance, or NaN, Inf or missing on one side only.
    nonfinite: int  # NaN or Inf on one side only.
    max_absolute: WorstValue | None
    max_relative: WorstValue | None
    relative_l2: float
    cosine: float | None
    passes_with: Enough
    matched: Matched | None = None
    cause: str | None = None  # If it fails.


class DiffTotals(NamedTuple):
    tensors: int
    elements: int
    different: int
    share_compared: float  # Of the smaller side's values.
    relative_l2: float  # Of all compared floats together.
    bits_per_weight: Sequence[float | None]  # In A and in B.


class Diff(NamedTuple):
    a: str
    b: str
    totals: DiffTotals
    tensors: Sequence[DiffEntry]
    config: str | None = None


def relative_l2_of(pairs: Sequence[Compared]) -> float:
    """Integers, such as a count of steps, would swamp the weights. So they count only if there is nothing else."""
    floats = [pair for pair in pairs if pair.views[1].dtype.inexact and pair.views[1].role != "constant"] or pairs
    found = [pair.difference for pair in floats if pair.difference]
    return Norm.over(each.error for each in found).relative_to(Norm.over(each.reference for each in found))


def entry_of(pair: Compared) -> DiffEntry:
    """A pair of different shapes has no compared values, and an infinite error."""
    found = pair.difference or Difference(error=Norm(1))
    return DiffEntry(
        name=pair.name,
        file=pair.a.file.path,
        dtypes=[pair.a.tensor.dtype.name, pair.b.tensor.dtype.name],
        shape=pair.views[0].shape,
        elements=pair.views[0].size if pair.difference else 0,
        different=found.total,
        nonfinite=found.unmatched.total,
        max_absolute=_worst_value(found.absolute),
        max_relative=_worst_value(found.relative),
        relative_l2=found.relative_l2,
        cosine=found.cosine,
        passes_with=Enough(*passing_tolerances(found)) if pair.difference else Enough(None, None),
        matched=pair.layout and Matched(pair.name_in_b, pair.steps),
        cause=pair.cause and pair.cause.name,
    )


def _worst_value(worst: Worst) -> WorstValue | None:
    return None if worst.at is None else WorstValue(worst.error, worst.at, worst.a, worst.b)
