"""Lays a report out for a person: the verdict, what went wrong, and then the command's own view."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from tensorcheck.core import words
from tensorcheck.core.findings import Fate
from tensorcheck.files.formats.common.rules import UNKNOWN_DATA
from tensorcheck.report import Report, problems
from tensorcheck.report.page import BLANK, UNFINISHED, Line, Page, Span, ViewOptions, dim, first, line, more
from tensorcheck.report.problems import Problem

RUN_FINDINGS_DIVISOR = 4  # A run shows a quarter of --top findings: the first are the cause, the rest its spread.
_VERDICTS = {
    "ok": Span("OK", "bold green"),
    "warning": Span("WARNING", "bold yellow"),
    "failed": Span("FAILED", "bold red"),
    "error": Span("ERROR", "bold red"),
}
_LABELS = {
    "error": Span("fail  ", "red"),
    "warning": Span("warn  ", "yellow"),
    "unreadable": Span("error ", "bold red"),
}


def headline(report: Report[Any]) -> str:
    """The words after the verdict: the command's summary, and what was not checked, accepted or warned of."""
    summary = report.view.summary(report) if report.view else ""
    unfinished = report.view.after_errors if report.view and summary else UNFINISHED
    parts = [part for part in (unfinished if report.errors else "", summary) if part]
    if unread := report.with_fate(Fate.NOT_READ) + report.with_fate(Fate.UNKNOWN):
        names = [item.tensor or os.path.basename(item.file or "") for item in unread]
        parts.append(f"{len(unread):,} not checked ({words.listing(names, most=2)})")
    if report.accepted:
        parts.append(f"{words.count(len(report.accepted), 'known finding')} accepted")
    if warnings := sum(each.severity == "warning" and each.rule is not UNKNOWN_DATA for each in report.findings):
        parts.append(words.count(warnings, "warning"))
    return "; ".join(parts)


def page_of(report: Report[Any], options: ViewOptions) -> Page:
    """The whole report, with a blank line between its sections."""
    view, verdict, finding_options = report.view, _VERDICTS[report.status], options
    coverage = view.coverage(report) if view else []
    if view and view.follows_a_run:
        findings = problems.of_findings(report.findings)
        finding_options = options._replace(top=math.ceil(options.top / RUN_FINDINGS_DIVISOR))
        verdict = _VERDICTS["warning"] if report.ok and report.findings else verdict
    else:
        findings = problems.of_findings(sorted(report.findings, key=lambda finding: finding.severity != "error"))
        findings = problems.merge_similar(findings) if options.top else findings
        findings = _without_known_file(findings, coverage)
    sections: list[Page] = [
        [line(verdict, "  ", headline(report)), *coverage],
        _problem_list(problems.of_errors(report.errors), "error", options)
        + _problem_list(findings, "finding", finding_options),
        view.details(report, options) if view else [],
        _accepted_line(report)
        + [dim(note) for note in first(report.notes, options)]
        + more(report.notes, "note", options),
    ]
    return [item for section in sections if section for item in (*section, BLANK)][:-1]


def _without_known_file(findings: list[Problem], coverage: Page) -> list[Problem]:
    """Leaves out the file of findings on tensors, if it is the same for all and the lines above them name it."""
    files = {each.file for each in findings}
    named = " ".join(span.text for item in coverage if isinstance(item, Line) for span in item.spans) + " "
    if len(files) != 1 or not re.search(f" {re.escape(files.pop() or '')},? ", named):
        return findings
    return [each._replace(file=None) if each.tensor else each for each in findings]


def _accepted_line(report: Report[Any]) -> Page:
    names = [f"{each.rule.name} in {each.tensor or each.file or 'all'}" for each in report.accepted or ()]
    return [dim(f"Accepted: {words.listing(list(dict.fromkeys(names)))}")] if names else []


def _problem_list(items: Sequence[Problem], noun: str, options: ViewOptions) -> Page:
    return [*(text for item in first(items, options) for text in _problem_lines(item)), *more(items, noun, options)]


def _problem_lines(problem: Problem) -> list[Line]:
    place = [Span(f"{problem.place}: ")] if problem.file else []
    place += [Span(problem.tensor, "bold"), Span(": ")] if problem.tensor else []
    # Only a traceback has further lines. Any other line break came from a file, and is escaped.
    may_be_traceback = problem.file is None and problem.level == "unreadable"
    message, *frames = problem.text.split("\n") if may_be_traceback else [problem.text]
    return [line(_LABELS[problem.level], *place, message), *(line(frame, indent=4, drawing=True) for frame in frames)]
