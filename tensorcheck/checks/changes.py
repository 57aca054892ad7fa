"""The rules on what a clip or a cast does to a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorcheck.checks.breach import Breach, error, warning
from tensorcheck.checks.policy import Policy
from tensorcheck.checks.values import counted
from tensorcheck.core import words
from tensorcheck.core.dtypes import DType
from tensorcheck.core.selection import Selected
from tensorcheck.core.wide import Number
from tensorcheck.numerics.pattern import Marks
from tensorcheck.numerics.stats import Stats

_FLUSHED_SHARE = 0.01  # Of a tensor's values, above which it is a warning.


class CastEffect(NamedTuple):
    each: Selected
    step: str
    target: DType
    overflow: str
    before: Stats
    beyond: Marks  # A preview counts them, and does not say where the first is.
    imaginary: Marks
    replaced: int = 0  # NaN and Inf that became finite.


class Flushed(NamedTuple):
    each: Selected
    step: str
    total: int


class Clamped(NamedTuple):
    each: Selected
    step: str
    infinities: int


class Uncoalesced(NamedTuple):
    each: Selected
    step: str


class BrokenRange(NamedTuple):
    each: Selected
    step: str
    low: Number
    high: Number


class BrokenNorm(NamedTuple):
    each: Selected | None
    step: str
    stored: float
    bound: float


def _first_at(marks: Marks) -> str:
    return "" if marks.first is None else f", first at {words.index(marks.first)}"


def overflow(cast: CastEffect, policy: Policy) -> Iterator[Breach]:
    total, before, target = cast.beyond.total, cast.before, cast.target
    if cast.overflow != "error":
        if total > cast.replaced:
            verb = "clamped" if cast.overflow == "saturate" else "overflowed"
            yield warning(cast.each, f"{cast.step} {verb} {words.count(total - cast.replaced, 'value')}")
    elif total:
        made = f"{words.count(total, 'value')} out of range"
        if target.layout.inf or target.layout.nan:
            made = f"{total:,} {'Inf' if target.layout.inf else 'NaN'}"
        held = [f"values up to {words.number(before.absmax)} in size"] if before.finite else []
        if before.nonfinite and not target.layout.inf:
            held.append(counted(before))
        limits = f"{words.number(target.lowest, 6)} to {words.number(target.largest, 6)}"
        what = f"{cast.step} would make {made} in {cast.each.tensor.name}{_first_at(cast.beyond)}"
        yield error(cast.each, f"{what}: it holds {' and '.join(held)}, and the range is {limits}")


def imaginary(cast: CastEffect, policy: Policy) -> Iterator[Breach]:
    if cast.imaginary.total:
        dropped = words.count(cast.imaginary.total, "imaginary part") + _first_at(cast.imaginary)
        if cast.overflow == "raw":
            yield warning(cast.each, f"{cast.step} dropped {dropped}")
        else:
            yield error(cast.each, f"{cast.step} would drop {dropped}")


def replaced_by_cast(cast: CastEffect, policy: Policy) -> Iterator[Breach]:
    if cast.replaced and not (cast.beyond.total and cast.overflow == "error"):
        yield warning(cast.each, f"{cast.step} replaced {cast.replaced:,} NaN or Inf with finite values")


def replaced_by_clip(clip: Clamped, policy: Policy) -> Iterator[Breach]:
    if clip.infinities:
        yield warning(clip.each, f"{clip.step} replaced {clip.infinities:,} Inf with a bound")


def flushed(lost: Flushed, policy: Policy) -> Iterator[Breach]:
    size = lost.each.tensor.size
    if lost.total > _FLUSHED_SHARE * size:
        values = f"{words.count(lost.total, 'value')} ({words.percent(lost.total, size)})"
        yield warning(lost.each, f"{lost.step} flushes {values} to zero")


def uncoalesced(sparse: Uncoalesced, policy: Policy) -> Iterator[Breach]:
    caveat = "but those at a repeated index add up. Coalesce it first"
    yield warning(sparse.each, f"{sparse.step} bounds its stored values, {caveat}")


def broken_range(broken: BrokenRange, policy: Policy) -> Iterator[Breach]:
    found = f"[{words.number(broken.low, 9)}, {words.number(broken.high, 9)}]"
    yield warning(broken.each, f"{broken.step} is broken by a later cast: values span {found}. Cast first")


def broken_norm(broken: BrokenNorm, policy: Policy) -> Iterator[Breach]:
    excess = f"the stored norm is {words.number(broken.stored, 9)}, over {words.number(broken.bound, 9)}"
    yield warning(broken.each, f"{broken.step} is broken by a later cast: {excess}. Cast first, and then clip")
