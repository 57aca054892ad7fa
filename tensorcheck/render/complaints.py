"""A report's errors and findings as one list, which every output but JSON shows."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from tensorcheck.core.inventory import Item
from tensorcheck.core.report import Finding, Report


class Complaint(NamedTuple):
    level: Literal["unreadable", "error", "warning"]
    rule: str
    file: str | None
    tensor: str | None
    text: str


def of_errors(errors: Iterable[Item]) -> list[Complaint]:
    return [Complaint("unreadable", "unreadable", item.file, item.tensor, item.message) for item in errors]


def of_findings(findings: Iterable[Finding]) -> list[Complaint]:
    return [Complaint(each.severity, each.rule, each.file, each.tensor, each.text) for each in findings]


def of_report(report: Report[Any]) -> list[Complaint]:
    return of_errors(report.errors) + of_findings(report.findings)
