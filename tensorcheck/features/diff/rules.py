"""The rules on how a tensor differs from its reference."""

import math
import posixpath
import re
import shlex
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorcheck.core import words
from tensorcheck.core.boxes import merged_ranges
from tensorcheck.core.clock import span_text
from tensorcheck.core.dtypes import Array
from tensorcheck.core.findings import Finding, Kind, Rule
from tensorcheck.core.packing import ENCODING_ATTRIBUTES
from tensorcheck.core.tensor import Labels, Tensor
from tensorcheck.features.diff.compared import Cause, Compared, Unpaired
from tensorcheck.features.diff.times import are_comparable
from tensorcheck.features.diff.units import are_same_unit
from tensorcheck.files.formats.common.rules import ATTRIBUTES, NONFINITE, OTHER_ATTRIBUTES, UNWRITTEN
from tensorcheck.inspection.policy_rules import SHAPE, UNUSED_RULE, undecoded
from tensorcheck.inspection.value_rules import (
    FLUSHED,
    VALID_RANGE,
    WIPED_SHARE,
    outside_message,
    unwritten_message,
    unwritten_reads_as_missing,
)
from tensorcheck.policy import DiffRule, Policy, check

if TYPE_CHECKING:
    from tensorcheck.arrays.numerics.difference import Difference
    from tensorcheck.arrays.numerics.lines import WrongLines


LOOSEST_SUGGESTION = 0.5  # A relative tolerance this large would let almost anything pass, so it is not suggested.
_TOKEN_ID = re.compile(r"token_ids?(\.\d+)?$|suppress_tokens|forced_decoder_ids")
MAX_LISTED_RUNS = 4
SUGGESTED_DIGITS = 2  # A suggested tolerance is rounded up to this many significant digits.
SUGGESTION_MARGIN = 1e-12  # Added first, so that the comparison's own rounding cannot fail the suggested tolerance.
# Names of one calendar. The proleptic one, which xarray writes, equals the standard one since 1582.
_CALENDAR_SYNONYMS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}


class ComparedLabels(NamedTuple):
    """The units, calendar, dimensions and attributes that two files give the same array or group."""

    file: str
    name: str
    a: Labels
    b: Labels
    other_side: str
    same_format: bool  # If so, a label that only one file has is a difference too.
    are_times: bool = False  # If so, their values have been compared whatever their units and calendars.

    def mismatch(self, rule: Rule, what: str, in_a: str | Array | None, in_b: str | Array | None) -> Finding:
        message = f"{what} is {_label_text(in_a)}, but {_label_text(in_b)} in {self.other_side}"
        return rule.finding(self.file, self.name or "/", message)


EXTRA = Rule("extra", Kind.FACT, "A tensor is only in A")
MISSING = Rule("missing", Kind.FACT, "A tensor is only in the reference")


@check(Unpaired)
def unpaired(tensor: Unpaired, policy: Policy) -> Iterator[Finding]:
    rule = MISSING if tensor.is_reference else EXTRA
    subject = f"{tensor.values:,} of its {tensor.selected.tensor.size:,} values are" if tensor.values else "it is"
    yield tensor.selected.finding(rule, f"{subject} not in {tensor.other_side}")._replace(tensor=tensor.name)


@check(DiffRule)
def unused_rule(rule: DiffRule, policy: Policy) -> Iterator[Finding]:
    yield UNUSED_RULE.finding(policy.source, None, f"{rule.label} matches no tensor")


SAME_NONFINITE = Rule(
    "same-nonfinite", Kind.GUESS, "Both sides have the same NaN or Inf. `scan` says whether it is a fault"
)


@check(Compared)
def nonfinite(pair: Compared, policy: Policy) -> Iterator[Finding]:
    if not pair.difference:
        return
    total, first = pair.difference.unmatched
    if first is not None:
        yield pair.finding(NONFINITE, f"{total:,} NaN or Inf on one side only, first at {words.index(first)}")
    if pair.difference.shared:
        hint = f"If it is a mask, pass --allow {shlex.quote(pair.name + ':nan')}, or :inf"
        yield pair.finding(SAME_NONFINITE, f"{pair.difference.shared:,} NaN or Inf, the same on both sides", hint=hint)


@check(Compared)
def absent_values(pair: Compared, policy: Policy) -> Iterator[Finding]:
    """Reports values that were never written, or are far outside the valid range. Both compare as equal fills."""
    for side, far in zip((pair.a, pair.b), pair.far_values, strict=True):
        tensor = side.tensor
        if pair.difference and tensor.gaps and tensor.gaps.is_loss and not unwritten_reads_as_missing(tensor):
            message = unwritten_message(tensor, tensor.gaps.size, tensor.gaps.first)
            yield pair.finding(UNWRITTEN, message)._replace(file=side.file.path)
        if far.are_distinct and pair.far_values[0] != pair.far_values[1]:
            yield pair.finding(VALID_RANGE, outside_message(tensor, far, "far"))._replace(file=side.file.path)


@check(Compared)
def shape(pair: Compared, policy: Policy) -> Iterator[Finding]:
    a, b = (view.shape for view in pair.views)
    if a != b:
        message = f"the shape is {words.shape(a)}, but {words.shape(b)} in {pair.other_side}"
        yield pair.finding(SHAPE, pair.explained(message))
    elif pair.row_lengths_differ:
        yield pair.finding(SHAPE, f"its rows have other lengths than in {pair.other_side}")


ENCODING = Rule("encoding", Kind.FACT, "The two sides store values that mean different things, as dense and sparse do")


@check(Compared)
def encoding(pair: Compared, policy: Policy) -> Iterator[Finding]:
    a, b = pair.a.tensor.encoding, pair.b.tensor.encoding
    if pair.difference and a != b:
        yield pair.finding(ENCODING, f"it is {a or 'plain'}, but in {pair.other_side} {b or 'plain'}")
    elif pair.difference and not are_comparable(*pair.views) and any(view.role == "date" for view in pair.views):
        in_a, in_b = map(_what_it_holds, pair.views)
        yield pair.finding(ENCODING, f"it holds {in_a}, but in {pair.other_side} {in_b}")
    if any(pair.tolerances) and (opaque := [each for each in (pair.a, pair.b) if each.tensor.is_opaque]):
        yield undecoded(opaque[0].file.path, pair.name, "a tolerance")


def _what_it_holds(tensor: Tensor) -> str:
    if not tensor.clock:
        return "plain numbers"
    return "time spans" if tensor.clock.epoch is None else f"dates of the {tensor.clock.calendar} calendar"


DIFFERENT = Rule("different", Kind.FACT, "Values differ by more than the tolerance")
RELATIVE_L2 = Rule("relative-l2", Kind.FACT, "A tensor's relative L2 error is over its limit")
WRONG_ROWS = Rule("wrong-rows", Kind.FACT, "A tensor is within its L2 limit, but a row or a column is plainly wrong")
MISPLACED = Rule(
    "misplaced",
    Kind.FACT,
    "A tensor is within its limit, but holds another's values, is used in another module, or has another layout than "
    "its family",
)


@check(Compared)
def different(pair: Compared, policy: Policy) -> Iterator[Finding]:
    if not (found := pair.difference):
        return
    if found.over.total:
        share = f"{found.over.total:,} of {words.count(pair.views[0].size, 'value')}"
        message = f"{share} different, by up to {words.number(found.absolute.error, 3)}"
        hint, by_flag = _tolerance_hint(pair, found), pair.flag_tolerances.is_per_element
        if are_comparable(*pair.views) and (clock := pair.views[1].clock):
            worst, hint = found.absolute, ""
            span = span_text(worst.error * float(clock.tick))
            message = f"{share} different, by up to {span}: {worst.a}, but {worst.b} in {pair.other_side}"
        yield pair.finding(DIFFERENT, pair.explained(message), hint=hint, is_asked_by_flag=by_flag)
    if (first := found.gaps.first) is not None:
        total = words.count(found.gaps.total, "value")
        yield pair.finding(DIFFERENT, f"{total} missing on one side only, first at {words.index(first)}")
    if pair.share_lost_to_rounding > WIPED_SHARE:
        coarser = max(pair.a.tensor.dtype, pair.b.tensor.dtype, key=lambda dtype: dtype.smallest)
        lost = words.percent(pair.share_lost_to_rounding, 1)
        yield pair.finding(FLUSHED, f"its values are too small for {coarser}: the error is {lost} of its norm")


@check(Compared)
def relative_l2(pair: Compared, policy: Policy) -> Iterator[Finding]:
    if not (found := pair.difference):
        return
    limit = pair.tolerances.max_rel_l2 or 0
    error, by_flag = words.percent(found.relative_l2, 1), pair.flag_tolerances.max_rel_l2 is not None
    if pair.exceeds_l2_limit:
        message = f"the relative L2 error is {error}, over the limit of {words.percent(limit, 1)}"
        yield pair.finding(RELATIVE_L2, pair.explained(message), is_asked_by_flag=by_flag)
    elif pair.wrong_lines and pair.has_wrong_lines:
        named = pair._replace(cause=Cause("wrong-rows", wrong_lines_text(pair.wrong_lines, pair)))
        message = (
            f"the error there is up to {words.percent(pair.wrong_lines.error, 1)}, and {error} in the whole tensor"
        )
        yield pair.finding(WRONG_ROWS, named.explained(message), is_asked_by_flag=by_flag)
    elif pair.cause and pair.cause.text and not (found.total or pair.share_lost_to_rounding > WIPED_SHARE):
        message = f"that is a fault at any limit (the relative L2 error is {error})"
        yield pair.finding(MISPLACED, pair.explained(message), is_asked_by_flag=by_flag)


def wrong_lines_text(lines: "WrongLines", pair: Compared) -> str:
    """As in "rows 3 to 5 and 9 are zero"."""
    rank, cut = len(pair.views[0].shape), pair.cut
    if len(lines.axes) > 1:
        noun, places = "row", [words.index(index) for index in lines.first]
    else:
        start = cut.start if cut and (cut.lines.axis,) == lines.axes else 0
        runs = merged_ranges((start + index, start + index + 1) for (index,) in lines.first)
        noun = {0: "row", rank - 1: "column"}.get(lines.axes[0], f"axis {lines.axes[0]}'s slice")
        places = [f"{first:,}" if stop == first + 1 else f"{first:,} to {stop - 1:,}" for first, stop in runs]
    state = "zero" if lines.are_zero else "wrong"
    if lines.total == 1:
        return f"{noun} {places[0]} is {state}"
    if len(places) > MAX_LISTED_RUNS or lines.total > len(lines.first):
        return f"{lines.total:,} of {lines.lines:,} {noun}s are {state}, first {places[0]}"
    return f"{noun}s {words.listing(places)} are {state}"


def _rounded_up(error: float) -> float | None:
    rounded = Context(prec=SUGGESTED_DIGITS, rounding=ROUND_CEILING).create_decimal(error * (1 + SUGGESTION_MARGIN))
    return float(rounded) if math.isfinite(error) else None


def passing_tolerances(found: "Difference") -> tuple[float | None, float | None]:
    """An atol and an rtol that would each pass. No tolerance passes a value that is NaN or missing on one side."""
    if found.unmatched.total or found.gaps.total:
        return None, None
    return _rounded_up(found.absolute.error), _rounded_up(found.relative.error)


def _tolerance_hint(pair: Compared, found: "Difference") -> str:
    """Up to two flags that would pass the pair, without those that would let almost anything pass."""
    if pair.cause and pair.cause.text and pair.cause.name != "scaled":
        return ""
    atol, rtol = passing_tolerances(found)
    rms = float(found.reference.value) / math.sqrt(pair.views[1].size)
    flags = []
    if atol and (atol < rms or not rms) and not (pair.a.tensor.is_quantized or pair.b.tensor.is_quantized):
        flags.append(f"--atol {atol:g}")
    if rtol and rtol < LOOSEST_SUGGESTION:
        flags.append(f"--rtol {rtol:g}")
    if atol and found.relative_l2 < LOOSEST_SUGGESTION:
        flags.append(f"--max-rel-l2 {_rounded_up(found.relative_l2):g}")
    return f"{' or '.join(flags[:2])} would pass" if flags else ""


def _label_text(value: str | Array | None) -> str:
    if value is None:
        return "absent"
    return f"'{value}'" if isinstance(value, str) else words.first_of(list(map(str, value[:4])), value.size)


def _are_equal_attributes(a: str | Array, b: str | Array) -> bool:
    """Compares floats in the narrower of their types, since JSON holds a float32 as a double."""
    if isinstance(a, str) or isinstance(b, str):
        return bool(a == b)
    if a.dtype.kind == b.dtype.kind == "f":
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            a, b = a.astype(narrower), b.astype(narrower)
    return np.array_equal(a, b, equal_nan=True)


def _calendar(labels: Labels) -> str:
    name = (labels.calendar or "standard").lower()
    return _CALENDAR_SYNONYMS.get(name, name)


@check(ComparedLabels)
def units_and_calendar(labels: ComparedLabels, policy: Policy) -> Iterator[Finding]:
    a, b = labels.a, labels.b
    if labels.are_times and (_calendar(a) == _calendar(b) or not (a.units and b.units)):
        return
    if a.units and b.units and not are_same_unit(a.units, b.units):
        yield labels.mismatch(ATTRIBUTES, "its unit", a.units, b.units)
    elif labels.same_format and bool(a.units) != bool(b.units):
        yield labels.mismatch(OTHER_ATTRIBUTES, "its unit", a.units, b.units)
    if _calendar(a) != _calendar(b):
        both_are_dates = (a.units and b.units) or (a.calendar and b.calendar)
        yield labels.mismatch(
            ATTRIBUTES if both_are_dates else OTHER_ATTRIBUTES, "its calendar", _calendar(a), _calendar(b)
        )


@check(ComparedLabels)
def dimensions_and_attributes(labels: ComparedLabels, policy: Policy) -> Iterator[Finding]:
    """A dimension that moved to another axis fails. Renamed dimensions and other attributes are warnings."""
    in_a, in_b = ([posixpath.basename(path) for path in side.dimensions] for side in (labels.a, labels.b))
    if in_a and in_b and in_a != in_b:
        has_moved = any(name and name in in_b and name != other for name, other in zip(in_a, in_b, strict=False))
        rule = ATTRIBUTES if has_moved else OTHER_ATTRIBUTES
        yield labels.mismatch(rule, "the order of its dimensions", ", ".join(in_a), ", ".join(in_b))
    for name in sorted({*labels.a.numbers, *labels.b.numbers} - ENCODING_ATTRIBUTES):
        a, b = labels.a.numbers.get(name), labels.b.numbers.get(name)
        differs = labels.same_format if a is None or b is None else not _are_equal_attributes(a, b)
        if differs:
            yield labels.mismatch(OTHER_ATTRIBUTES, f"its attribute {name}", a, b)


SETTING = Rule("setting", Kind.FACT, "A number in config.json, GGUF's metadata or a checkpoint differs")
OTHER_SETTING = Rule("other-setting", Kind.GUESS, "A setting that is a boolean or a token id differs")


class DifferentSetting(NamedTuple):
    file: str
    key: str
    a: float
    b: float
    other_side: str


@check(DifferentSetting)
def setting(found: DifferentSetting, policy: Policy) -> Iterator[Finding]:
    is_minor = bool in (type(found.a), type(found.b)) or _TOKEN_ID.search(found.key)
    message = f"the setting is {found.a!r}, but {found.b!r} in {found.other_side}"
    yield (OTHER_SETTING if is_minor else SETTING).finding(found.file, found.key, message)


ODD_LAYOUT = Rule(
    "odd-layout",
    Kind.GUESS,
    "With `--match values`, the queries are interleaved and the keys are not, or only some norms are stored plus one",
)


class Doubt(NamedTuple):
    pair: Compared
    message: str


@check(Doubt)
def odd_layout(doubt: Doubt, policy: Policy) -> Iterator[Finding]:
    yield doubt.pair.finding(ODD_LAYOUT, doubt.message)
