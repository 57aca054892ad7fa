"""A report's errors and findings in one common form, which every output but JSON shows."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from tensorcheck.core.findings import Finding, Item
from tensorcheck.report import Report

MIN_TENSORS_TO_MERGE = 4  # Fewer similar findings are short enough to list one by one.
_NUMBER = re.compile(r"\d+")


class Problem(NamedTuple):
    """An error, with the level "unreadable", or a finding, with its severity as the level."""

    level: Literal["unreadable", "error", "warning"]
    rule: str
    file: str | None
    tensor: str | None
    text: str
    line: int | None = None
    finding: Finding | None = None

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.place, self.tensor, self.text)))

    @property
    def place(self) -> str | None:
        return f"{self.file}:{self.line}" if self.line else self.file


def of_errors(errors: Iterable[Item]) -> list[Problem]:
    return [Problem("unreadable", "unreadable", item.file, item.tensor, item.text) for item in errors]


def of_findings(findings: Iterable[Finding]) -> list[Problem]:
    return [
        Problem(each.severity, each.rule.name, each.file, each.tensor, each.text(), each.line, each)
        for each in findings
    ]


def of_report(report: Report[Any]) -> list[Problem]:
    return of_errors(report.errors) + of_findings(report.findings)


def merge_similar(problems: Sequence[Problem]) -> list[Problem]:
    """Merges the findings of one rule on tensors whose names differ only in numbers, as in `layers.*.weight`."""
    families: dict[object, list[Problem]] = {}
    files = {file: _as_glob(file) for file in {problem.file for problem in problems}}
    for position, problem in enumerate(problems):
        kinds = tuple(problem.finding.kinds) if problem.finding else ()  # One flag must accept the whole family.
        key = problem.level, problem.rule, kinds, files[problem.file], _as_glob(problem.tensor)
        families.setdefault(key if problem.tensor else position, []).append(problem)
    shown = []
    for family in families.values():
        first, names = family[0], {problem.tensor for problem in family}
        if len(names) < MIN_TENSORS_TO_MERGE:
            shown += family
            continue
        file = first.file if len({problem.file for problem in family}) == 1 else _as_glob(first.file)
        text = f"{len(names):,} tensors, such as {first.tensor}: {_example_of(family)}"
        shown.append(first._replace(file=file, tensor=_as_glob(first.tensor), text=text))
    return shown if len(shown) < len(problems) else list(problems)


def _example_of(family: Sequence[Problem]) -> str:
    """The text of the first. Its advice is marked as its own, unless all have the same."""
    if not (first := family[0].finding):
        return family[0].text
    if first.hint and any(each.finding and each.finding.hint != first.hint for each in family):
        first = first._replace(hint=f"{first.hint} ({first.tensor} only)")
    return first.text(glob=_as_glob(first.tensor))


def _as_glob(name: str | None) -> str | None:
    """The name with a star in the place of each number."""
    return name and _NUMBER.sub("*", name)
