"""The rules on how a tensor differs from its reference."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorcheck.checks.breach import Breach
from tensorcheck.checks.policy import DiffRule, Policy
from tensorcheck.core import words
from tensorcheck.core.dtypes import Array
from tensorcheck.core.packing import ENCODING_ATTRIBUTES
from tensorcheck.core.report import Severity
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Labels

if TYPE_CHECKING:
    from tensorcheck.numerics.difference import Difference


# The proleptic calendar, which xarray writes, is the standard one since 1582.
_CALENDAR_SYNONYMS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}


class Unpaired(NamedTuple):
    name: str
    each: Selected
    is_reference: bool
    other_side: str


class Compared(NamedTuple):
    name: str
    a: Selected
    b: Selected
    other_side: str
    found: "Difference | None"  # None if their shapes differ.
    max_rel_l2: float | None = None

    @property
    def is_over_limit(self) -> bool:
        return bool(self.found and self.max_rel_l2 is not None and not self.found.relative_l2 <= self.max_rel_l2)

    @property
    def differs(self) -> bool:
        return bool(self.found and self.found.total) or self.is_over_limit or self.rows_differ

    @property
    def rows_differ(self) -> bool:
        return self.a.tensor.row_lengths != self.b.tensor.row_lengths

    def breach(self, severity: Severity, message: str) -> Breach:
        return Breach(severity, message, self.a.file.path, self.name)


class Labelled(NamedTuple):
    """What two files say about the same array or group."""

    file: str
    name: str
    a: Labels
    b: Labels
    other_side: str
    are_alike: bool  # Whether the files have one format, so that what only one says is a difference too.


def extra(lone: Unpaired, policy: Policy) -> Iterator[Breach]:
    if not lone.is_reference:
        yield Breach("error", f"it is not in {lone.other_side}", lone.each.file.path, lone.name)


def missing(lone: Unpaired, policy: Policy) -> Iterator[Breach]:
    if lone.is_reference:
        yield Breach("error", f"it is not in {lone.other_side}", lone.each.file.path, lone.name)


def unused(rule: DiffRule, policy: Policy) -> Iterator[Breach]:
    yield Breach("warning", f"{rule.label} matches no tensor", policy.source)


def shape(pair: Compared, policy: Policy) -> Iterator[Breach]:
    a, b = pair.a.tensor.shape, pair.b.tensor.shape
    if a != b:
        yield pair.breach("error", f"the shape is {words.shape(a)}, but {words.shape(b)} in {pair.other_side}")
    elif pair.rows_differ:
        yield pair.breach("error", f"its rows have other lengths than in {pair.other_side}")


def encoding(pair: Compared, policy: Policy) -> Iterator[Breach]:
    a, b = pair.a.tensor.encoding, pair.b.tensor.encoding
    if pair.found and a != b:
        yield pair.breach("error", f"it is {a or 'plain'}, but in {pair.other_side} {b or 'plain'}")


def nonfinite(pair: Compared, policy: Policy) -> Iterator[Breach]:
    if not pair.found:
        return
    total, first = pair.found.unmatched
    if first is not None:
        yield pair.breach("error", f"{total:,} NaN or Inf on one side only, first at {words.index(first)}")
    if pair.found.shared:
        yield pair.breach("warning", f"{pair.found.shared:,} NaN or Inf, the same on both sides")


def different(pair: Compared, policy: Policy) -> Iterator[Breach]:
    if pair.found and pair.found.over.total:
        share = f"{pair.found.over.total:,} of {words.count(pair.a.tensor.size, 'value')}"
        yield pair.breach("error", f"{share} different, by up to {words.number(pair.found.absolute.error, 3)}")
    if pair.found and (first := pair.found.gaps.first) is not None:
        total = words.count(pair.found.gaps.total, "value")
        yield pair.breach("error", f"{total} missing on one side only, first at {words.index(first)}")


def relative_l2(pair: Compared, policy: Policy) -> Iterator[Breach]:
    if pair.found and pair.is_over_limit:
        found, limit = words.number(pair.found.relative_l2, 4), words.number(pair.max_rel_l2, 4)
        yield pair.breach("error", f"the relative L2 error is {found}, over {limit}")


def _shown(value: str | Array | None) -> str:
    if value is None:
        return "absent"
    return f"'{value}'" if isinstance(value, str) else words.first_of(list(map(str, value[:4])), value.size)


def _is_same(a: str | Array, b: str | Array) -> bool:
    """JSON holds a float32 as a double, so numbers are compared in the narrower type."""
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


def labels(pair: Labelled, policy: Policy) -> Iterator[Breach]:
    said: list[tuple[str, str | Array | None, str | Array | None]] = [("its unit", pair.a.units, pair.b.units)]
    said.append(("its calendar", _calendar(pair.a), _calendar(pair.b)))
    if pair.a.dimensions and pair.b.dimensions:
        said.append(("the order of its dimensions", ", ".join(pair.a.dimensions), ", ".join(pair.b.dimensions)))
    for name in sorted({*pair.a.numbers, *pair.b.numbers} - ENCODING_ATTRIBUTES):
        said.append((f"its attribute {name}", pair.a.numbers.get(name), pair.b.numbers.get(name)))
    for what, a, b in said:
        if a is None or b is None:  # noqa: SIM108
            differs = pair.are_alike and a is not b
        else:
            differs = not _is_same(a, b)
        if differs:
            message = f"{what} is {_shown(a)}, but {_shown(b)} in {pair.other_side}"
            yield Breach("warning", message, pair.file, pair.name or "/")


def unwritten(pair: Compared, policy: Policy) -> Iterator[Breach]:
    for each in (pair.a, pair.b):
        if pair.found and (gaps := each.tensor.unwritten):
            message = f"{words.count(gaps.size, 'value')} never written, and compared as the fill value"
            yield Breach("warning", message, each.file.path, pair.name)
