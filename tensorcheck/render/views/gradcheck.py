"""How gradient checks are shown."""

from collections import Counter

from tensorcheck.core import words
from tensorcheck.core.report import Entry, Report
from tensorcheck.render.page import BLANK, Column, Page, Span, Table, ViewOptions, dim, line, row
from tensorcheck.render.views import first

_STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}


def summary(report: Report) -> str:
    if "ops" in report.body:
        return words.count(len(report.body["ops"]), "op")
    verdicts = Counter(entry["verdict"] for entry in report.body["checks"])
    if verdicts.total() == 1:
        return {"pass": "the gradient is right", "fail": "the gradient is wrong"}.get(
            next(iter(verdicts)), "inconclusive"
        )
    return ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in _STYLES if verdicts[verdict])


def coverage(report: Report) -> Page:
    checks = report.body["checks"]
    if len(checks) != 1:
        return [dim(f"Each cell has max_error. Seed {checks[0]['seed']}")] if checks else []
    (entry,) = checks
    elements = words.count(entry["elements"], "input element")
    page: Page = [dim(f"{entry['name']} in {entry['dtype']}, {elements}, seed {entry['seed']}")]
    resolution = "" if entry["resolution"] is None else f", resolution {entry['resolution']:.1g} (relative)"
    method = f", method: {entry['method']}" if entry["method"] else ""
    return [*page, dim(f"max_error {words.number(entry['max_error'], 2)}{resolution}{method}")]


def details(report: Report, options: ViewOptions) -> Page:
    if "ops" in report.body:
        columns = [Column(title, left=True) for title in ("op", "values", "example")]
        return [
            Table(
                columns,
                [
                    row(op["name"], "real, complex" if op["complex"] else "real", op["example"])
                    for op in report.body["ops"]
                ],
            )
        ]
    checks = report.body["checks"]
    page: Page = [_grid(checks), BLANK] if checks[1:] else []
    for entry in first([entry for entry in checks if entry["worst"]], options):
        title = [line(Span(f"{entry['name']} ({entry['dtype']})", "bold"))] if checks[1:] else []
        page += [*title, *_failure(entry), BLANK]
    return page[:-1]


def _grid(checks: list[Entry]) -> Table:
    cells = {
        (entry["name"], entry["dtype"]): Span(f"{entry['verdict']} {entry['max_error']:.0e}", _STYLES[entry["verdict"]])
        for entry in checks
    }
    names, dtypes = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    rows = [row(name, *(cells.get((name, dtype), Span("-", "dim")) for dtype in dtypes)) for name in names]
    return Table([Column(title, left=True) for title in ("op", *dtypes)], rows)


def _failure(entry: Entry) -> Page:
    columns = [
        Column("input", left=True),
        Column("output", left=True),
        Column("analytic"),
        Column("numeric"),
        Column("±"),
    ]
    rows = [
        row(
            e["input"],
            e["output"],
            Span(words.number(e["analytic"], 7), "red"),
            words.number(e["numeric"], 7),
            f"{e['error']:.1g}",
        )
        for e in entry["worst"]
    ]
    page: Page = [Table(columns, rows)]
    if entry["map"]:
        page += [BLANK, dim("The Jacobian, outputs down and inputs across (X wrong, o right, . zero):")]
        for cells in entry["map"]:
            page.append(
                line(*(Span(cell, "bold red" if cell == "X" else "dim") for cell in cells), indent=2, drawing=True)
            )
    return page
