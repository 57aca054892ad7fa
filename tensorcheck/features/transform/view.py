"""How clip, cast and run are shown."""

import shlex
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TypeVar

from tensorcheck.core import words
from tensorcheck.core.findings import Fate
from tensorcheck.features.transform.results import (
    CastTensor,
    ClampedTensor,
    NormsClipped,
    PipelineResult,
    Previewed,
    Printed,
    RepairedTensor,
    ScaledTensor,
    Titled,
    Trial,
    TriedTensor,
    TypesCast,
    ValuesClipped,
    ValuesReplaced,
)
from tensorcheck.report import Report, tensor_table
from tensorcheck.report.page import BLANK, Column, Page, Span, Table, View, ViewOptions, dim, first, line, more, row
from tensorcheck.report.tensor_table import checked_line, count_cell

Row = TypeVar("Row", ClampedTensor, RepairedTensor, ScaledTensor, CastTensor, TriedTensor)
MOSTLY_ZERO_SHARE = 0.5  # A dry run says "mostly zero" if more than this share of the nonzero values become zero.
MIN_ROWS_PER_TYPE = 3  # A dry run divides --top among its types, but shows this many tensors for each.

Cells = dict[str, str | Span]  # By their columns' titles.


def summary(report: Report[PipelineResult]) -> str:
    body = report.body
    if body.written:
        return f"wrote {body.written[0] if len(body.written) == 1 else words.count(len(body.written), 'file')}"
    targets = [target for step in body.steps if isinstance(step, Previewed) for target in step.targets]
    if len(targets) > 1:
        if too_narrow := [target.dtype for target in targets if target.overflow]:
            return f"some values overflow {words.listing(too_narrow)}"
        if too_coarse := [target.dtype for target in targets if _mostly_zero_count(target)]:
            return f"some tensors become mostly zero in {words.listing(too_coarse)}"
        if report.ok:
            return "every value fits every type"
    if report.ok:
        return "dry run, so nothing was written. Pass -o OUT or --in-place" if body.dry_run else "nothing changed"
    failures = len(report.failures)
    return f"{words.count(failures, 'check')} failed; nothing was written" if failures else "nothing was written"


def coverage(report: Report[PipelineResult]) -> Page:
    totals, files = report.body.totals, report.body.files
    if totals and files:
        return [checked_line(totals, files)]
    paths = {item.file for item in report.inventory if item.fate is Fate.CHECKED}
    return [dim(f"Read {paths.pop() if len(paths) == 1 else words.count(len(paths), 'file')}")] if paths else []


def details(report: Report[PipelineResult], options: ViewOptions) -> Page:
    page: Page = []
    for number, step in enumerate(report.body.steps, 1):
        match step:
            case Previewed():
                return [*_preview(step, options), *_remarks(report.body)]
            case Titled() if report.command != "run" or not report.ok:
                continue
            case Titled():
                facts, table = "passed", Page()
            case Printed():
                glimpses = [
                    item
                    for entry in first(step.tensors, options)
                    for item in tensor_table.first_values_and_statistics(entry)
                ]
                facts, table = "", glimpses + more(step.tensors, "tensor", options)
            case ValuesClipped():
                facts, table = _clip_values(step, options)
            case ValuesReplaced():
                facts, table = _replace(step, options)
            case NormsClipped():
                facts, table = _clip_norm(step, options)
            case TypesCast():
                facts, table = _cast(step, options)
        title = f"{number}. {step.step}" if report.command == "run" else step.step.capitalize()
        page += [line(Span(title, "bold"), f": {facts}" if facts else ""), *table, BLANK]
    page += _remarks(report.body)
    return page[:-1] if page and page[-1] is BLANK else page


def _remarks(body: PipelineResult) -> Page:
    kept: dict[str, list[str]] = {}
    for file in body.files or ():
        for entry in file.tensors:
            if entry.left_alone:
                kept.setdefault(entry.left_alone, []).append(entry.name)
    lines: Page = [dim(f"Kept bit for bit, as {reason}: {words.listing(names)}") for reason, names in kept.items()]
    return lines + tensor_table.remarks(body.files or ())


def _table(entries: Sequence[Row], options: ViewOptions, cells: Callable[[Row], Cells]) -> Page:
    """A row for each tensor, with the columns that `cells` gives."""
    if not entries:
        return []
    prefixes = tensor_table.file_prefixes({entry.file for entry in entries})
    columns = [Column("tensor", left=True), *map(Column, cells(entries[0]))]
    rows = [row(prefixes[entry.file] + entry.name, *cells(entry).values()) for entry in first(entries, options)]
    return [Table(columns, rows), *more(entries, "tensor", options)]


def _tensors_out_of(some: Sequence[object], everything: Sequence[object]) -> str:
    return f"{len(some):,} of {words.count(len(everything), 'tensor')}"


def _clip_values(step: ValuesClipped, options: ViewOptions) -> tuple[str, Page]:
    def cells(entry: ClampedTensor) -> Cells:
        share = words.percent(entry.clipped, entry.elements)
        return {"clipped": count_cell(entry.clipped, ""), "share": share, "absmax before": words.number(entry.absmax)}

    changed = sorted((entry for entry in step.tensors if entry.clipped), key=lambda entry: -entry.clipped)
    facts = f"{words.count(step.clipped, 'value')} clipped, in {_tensors_out_of(changed, step.tensors)}"
    return facts, _table(changed, options, cells)


def _replace(step: ValuesReplaced, options: ViewOptions) -> tuple[str, Page]:
    def cells(entry: RepairedTensor) -> Cells:
        return {"replaced": f"{entry.replaced:,}", "share": words.percent(entry.replaced, entry.elements)}

    changed = sorted((entry for entry in step.tensors if entry.replaced), key=lambda entry: -entry.replaced)
    return f"{words.count(step.replaced, 'value')} in {_tensors_out_of(changed, step.tensors)}", _table(
        changed, options, cells
    )


def _clip_norm(step: NormsClipped, options: ViewOptions) -> tuple[str, Page]:
    def cells(entry: ScaledTensor) -> Cells:
        norms: Cells = {"norm before": words.number(entry.norm, 6), "as stored": words.number(entry.stored, 6)}
        if step.norm is not None:
            return norms | {"share of squares": words.percent(float(Decimal(entry.norm) / Decimal(step.norm)) ** 2, 1)}
        how = words.number(entry.scale, 6) if entry.clipped is None else words.count(entry.clipped, "slice")
        return norms | {"scaled": how}

    entries = sorted((entry for entry in step.tensors if entry.norm), key=lambda entry: -entry.norm)
    if step.norm is None:
        changed = [entry for entry in entries if entry.scale not in (None, 1) or entry.clipped]
        return f"{_tensors_out_of(changed, step.tensors)} scaled", _table(changed, options, cells)
    norm, stored, scale = (words.number(value, 7) for value in (step.norm, step.stored, step.scale))
    outcome = ", within the bound" if step.scale == 1 else f" before, {stored} as stored, scale {scale}"
    return f"norm {norm}{outcome}", _table(entries, options, cells)


def _cast(step: TypesCast, options: ViewOptions) -> tuple[str, Page]:
    def cells(entry: CastTensor) -> Cells:
        return {"out of range": count_cell(entry.overflow), "flushed to 0": count_cell(entry.flushed, "")}

    lossy = [entry for entry in step.tensors if entry.overflow or entry.flushed]
    lossy.sort(key=lambda entry: (-entry.overflow, -entry.flushed))
    sources = words.listing(sorted({entry.from_ for entry in step.tensors}))
    facts = f"{words.count(len(step.tensors), 'tensor')}, from {sources}" if sources else "all have that type already"
    return facts, _table(lossy, options, cells)


def _loss_cells(entry: Trial | TriedTensor, *, scaled: bool = False) -> Cells:
    """With `scaled`, there is a cell for "if scaled" even if this type has no such figure."""
    cells: Cells = {
        "overflow": count_cell(entry.overflow),
        "flushed to 0": count_cell(entry.flushed, ""),
        "L2 error": f"{100 * entry.relative_error:.3g}%",
        "max error": words.number(entry.max_error, 3),
    }
    if entry.scaled_relative_error is not None:
        cells["if scaled"] = f"{100 * entry.scaled_relative_error:.3g}%"
    elif scaled:
        cells["if scaled"] = "-"
    return cells


def _mostly_zero_count(target: Trial) -> int:
    return sum(entry.flushed > MOSTLY_ZERO_SHARE * entry.nonzero for entry in target.tensors)


def _preview(step: Previewed, options: ViewOptions) -> Page:
    """A cast's dry run: a row for each type, and then the tensors that lose most in each."""
    scaled = any(target.scaled_relative_error is not None for target in step.targets)
    columns = [Column("to", left=True), Column("size"), *map(Column, _loss_cells(step.targets[0], scaled=scaled))]
    rows = [
        row(each.dtype, words.size(each.bytes), *_loss_cells(each, scaled=scaled).values()) for each in step.targets
    ]
    page: Page = [Table(columns, rows), dim(f"The tensors take {words.size(step.bytes)} now")]
    if scaled:
        page.append(dim('"if scaled" is the L2 error with one scale for each tensor, which a cast does not apply'))
    per_type = options._replace(top=options.top and max(options.top // len(step.targets), MIN_ROWS_PER_TYPE))
    for target in step.targets:
        lossy = [entry for entry in target.tensors if entry.overflow or entry.max_error]
        harms = {"would overflow": len(target.exclude), "would become mostly zero": _mostly_zero_count(target)}
        verdict = ", ".join(f"{words.count(count, 'tensor')} {harm}" for harm, count in harms.items() if count)
        page += [
            BLANK,
            line(Span(target.dtype, "bold"), f": {verdict or 'fits'}" if lossy else ": exact"),
            *_table(lossy, per_type, _loss_cells),
        ]
        if target.exclude:
            flags = " ".join(f"--exclude {shlex.quote(name)}" for name in first(target.exclude, options))
            page += [line(f"To avoid that: {flags}"), *more(target.exclude, "name", options)]
    return page


VIEW = View(summary, coverage, details)
