"""The result of every job, and what every renderer reads."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal, NamedTuple

SCHEMA = 1

Severity = Literal["error", "warning"]
Entry = dict[str, Any]


class Finding(NamedTuple):
    """Something wrong with the data."""

    rule: str
    severity: Severity
    file: str | None
    tensor: str | None
    message: str


class Problem(NamedTuple):
    """Something that could not be checked."""

    file: str | None
    tensor: str | None
    message: str


@dataclass(repr=False)
class Report:
    """What a check found. Use `ok` for the verdict and `to_dict()` for all the rest."""

    command: str
    body: Entry = field(default_factory=dict)  # The JSON fields that are the command's own.
    findings: list[Finding] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Literal["ok", "failed", "error"]:
        if self.errors:
            return "error"
        return "failed" if any(finding.severity == "error" for finding in self.findings) else "ok"

    @property
    def ok(self) -> bool:
        """Whether everything was checked and nothing failed."""
        return self.status == "ok"

    def to_dict(self) -> Entry:
        """The report as `--format json` prints it."""
        return {
            "schema": SCHEMA,
            "command": self.command,
            "status": self.status,
            **_strict(self.body),
            "findings": [_strict(finding._asdict()) for finding in self.findings],
            "errors": [_strict(problem._asdict()) for problem in self.errors],
            "notes": list(self.notes),
        }

    def __bool__(self) -> bool:
        return self.ok  # Or `assert scan(x)` could never fail.

    def __repr__(self) -> str:
        items: list[Problem | Finding] = [*self.errors, *self.findings]
        lines = [": ".join(filter(None, (item.file, item.tensor, item.message))) for item in items[:10]]
        return "\n  ".join([f"<Report of {self.command}: {self.status}", *lines]) + ">"


def make_strict(report: Report) -> None:
    report.findings[:] = [finding._replace(severity="error") for finding in report.findings]


def _strict(value: Any) -> Any:
    """A copy that is strict JSON, which has no NaN or Inf and whose readers stop at float64."""
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) in (int, str) else _strict(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return f"{value:e}" if kind is Decimal else str(value) if isinstance(value, str) else value
