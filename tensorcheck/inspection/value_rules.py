"""The rules on NaN, Inf, missing values and broken scales. They apply to every tensor, with no flag needed."""

from collections.abc import Collection, Iterator, Sequence

from tensorcheck.arrays.numerics.decode import NONFINITE_KINDS, is_missing
from tensorcheck.arrays.numerics.stats import Stats
from tensorcheck.core import words
from tensorcheck.core.findings import Finding, Kind, Rule
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.formats.common.rules import MISSING_TAIL, NONFINITE, STOPS_EARLY, UNWRITTEN
from tensorcheck.inspection.examine import Examined, NanOutsideMask, NonFinite, Stage
from tensorcheck.measure.absences import Absences
from tensorcheck.measure.locate import mark_nonfinite
from tensorcheck.measure.valid_range import OutOfRange, Outside
from tensorcheck.policy import Policy, check

LABELS = {"nan": "NaN", "+inf": "+Inf", "-inf": "-Inf"}

NAN_FILL_HINT = "NaN is its declared fill value: if these are gaps and not a blow-up, pass --allow-fill"
_NONFINITE_MESSAGES: dict[Stage, str] = {
    "stored": "{found}",
    "check": "{step} found {found}",
    "after": "after {step} it holds {found}",
    "scale": "{step} cannot scale {found}",
    "result": "the result holds {found}",
}


def counted(stats: Stats, kinds: Collection[str] = NONFINITE_KINDS) -> str:
    """The counts of these kinds in words, as in "3 NaN and 1 +Inf"."""
    return words.listing([f"{n:,} {LABELS[kind]}" for kind, n in stats.by_kind.items() if n and kind in kinds])


@check(NonFinite)
def nonfinite(bad: NonFinite, policy: Policy) -> Iterator[Finding]:
    total, size = bad.stats.count_of(bad.kinds), bad.selected.tensor.size
    share = f"({words.percent(total, size)})" if 1 < total < size else ""
    found = " ".join(filter(None, (counted(bad.stats, bad.kinds), share, bad.location.where)))
    if (scale := bad.bad_scale) and scale.stats.nonfinite:
        found += f", because its scale {scale.name} holds {counted(scale.stats)}"
    elif scale:
        low, high = words.number(scale.stats.low), words.number(scale.stats.high)
        found += f", because its scale {scale.name} is {low if low == high else f'from {low} to {high}'}"
    message, hint = _NONFINITE_MESSAGES[bad.stage].format(found=found, step=bad.step), ""
    if (row := bad.selected.tensor.source.row_of(bad.location.first)) is not None:
        message += f", in row {row}"
    if "nan" in bad.kinds and policy.has_fixed_mask(bad.selected) and bad.selected.tensor.shape[:1] <= (1,):
        hint = "It has only one step, which proves no fixed mask"
    elif bad.selected.tensor.nan_is_fill and "nan" in bad.kinds:
        hint = NAN_FILL_HINT
        if bad.selected.tensor.gap_axis is None and len(bad.selected.tensor.dimensions) > 1:
            hint += ". No dimension is known to be time. If one is, `timeline --axis NAME` tells a mask from a blow-up"
    elif bad.stage == "scale":
        hint = "Find the cause, or leave the tensor out with --exclude"
    elif bad.kinds == ("-inf",) and not scale:
        hint = "It may be a mask"
    # Under a fixed mask, `allow = "nan"` must not accept the finding, since the mask is the narrower exception.
    kinds = () if "nan" in bad.kinds and policy.has_fixed_mask(bad.selected) else bad.kinds
    can_go_on = bad.stage != "scale"  # A norm clip cannot compute its scale, whatever is allowed.
    yield bad.selected.finding(
        NONFINITE, message, hint=hint, kinds=kinds, positions=bad.positions, can_be_accepted=can_go_on
    )


@check(NanOutsideMask)
def nan_outside_mask(outside: NanOutsideMask, policy: Policy) -> Iterator[Finding]:
    message = f"{outside.marks.total:,} NaN outside the fixed mask, first at {words.index(outside.marks.first or ())}"
    yield outside.selected.finding(NONFINITE, message, positions=outside.positions)


ONLY_FILL = Rule("only-fill", Kind.GUESS, "Every value of a variable is missing")


@check(Examined)
def only_fill(seen: Examined, policy: Policy) -> Iterator[Finding]:
    tensor, stats = seen.tensor, seen.stats
    is_reported_otherwise = seen.forbidden or (seen.absences and seen.absences.is_default_fill_unwritten)
    if stats.finite or is_reported_otherwise or (tensor.role == "coordinate" and not tensor.shape):
        return
    if stats.missing or unwritten_reads_as_missing(seen.each.tensor):
        yield seen.each.finding(ONLY_FILL, "every value is missing")
    elif policy.allow_fill and tensor.nan_is_fill and stats.nan:
        yield seen.each.finding(ONLY_FILL, "it holds only NaN, its fill value")


@check(Examined)
def stops_early(seen: Examined, policy: Policy) -> Iterator[Finding]:
    """Missing last steps fail on an axis of dates, and are a warning on any other time axis."""
    tensor, absences = seen.tensor, seen.absences
    if absences and absences.last_steps and (tensor.has_true_time_axis or not absences.is_default_fill_unwritten):
        steps = tensor.shape[tensor.time_axis or 0]
        message = f"it stops after {steps - absences.last_steps:,} of {steps:,} steps: the rest is missing"
        if not tensor.has_true_time_axis:
            yield seen.each.finding(MISSING_TAIL, message)
        elif not seen.gaps.spread_from:
            yield seen.each.finding(STOPS_EARLY, message, wider_rule=SPREADING)


SPREADING = Rule(
    "spreading",
    Kind.FACT,
    "Over three time steps or more, cells lose their values and none regains one. It covers `stops-early` too",
)


@check(Examined)
def spreading(seen: Examined, policy: Policy) -> Iterator[Finding]:
    is_unwritten = seen.absences and seen.absences.is_default_fill_unwritten
    if seen.gaps.spread_from and not is_unwritten:
        yield seen.each.finding(SPREADING, spreading_message(seen.gaps.spread_from))


def spreading_message(began: str) -> str:
    return f"its gaps spread from {began} on, as in a blow-up: cells lose their values, and none regains one"


DEFAULT_FILL = Rule("default-fill", Kind.GUESS, "Scattered values hold netCDF's default fill, which is not declared")
ABSENT_CHUNKS = Rule(
    "absent-chunks",
    Kind.GUESS,
    "Chunks are absent from a Zarr array with no fill value, or from a packed one, where they read as `add_offset`",
)


def unwritten_message(tensor: Tensor, count: int, first: Sequence[int]) -> str:
    return f"{count:,} of {words.count(tensor.size, 'value')} never written, first at {words.index(first)}"


def unwritten_reads_as_missing(tensor: Tensor) -> bool:
    """Whether a tensor has values that were never written, and that read as its declared CF fill value."""
    gaps = tensor.gaps
    if not (gaps and gaps.is_loss and tensor.declares_fill):
        return False
    is_nan = tensor.nan_is_fill and mark_nonfinite(tensor.dtype, ["nan"], gaps.fill)
    return bool(is_nan or (tensor.missing is not None and is_missing(gaps.fill, tensor.missing)))


def _nonfinite_fill(stored: Tensor) -> str | None:
    """What readers get where nothing was written: "nan", "+inf" or "-inf", or None if it is finite."""
    if not (gaps := stored.unwritten) or not stored.dtype.inexact:
        return None
    return next((kind for kind in NONFINITE_KINDS if mark_nonfinite(stored.dtype, [kind], gaps.fill)), None)


@check(Examined)
def unwritten(seen: Examined, policy: Policy) -> Iterator[Finding]:
    tensor, kind = seen.each.tensor, _nonfinite_fill(seen.each.tensor)
    if (gaps := tensor.unwritten) and gaps.may_be_values:
        meaning = "add_offset" if tensor.packing else "zeros"
        message = f"{words.count(gaps.size, 'value')} in absent chunks, which readers treat as {meaning}"
        yield seen.each.finding(ABSENT_CHUNKS, message)
    if not (tensor.gaps and tensor.gaps.is_loss):
        return
    message = unwritten_message(tensor, tensor.gaps.size, tensor.gaps.first)
    message += f". Readers will get {LABELS[kind]} there" if kind else ""
    if not unwritten_reads_as_missing(tensor):
        yield seen.each.finding(UNWRITTEN, message)
    elif kind and kind not in policy.allowed(seen.each) and not (seen.gaps.is_mask or seen.gaps.spread_from):
        yield seen.each.finding(UNWRITTEN, message, hint="If these are gaps, pass --allow-fill")


@check(Examined)
def default_fill(seen: Examined, policy: Policy) -> Iterator[Finding]:
    """Reports values that equal the library's default fill, which usually means that they were never written."""
    tensor, absences = seen.tensor, seen.absences or Absences()
    total, first = absences.default_fills
    if first is None:
        return
    per_step = tensor.size // tensor.shape[tensor.time_axis or 0] if tensor.shape else 1
    if tensor.has_true_time_axis and total <= absences.last_steps * per_step:  # `stops_early` reports these values.
        return
    fill = f"netCDF's default fill {words.number(tensor.stored.default_fill, 6)}"
    if tensor.initial_fill is not None:
        fill = f"HDF5's fill value {words.number(tensor.initial_fill, 6)}"
    if absences.is_default_fill_unwritten:
        yield seen.each.finding(UNWRITTEN, f"{unwritten_message(tensor, total, first)}: they hold {fill}")
    elif seen.stats.finite:
        message = f"{words.count(total, 'value')} of {fill}, which it does not declare, first at {words.index(first)}"
        yield seen.each.finding(DEFAULT_FILL, message)


VALID_RANGE = Rule(
    "valid-range",
    Kind.FACT,
    "Several distinct floats lie further outside `valid_range` than the range is wide. xarray reads them as data",
)
NEAR_RANGE = Rule("near-range", Kind.GUESS, "Floats lie just outside `valid_range`, as a humidity of 100.2 does")


@check(Examined)
def outside_valid_range(seen: Examined, policy: Policy) -> Iterator[Finding]:
    """One repeated value outside the range is a marker for missing data, and is not reported."""
    far, near = seen.out_of_range or OutOfRange()
    if far.are_distinct:
        yield seen.each.finding(VALID_RANGE, outside_message(seen.each.tensor, far, "far"))
    elif near.are_distinct or near.marks.total == 1:
        yield seen.each.finding(NEAR_RANGE, outside_message(seen.each.tensor, near, "just"))


def outside_message(tensor: Tensor, outside: Outside, how_far: str) -> str:
    low, high = (words.number(limit) for limit in tensor.stored.valid_range or ())
    span = " to ".join(dict.fromkeys(words.number(value, 6) for value in (outside.low, outside.high)))
    count, first = words.count(outside.marks.total, "value"), words.index(outside.marks.first or ())
    return f"{count} ({span}) {how_far} outside its valid range of {low} to {high}, first at {first}"


ZERO_SCALE = Rule(
    "zero-scale", Kind.FACT, "Every scale of a quantized or packed tensor is zero, though its codes differ"
)
NEGATIVE_SCALE = Rule(
    "negative-scale", Kind.FACT, "Every scale of a quantized tensor is negative, which flips its signs"
)
SUSPECT_SCALE = Rule(
    "suspect-scale",
    Kind.GUESS,
    "The scales of activations, or of a layout that is not decoded, are all zero or negative",
)


@check(Examined)
def broken_scale(seen: Examined, policy: Policy) -> Iterator[Finding]:
    tensor, stats = seen.tensor, seen.stats
    if seen.zero_scale_hides_codes:
        subject = "every scale is" if tensor.is_scale else "its scale_factor is"
        yield seen.each.finding(ZERO_SCALE, f"{subject} zero, so that different codes all give the same value")
    elif tensor.is_scale and stats.finite and stats.high <= 0:
        if tensor.scaled_codes and stats.low < 0:
            message = f"every scale is negative, which flips the signs of {tensor.scaled_codes.name}"
            yield seen.each.finding(NEGATIVE_SCALE, message)
        elif not tensor.scaled_codes:
            yield seen.each.finding(SUSPECT_SCALE, f"every scale is {'negative' if stats.low < 0 else 'zero'}")


WIPED_SHARE = 0.5  # A tensor is wiped if the values that become zero held more than this share of its norm.


FLUSHED = Rule(
    "flushed",
    Kind.FACT,
    "A cast wipes a tensor: the values that become zero held over half of its norm. Likewise a norm clip whose result "
    "is too small for its type, and in a diff a rounding that loses over half of the norm",
)
