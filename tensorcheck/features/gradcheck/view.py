"""How gradient checks are shown."""

from collections import Counter
from collections.abc import Sequence

from tensorcheck.core import words
from tensorcheck.features.gradcheck.results import Check, Gradchecks
from tensorcheck.report import Report
from tensorcheck.report.page import BLANK, Column, Page, Span, Table, View, ViewOptions, dim, first, line, row

_STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}
_MAX_NAMES = 40  # A list of inputs and parameters is cut off after this many.
_SUMMARIES = {"pass": "the gradient is right", "fail": "the gradient is wrong", "inconclusive": "inconclusive"}


def summary(report: Report[Gradchecks]) -> str:
    body = report.body
    if body.ops is not None:
        return words.count(len(body.ops), "op")
    if body.checks and all(check.verdict == "pass" and check.is_zero for check in body.checks):
        return "the gradient is rightly zero at these inputs, so a wrong factor could not show. Try other inputs"
    if len(body.checks) == 1:
        return _SUMMARIES[body.checks[0].verdict]
    verdicts = Counter[str](check.verdict for check in body.checks)
    return ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in _STYLES if verdicts[verdict])


def coverage(report: Report[Gradchecks]) -> Page:
    checks = report.body.checks
    if not checks:
        return []
    if len(checks) > 1:
        is_sweep = len({check.dtype for check in checks}) == 1 and len({tuple(c.checked) for c in checks}) == 1
        return [
            dim(f"Each cell shows the verdict and the largest absolute error. Seed {checks[0].seed}"),
            *(_checked_and_left_out(checks[0]) if is_sweep else []),
        ]
    (check,) = checks
    resolution = "" if check.resolution is None else f", resolution {check.resolution:.1g} (relative)"
    method = f", method: {check.method}" if check.method else ""
    return [
        dim(f"{check.name} in {check.dtype}, {words.count(check.elements, 'input element')}, seed {check.seed}"),
        dim(f"max_error {words.number(check.max_error, 2)}{resolution}{method}"),
        *_checked_and_left_out(check),
    ]


def _checked_and_left_out(check: Check) -> Page:
    mode, order = ", in forward mode" if check.mode == "forward" else "", ", to order 2" if check.order == 2 else ""
    page: Page = [dim(f"Checked{mode}{order}: {words.listing(check.checked, _MAX_NAMES)}")]
    for reason in dict.fromkeys(each.reason for each in check.left_out):
        names = [each.name for each in check.left_out if each.reason == reason]
        page.append(line(Span(f"Left out ({reason}): {words.listing(names, _MAX_NAMES)}", "yellow")))
    return page


def details(report: Report[Gradchecks], options: ViewOptions) -> Page:
    body = report.body
    if body.ops is not None:
        rows = [row(op.name, "real, complex" if op.complex else "real", op.example) for op in body.ops]
        return [Table([Column(title, left=True) for title in ("op", "values", "example")], rows)]
    several = len(body.checks) > 1
    page: Page = [_verdict_table(body.checks), BLANK] if several else []
    for check in first([check for check in body.checks if check.worst], options):
        if several:
            page.append(line(Span(f"{check.name} ({check.dtype})", "bold")))
        page += [*_wrong_entries(check), BLANK]
    return page[:-1]


def _verdict_table(checks: Sequence[Check]) -> Table:
    cells = {(c.name, c.dtype): Span(f"{c.verdict} {c.max_error:.0e}", _STYLES[c.verdict]) for c in checks}
    names = dict.fromkeys(check.name for check in checks)
    dtypes = dict.fromkeys(check.dtype for check in checks)
    rows = [row(name, *(cells.get((name, dtype), Span("-", "dim")) for dtype in dtypes)) for name in names]
    return Table([Column(title, left=True) for title in ("op", *dtypes)], rows)


def _wrong_entries(check: Check) -> Page:
    by_reference = check.method == "reference"
    titles = ("element", "for", "found", "reference") if by_reference else ("input", "output", "analytic", "numeric")
    columns = [Column(title, left=index < 2) for index, title in enumerate([*titles, "±"])]
    rows = [
        row(e.input, e.output, Span(words.number(e.analytic, 7), "red"), words.number(e.numeric, 7), f"{e.error:.1g}")
        for e in check.worst
    ]
    page: Page = [Table(columns, rows)]
    if check.map:
        page += [BLANK, dim("The Jacobian, outputs down and inputs across (X wrong, o right, . zero):")]
        for cells in check.map:
            spans = [Span(cell, "bold red" if cell == "X" else "dim") for cell in cells]
            page.append(line(*spans, indent=2, drawing=True))
    return page


VIEW = View(summary, coverage, details, after_errors="")
