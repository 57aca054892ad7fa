"""The table of tensors and their statistics."""

import os
from collections.abc import Callable
from typing import Any

from tensorcheck.core import words
from tensorcheck.core.report import Entry, Report
from tensorcheck.render.page import Column, Page, Span, Table, ViewOptions, dim, line, row
from tensorcheck.render.views import first, more

Listed = tuple[str, Entry]  # With its file's path.


def _descending(field: str) -> Callable[[Entry], Any]:
    return lambda entry: -(entry[field] or 0)


SORT_KEYS: dict[str, Callable[[Entry], Any]] = {
    **{
        field: _descending(field)
        for field in ("absmax", "l2", "std", "mean", "max", "elements", "nan", "zeros", "subnormal")
    },
    "min": lambda entry: entry["min"] or 0,
    "name": lambda entry: entry["name"],
    "file": lambda entry: 0,
}

_STATISTICS = {"min": 4, "max": 4, "mean": 5, "std": 5, "absmax": 0, "l2": 0}  # With how spare each is.


def listed(report: Report) -> list[Listed]:
    return [(file["path"], entry) for file in report.body["files"] for entry in file["tensors"]]


def sort_key(report: Report, options: ViewOptions) -> str:
    """File order when all fit, and else those nearest to overflowing."""
    fits = not options.top or sum(len(file["tensors"]) for file in report.body["files"]) <= options.top
    return options.sort or ("file" if fits else "absmax")


def in_order(report: Report, options: ViewOptions) -> list[Listed]:
    rank = {(f.file, f.tensor): 1 for f in report.findings}
    rank |= {(f.file, f.tensor): 0 for f in report.findings if f.severity == "error"}
    key = SORT_KEYS[sort_key(report, options)]
    ordered = sorted(listed(report), key=lambda item: key(item[1]))
    return sorted(ordered, key=lambda item: rank.get((item[0], item[1]["name"]), 2)) if rank else ordered


def short_paths(paths: list[str]) -> dict[str, str]:
    """Each path without the folder that all share."""
    shared = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071  (commonpath refuses a mix of paths and URLs)
    return {path: path[len(shared) :].lstrip("/") for path in paths}


def count_cell(count: int, style: str = "bold red") -> Span:
    return Span(f"{count:,}", style if count else "dim")


def name_cell(path: str, entry: Entry, files: dict[str, str]) -> Span:
    return Span(f"{files[path]}: {entry['name']}" if len(files) > 1 else entry["name"])


def table(report: Report, options: ViewOptions) -> Page:
    everything = in_order(report, options)
    shown = first(everything, options)
    if not shown:
        return []
    files = short_paths([file["path"] for file in report.body["files"] if file["tensors"]])
    columns = [
        Column("tensor", left=True),
        Column("dtype", left=True, spare=1),
        Column("shape", left=True, spare=3),
    ]
    rows = [
        row(name_cell(path, entry, files), entry.get("stored_as") or entry["dtype"], words.shape(entry["shape"]))
        for path, entry in shown
    ]

    def add(column: Column, cell: Callable[[Entry], Span]) -> None:
        columns.append(column)
        for cells, (_, entry) in zip(rows, shown, strict=True):
            cells.append(cell(entry))

    if any(entry["role"] != "data" for _, entry in shown):
        add(Column("role", left=True, spare=6), lambda entry: Span(entry["role"]))
    if any(entry["nan"] or entry["posinf"] or entry["neginf"] for _, entry in shown):
        add(Column("NaN"), lambda entry: count_cell(entry["nan"]))
        add(Column("Inf"), lambda entry: count_cell(entry["posinf"] + entry["neginf"]))
    for field in ("missing", "unwritten", "zeros", "subnormal"):
        if field == options.sort or (field in ("missing", "unwritten") and any(entry[field] for _, entry in shown)):
            add(Column(field), lambda entry, field=field: count_cell(entry[field], ""))  # type: ignore[misc]
    for field, spare in _STATISTICS.items():
        column = Column(field, spare=0 if field == options.sort else spare)
        add(column, lambda entry, field=field: Span(words.number(entry[field])))  # type: ignore[misc]
    hint = f"; these are first by {sort_key(report, options)}, which --sort changes"
    return [Table(columns, rows), *more(everything, "tensor", options, hint)]


def remarks(report: Report) -> Page:
    """Names what was let through or not looked at."""
    skipped = [f"{item['name']} ({item['reason']})" for file in report.body["files"] for item in file["skipped"]]
    entries = [entry for file in report.body["files"] for entry in file["tensors"]]
    allowed = [f"{entry['allowed']} in {entry['name']}" for entry in entries if "allowed" in entry]
    tied = [f"{entry['name']} is {entry['same_as']}" for entry in entries if "same_as" in entry]
    encoded = [f"{entry['name']} ({entry['encoding']})" for entry in entries if "encoding" in entry]
    lists = {
        "Allowed": allowed,
        "Measured as stored": encoded,
        "Skipped, as they are not numbers": skipped,
        "Counted once": tied,
    }
    return [dim(f"{title}: {words.listing(items)}") for title, items in lists.items() if items]


def glimpse(entry: Entry) -> Page:
    """A tensor's first values, and its statistics."""
    values = ", ".join(map(value_text, entry["values"])) + ", …" * (len(entry["values"]) < entry["elements"])
    figures = [f"{field} {words.number(entry[field])}" for field in ("min", "max", "mean", "std", "l2")]
    figures += [f"{field} {entry[field]:,}" for field in ("nan", "posinf", "neginf") if entry[field]]
    return [
        line(Span(entry["name"], "bold"), f"  {entry['dtype']}, {words.shape(entry['shape'])}"),
        line(f"[{values}]" if entry["shape"] else values, indent=2),
        *([line(Span(", ".join(figures), "dim"), indent=2)] if entry["elements"] > 1 else []),
    ]


def value_text(value: Any, digits: int = 4) -> str:
    if isinstance(value, dict):
        return f"{words.number(value['real'], digits)}+{words.number(value['imag'], digits)}j".replace("+-", "-")
    return words.number(value, digits)
