"""The results of gradcheck. The field names are the JSON keys."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Verdict = Literal["pass", "fail", "inconclusive"]
Method = Literal["jacobian", "columns", "diagonal", "projections", "reference"]
Mode = Literal["reverse", "forward"]

WORST_ENTRIES = 5  # A failed check lists this many of its wrong entries.


class LeftOut(NamedTuple):
    """A float input, parameter or output that was not checked."""

    name: str
    reason: str


class WrongEntry(NamedTuple):
    """An entry of the Jacobian: d output / d input."""

    input: str
    output: str
    analytic: float
    numeric: float
    error: float  # The numeric value's error bar.


class Check(NamedTuple):
    name: str
    dtype: str
    verdict: Verdict
    max_error: float
    resolution: float | None  # The smallest relative error that the check would have noticed.
    seed: int
    elements: int
    method: Method | None
    message: str | None
    cause: str | None
    unresolved: int = 0  # The number of input elements that were too noisy to judge.
    kinks: Sequence[str] = ()
    worst: Sequence[WrongEntry] = ()
    map: Sequence[str] = ()
    order: int = 1
    mode: Mode = "reverse"
    checked: Sequence[str] = ()
    left_out: Sequence[LeftOut] = ()
    notes: Sequence[str] = ()
    is_zero: bool = False  # Whether it passed with a Jacobian of zeros, in which no wrong factor can show.

    def failing(self, message: str, cause: str | None = None) -> "Check":
        return self._replace(verdict="fail", message=message, cause=cause)

    def inconclusive(self, message: str) -> "Check":
        return self._replace(verdict="inconclusive", message=message)

    def with_notes(self, *notes: str) -> "Check":
        return self._replace(notes=[*self.notes, *notes])


class OpEntry(NamedTuple):
    name: str
    example: str
    complex: bool


class Gradchecks(NamedTuple):
    checks: Sequence[Check]
    ops: Sequence[OpEntry] | None = None
