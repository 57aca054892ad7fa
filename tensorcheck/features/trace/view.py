"""How a traced program is shown."""

from collections.abc import Sequence

from tensorcheck.core import words
from tensorcheck.core.dtypes import DTYPES
from tensorcheck.features.trace.results import Origin, Range, SourceLine, Stop, Trace
from tensorcheck.features.trace.rules import KIND_NAMES
from tensorcheck.report import Report
from tensorcheck.report.page import (
    BLANK,
    Column,
    Line,
    Page,
    Span,
    Table,
    View,
    ViewOptions,
    dim,
    first,
    line,
    more,
    row,
)

_ROWS_FOR_AN_ORIGIN = 7


def summary(report: Report[Trace]) -> str:
    body, parts = report.body, []
    harmful = [origin for origin in body.origins if origin.severity == "error"]
    if harmful:
        origin = harmful[0]
        place = f" at {origin.file}:{origin.line}" if origin.file else ""
        others = f", and {words.count(len(harmful) - 1, 'more origin')}" if harmful[1:] else ""
        step = f", in step {origin.step}" if body.steps or origin.step or origin.module else ""
        parts.append(f"{KIND_NAMES[origin.kind]} is born{place}{step}{others}")
    elif not report.errors:
        parts.append("no NaN or Inf did harm")
    for dtype in body.fits if body.ranges else ():
        count = sum(dtype in each.overflows for each in body.ranges)
        parts.append(f"{words.count(count, 'module')} would overflow {dtype}" if count else f"all modules fit {dtype}")
    parts += [f"wrote {path}" for path in body.written]
    rank = harmful[0].rank if harmful else body.rank
    return ("" if rank is None else f"rank {rank}: ") + "; ".join(parts)


def coverage(report: Report[Trace]) -> Page:
    steps = f". {words.count(report.body.steps, 'step')} finished" if report.body.steps else ""
    return [dim(f"Checked {words.count(report.body.ops, 'op')}{steps}")]


def details(report: Report[Trace], options: ViewOptions) -> Page:
    body = report.body
    few = options._replace(top=-(-options.top // _ROWS_FOR_AN_ORIGIN))
    sections = [_origin(origin) for origin in first(body.origins, few)]
    sections += [more(body.origins, "origin", few), _ranges(body, options)]
    return [item for section in sections if section for item in (*section, BLANK)][:-1]


def _origin(origin: Origin) -> Page:
    page: Page = []
    if origin.file:
        is_forward_line = origin.op.rstrip("0123456789").lower().endswith("backward") and " in " not in origin.op
        role = ", the forward op of " + origin.op if is_forward_line else ""
        page += [line(Span(f"{origin.file}:{origin.line}", "bold"), role), *_source(origin.source, origin.line)]
    if library := origin.library:
        page += [line("which calls ", Span(f"{library.file}:{library.line}", "bold"))]
        page += _source(library.source, library.line)
    page.append(BLANK)
    if origin.mask:
        page.append(_stop(origin.mask))
    page.append(line(Span(f"{KIND_NAMES[origin.kind]:<5}", "bold red"), origin.call, indent=2))
    for stop in origin.path:
        page += [line(Span(f"… {stop.omitted:,} more", "dim"), indent=7)] if stop.omitted else []
        page.append(_stop(stop))
    return page + ([BLANK, line(Span("Next: ", "bold"), origin.remedy)] if origin.remedy else [])


def _source(lines: Sequence[SourceLine], marked: int | None) -> Page:
    width = len(str(lines[-1].line)) if lines else 0
    return [
        line(
            Span(f"{'>' if number == marked else ' '} {number:>{width}} | {text}", "" if number == marked else "dim"),
            drawing=True,
        )
        for number, text in lines
    ]


def _stop(stop: Stop) -> Line:
    places = [f"module {stop.module}" if stop.module else "", f"{stop.file}:{stop.line}" if stop.file else ""]
    return line(f"{KIND_NAMES[stop.kind]:<5}{stop.op}  ", Span(", ".join(filter(None, places)), "dim"), indent=2)


def _ranges(body: Trace, options: ViewOptions) -> Page:
    """Those that would overflow in the order of the run, and then the rest, the tightest first."""
    if not body.ranges:
        return []
    narrowest_last = sorted(body.fits, key=lambda name: -DTYPES[name].largest)

    def urgency(each: Range) -> tuple[int, float]:
        widest = next((n for n, name in enumerate(narrowest_last) if name in each.overflows), None)
        return (len(narrowest_last), -each.absmax) if widest is None else (widest, 0)

    ranges = sorted(body.ranges, key=urgency)
    columns = [Column("module", left=True), Column("absmax"), *(Column(f"{name} headroom") for name in body.fits)]
    rows = [
        row(each.module, words.number(each.absmax), *(_headroom(each, name) for name in body.fits))
        for each in first(ranges, options)
    ]
    return [Table(columns, rows), *more(ranges, "module", options)]


def _headroom(each: Range, dtype: str) -> Span:
    if dtype in each.overflows:
        return Span("overflows", "red")
    return Span(f"{words.number(DTYPES[dtype].largest / each.absmax, 2)}×" if each.absmax else "-")


VIEW = View(summary, coverage, details)
