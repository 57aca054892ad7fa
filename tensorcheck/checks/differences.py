"""The rules on how a tensor differs from its reference."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck.checks.breach import Breach
from tensorcheck.checks.policy import Policy
from tensorcheck.core import words
from tensorcheck.core.report import Severity
from tensorcheck.core.selection import Selected

if TYPE_CHECKING:
    from tensorcheck.numerics.difference import Difference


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

    def breach(self, severity: Severity, message: str) -> Breach:
        return Breach(severity, message, self.a.file.path, self.name)


def extra(lone: Unpaired, policy: Policy) -> Iterator[Breach]:
    if not lone.is_reference:
        yield Breach("error", f"it is not in {lone.other_side}", lone.each.file.path, lone.name)


def missing(lone: Unpaired, policy: Policy) -> Iterator[Breach]:
    if lone.is_reference:
        yield Breach("error", f"it is not in {lone.other_side}", lone.each.file.path, lone.name)


def shape(pair: Compared, policy: Policy) -> Iterator[Breach]:
    a, b = pair.a.tensor.shape, pair.b.tensor.shape
    if a != b:
        yield pair.breach("error", f"the shape is {words.shape(a)}, but {words.shape(b)} in {pair.other_side}")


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


def unwritten(pair: Compared, policy: Policy) -> Iterator[Breach]:
    for each in (pair.a, pair.b):
        if pair.found and (gaps := each.tensor.gaps) and not gaps.are_values:
            message = f"{words.count(gaps.size, 'value')} never written, and compared as the fill value"
            yield Breach("warning", message, each.file.path, pair.name)
