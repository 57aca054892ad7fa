"""How clip, cast and run are shown."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

from tensorcheck.core import words
from tensorcheck.core.report import Entry, Report
from tensorcheck.render.page import BLANK, Column, Page, Span, Table, ViewOptions, dim, line, row
from tensorcheck.render.views import first, more, scan, tensors

Cell = Callable[[Entry], str | Span]


def summary(report: Report) -> str:
    written = report.body["written"]
    if written:
        return f"wrote {written[0] if len(written) == 1 else words.count(len(written), 'file')}"
    targets = [target for step in report.body["steps"] for target in step.get("targets", ())]
    if len(targets) > 1 and (tight := [target["dtype"] for target in targets if target["overflow"]]):
        return f"some values overflow {words.listing(tight)}"
    if len(targets) > 1 and report.ok:
        return "every value fits every type"
    if report.ok:
        return (
            "dry run, so nothing was written. Pass -o OUT or --in-place"
            if report.body["dry_run"]
            else "nothing changed"
        )
    failures = sum(finding.severity == "error" for finding in report.findings)
    return f"{words.count(failures, 'check')} failed; nothing was written" if failures else "nothing was written"


def coverage(report: Report) -> Page:
    return scan.coverage(report)[:1] if "totals" in report.body else []


def details(report: Report, options: ViewOptions) -> Page:
    page: Page = []
    for number, step in enumerate(report.body["steps"], 1):
        title = f"{number}. {step['step']}" if report.command == "run" else step["step"].capitalize()
        if "targets" in step:
            return [*_preview(step, options), *_remarks(report)]
        if "tensors" in step:
            kind = next(kind for kind in _STEPS if step["step"].startswith(kind))
            facts, table = _STEPS[kind](step, options)
            page += [line(Span(title, "bold"), f": {facts}" if facts else ""), *table, BLANK]
        elif report.command == "run" and report.ok:
            page += [line(Span(title, "bold"), ": passed"), BLANK]
    page += _remarks(report)
    return page[:-1] if page and page[-1] is BLANK else page


def _remarks(report: Report) -> Page:
    if "files" not in report.body:
        return []
    kept: dict[str, list[str]] = {}
    for _, entry in tensors.listed(report):
        if "left_alone" in entry:
            kept.setdefault(entry["left_alone"], []).append(entry["name"])
    lines: Page = [dim(f"Kept bit for bit, as {reason}: {words.listing(names)}") for reason, names in kept.items()]
    return lines + tensors.remarks(report)


def _table(entries: Sequence[Entry], options: ViewOptions, **cells: Cell) -> Page:
    if not entries:
        return []
    files = tensors.short_paths(list({entry["file"] for entry in entries}))
    columns = [Column("tensor", left=True), *(Column(title.replace("_", " ")) for title in cells)]
    rows = [
        row(tensors.name_cell(e["file"], e, files), *(cell(e) for cell in cells.values()))
        for e in first(entries, options)
    ]
    return [Table(columns, rows), *more(entries, "tensor", options)]


def _number(field: str, digits: int = 4) -> Cell:
    return lambda entry: words.number(entry[field], digits)


def _count(field: str, style: str = "") -> Cell:
    return lambda entry: tensors.count_cell(entry[field], style)


def _share(field: str) -> Cell:
    return lambda entry: "-" if entry[field] is None else f"{100 * entry[field]:.3g}%"


def _descending(entries: Sequence[Entry], *fields: str) -> list[Entry]:
    return sorted(
        (e for e in entries if any(e[field] for field in fields)), key=lambda e: [-e[field] for field in fields]
    )


def _some_of(some: Sequence[Entry], step: Entry) -> str:
    return f"{len(some):,} of {words.count(len(step['tensors']), 'tensor')}"


def _clip_values(step: Entry, options: ViewOptions) -> tuple[str, Page]:
    changed = _descending(step["tensors"], "clipped")
    facts = f"{words.count(step['clipped'], 'value')} clipped, in {_some_of(changed, step)}"
    share: Cell = lambda entry: words.percent(entry["clipped"], entry["elements"])  # noqa: E731
    return facts, _table(changed, options, clipped=_count("clipped"), share=share, absmax_before=_number("absmax"))


def _clip_norm(step: Entry, options: ViewOptions) -> tuple[str, Page]:
    entries = _descending([entry for entry in step["tensors"] if "stored" in entry], "norm")
    norms = {"norm_before": _number("norm", 6), "as_stored": _number("stored", 6)}
    if "norm" in step:
        facts = f"norm {words.number(step['norm'], 7)}, within the bound"
        if step["scale"] != 1:
            stored = f", {words.number(step['stored'], 7)} as stored" if "stored" in step else ""
            facts = f"norm {words.number(step['norm'], 7)} before{stored}, scale {words.number(step['scale'], 7)}"
        share: Cell = lambda entry: words.percent(_ratio(entry["norm"], step["norm"]) ** 2, 1)  # noqa: E731
        return facts, _table(entries, options, **norms, share_of_squares=share)
    changed = [entry for entry in entries if entry.get("scale", 1) != 1 or entry.get("clipped")]
    how: Cell = lambda e: words.number(e["scale"], 6) if "scale" in e else words.count(e["clipped"], "slice")  # noqa: E731
    return f"{_some_of(changed, step)} scaled", _table(changed, options, **norms, scaled=how)


def _ratio(a: Any, b: Any) -> float:
    return float(type(b)(a) / b)


def _cast(step: Entry, options: ViewOptions) -> tuple[str, Page]:
    lossy = _descending(step["tensors"], "overflow", "flushed")
    sources = words.listing(sorted({entry["from"] for entry in step["tensors"]}))
    facts = (
        f"{words.count(len(step['tensors']), 'tensor')}, from {sources}" if sources else "all have that type already"
    )
    return facts, _table(lossy, options, out_of_range=_count("overflow", "bold red"), flushed_to_0=_count("flushed"))


def _print(step: Entry, options: ViewOptions) -> tuple[str, Page]:
    page = [item for entry in first(step["tensors"], options) for item in tensors.glimpse(entry)]
    return "", page + more(step["tensors"], "tensor", options)


_STEPS = {"clip values": _clip_values, "clip": _clip_norm, "cast": _cast, "print": _print}


def _preview(step: Entry, options: ViewOptions) -> Page:
    targets = step["targets"]
    cells = {
        "overflow": _count("overflow", "bold red"),
        "flushed_to_0": _count("flushed"),
        "L2_error": _share("relative_error"),
        "max_error": _number("max_error", 3),
    }
    scaled = {"if_scaled": _share("scaled_relative_error")}
    overall = cells | (scaled if any(target["scaled_relative_error"] is not None for target in targets) else {})
    columns = [Column("to", left=True), Column("size"), *(Column(title.replace("_", " ")) for title in overall)]
    rows = [row(t["dtype"], words.size(t["bytes"]), *(cell(t) for cell in overall.values())) for t in targets]
    page: Page = [Table(columns, rows), dim(f"The tensors take {words.size(step['bytes'])} now")]
    if len(overall) > len(cells):
        page.append(dim('"if scaled" is the L2 error with one scale for each tensor, which a cast does not apply'))
    few = options._replace(top=options.top and max(options.top // len(targets), 3))
    for target in targets:
        own = cells | (scaled if target["scaled_relative_error"] is not None else {})
        lossy = [entry for entry in target["tensors"] if entry["overflow"] or entry["max_error"]]
        verdict = f"{words.count(len(target['exclude']), 'tensor')} would overflow" if target["exclude"] else "fits"
        page += [
            BLANK,
            line(Span(target["dtype"], "bold"), f": {verdict}" if lossy else ": exact"),
            *_table(lossy, few, **own),
        ]
        if target["exclude"]:
            flags = " ".join(f"--exclude {shlex.quote(name)}" for name in first(target["exclude"], options))
            page += [line(f"To avoid that: {flags}"), *more(target["exclude"], "name", options)]
    return page
