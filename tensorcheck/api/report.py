"""The report as the Python functions return it."""

from typing import Any

from tensorcheck.core import report
from tensorcheck.render import complaints
from tensorcheck.render.json import document

_LINES_SHOWN = 10


class Report(report.Report[Any]):
    """What a check found. Use `ok` for the verdict and `to_dict()` for all the rest."""

    def to_dict(self) -> dict[str, Any]:
        """The report as `--format json` prints it."""
        return document(self)

    def __bool__(self) -> bool:
        return self.ok  # Or `assert scan(x)` could never fail.

    def __repr__(self) -> str:
        shown = complaints.of_report(self)[:_LINES_SHOWN]
        lines = [": ".join(filter(None, (each.place, each.tensor, each.text))) for each in shown]
        return "\n  ".join([f"<Report of {self.command}: {self.status}", *lines]) + ">"


def public(inner: report.Report[Any]) -> Report:
    return Report(inner.command, inner.body, inner.inventory, inner.findings, inner.notes)
