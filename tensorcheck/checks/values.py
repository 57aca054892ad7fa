"""The rules on NaN, Inf and values that are not there. They hold for every tensor."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from tensorcheck.checks.breach import Breach, error, warning
from tensorcheck.checks.policy import Policy
from tensorcheck.core import words
from tensorcheck.core.entries import TensorEntry
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor
from tensorcheck.measure.absences import Absences
from tensorcheck.measure.locate import mark_nonfinite
from tensorcheck.numerics.decode import NONFINITE_KINDS
from tensorcheck.numerics.pattern import Location, Marks
from tensorcheck.numerics.stats import Stats

LABELS = {"nan": "NaN", "+inf": "+Inf", "-inf": "-Inf"}

Occasion = Literal["stored", "check", "after", "scale", "result"]
_WORDINGS: dict[Occasion, str] = {
    "stored": "{found}",
    "check": "{step} found {found}",
    "after": "after {step} it holds {found}",
    "scale": "{step} cannot scale {found}",
    "result": "the result still holds {found}, from the input",
}


class Cause(NamedTuple):
    """The scale that gives a quantized tensor its NaN or Inf."""

    scale: str
    stats: Stats


class NonFinite(NamedTuple):
    """Some kinds of NaN and Inf in a tensor, and when they were met."""

    each: Selected
    stats: Stats
    kinds: tuple[str, ...]
    location: Location
    cause: Cause | None = None
    occasion: Occasion = "stored"
    step: str = ""


class Strays(NamedTuple):
    """NaN outside a fixed mask."""

    each: Selected
    marks: Marks


class Examined(NamedTuple):
    """All that is known of a tensor's values."""

    each: Selected
    tensor: Tensor  # As it is now, if a pipeline has changed it.
    stats: Stats
    entries: Sequence[TensorEntry]  # One for each of its names.
    found: NonFinite | None = None
    forbidden: NonFinite | None = None  # The part of `found` that the policy does not allow.
    strays: Strays | None = None
    absences: Absences = Absences()

    @property
    def suspicions(self) -> Sequence[object]:
        """What the rules of this module need to see. For most tensors that is nothing."""
        if not (self.found or self.each.tensor.gaps or self.stats.missing or self.tensor.is_scale):
            return ()
        return [part for part in (self.strays, self.forbidden, self) if part]

    @property
    def unwritten_as(self) -> str | None:
        """The kind of NaN or Inf that readers get for values that were never written."""
        stored = self.each.tensor
        if not (gaps := stored.unwritten) or not stored.dtype.inexact:
            return None
        return next((kind for kind in NONFINITE_KINDS if mark_nonfinite(stored.dtype, [kind], gaps.fill)), None)


def counted(stats: Stats, kinds: Collection[str] = NONFINITE_KINDS) -> str:
    """As in "3 NaN and 1 +Inf"."""
    return words.listing([f"{n:,} {LABELS[kind]}" for kind, n in stats.by_kind.items() if n and kind in kinds])


def nonfinite(bad: NonFinite, policy: Policy) -> Iterator[Breach]:
    total, size = bad.stats.count_of(bad.kinds), bad.each.tensor.size
    share = f"({words.percent(total, size)})" if 1 < total < size else ""
    found = " ".join(filter(None, (counted(bad.stats, bad.kinds), share, bad.location.where)))
    if bad.cause and bad.cause.stats.nonfinite:
        found += f", because its scale {bad.cause.scale} holds {counted(bad.cause.stats)}"
    elif bad.cause:
        low, high = words.number(bad.cause.stats.low), words.number(bad.cause.stats.high)
        found += f", because its scale {bad.cause.scale} is {low if low == high else f'from {low} to {high}'}"
    yield error(bad.each, _WORDINGS[bad.occasion].format(found=found, step=bad.step))


def outside_mask(strays: Strays, policy: Policy) -> Iterator[Breach]:
    total, first = strays.marks
    yield error(strays.each, f"{total:,} NaN outside the fixed mask, first at {words.index(first or ())}")


def only_fill(seen: Examined, policy: Policy) -> Iterator[Breach]:
    tensor, stats = seen.tensor, seen.stats
    if stats.finite or seen.forbidden or (tensor.role == "coordinate" and not tensor.shape):
        return
    if stats.missing:
        yield warning(seen.each, "every value is missing")
    elif policy.allow_fill and tensor.nan_is_fill and stats.nan:
        yield warning(seen.each, "it holds only NaN, its fill value")


def stops_early(seen: Examined, policy: Policy) -> Iterator[Breach]:
    if empty := seen.absences.last_steps:
        steps = seen.tensor.shape[seen.tensor.time_axis or 0]
        yield warning(seen.each, f"it stops after {steps - empty:,} of {steps:,} steps: the rest is missing")


def default_fill(seen: Examined, policy: Policy) -> Iterator[Breach]:
    total, first = seen.absences.default_fills
    if first is None:
        return
    per_step = seen.tensor.size // seen.tensor.shape[seen.tensor.time_axis or 0]
    if total > seen.absences.last_steps * per_step:  # Those at the end are told of already.
        fill = f"netCDF's default fill {words.number(seen.tensor.stored.default_fill, 6)}, which it does not declare"
        yield warning(seen.each, f"{words.count(total, 'value')} of {fill}, first at {words.index(first)}")


def zero_scale(seen: Examined, policy: Policy) -> Iterator[Breach]:
    if seen.tensor.is_scale and 0 < seen.stats.zeros == seen.tensor.size:
        yield warning(seen.each, "every scale is zero")


def unwritten(seen: Examined, policy: Policy) -> Iterator[Breach]:
    stored = seen.each.tensor
    if not (gaps := stored.unwritten):
        return
    message = f"{gaps.size:,} of {words.count(stored.size, 'value')} never written, first at {words.index(gaps.first)}"
    if (kind := seen.unwritten_as) and not policy.allow_fill and kind not in policy.allowed(seen.each):
        yield error(seen.each, f"{message}. Readers will get {LABELS[kind]} there")
    else:
        yield warning(seen.each, message)
