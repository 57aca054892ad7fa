"""How a scan is shown."""

from tensorcheck.core import words
from tensorcheck.core.findings import Fate
from tensorcheck.features.scan.results import Scan
from tensorcheck.files.formats.common.rules import NONFINITE
from tensorcheck.report import Report, tensor_table
from tensorcheck.report.entries import Totals
from tensorcheck.report.page import BLANK, Page, View, ViewOptions, dim
from tensorcheck.report.tensor_table import checked_line


def summary(report: Report[Scan]) -> str:
    totals, failures = report.body.totals, report.failures
    bad = {(finding.file, finding.tensor) for finding in failures if finding.rule is NONFINITE}
    parts = [f"NaN or Inf in {len(bad):,} of {words.count(totals.tensors, 'tensor')}"] if bad else []
    if spreading := sum(finding.rule.name == "spreading" for finding in failures):
        parts.append(f"gaps spread over time in {words.count(spreading, 'tensor')}")
    if others := len(failures) - len(bad) - spreading:
        parts.append(f"{words.count(others, 'other check' if parts else 'check')} failed")
    if report.accepted and not parts:
        parts = ["nothing new"]
    if not (parts or totals.tensors or report.errors):
        return "nothing to check among these files"
    if parts or not totals.tensors:
        return "; ".join(parts)
    verdict = "no NaN or Inf but those allowed" if totals.nonfinite else "no NaN or Inf"
    if report.errors:
        return f"{verdict} in the rest"
    return f"{verdict} in what was read" if report.with_fate(Fate.UNKNOWN) else verdict


def _global_norm_text(totals: Totals) -> str:
    if not totals.nonfinite:
        return f"Global norm: {words.number(totals.global_norm, 6)}"
    if not totals.global_norm:
        return "Global norm: not finite"
    return f"Global norm of the finite values: {words.number(totals.global_norm, 6)}"


def coverage(report: Report[Scan]) -> Page:
    config, totals, files = report.body
    page: Page = []
    if totals.tensors:
        page = [checked_line(totals, files), dim(_global_norm_text(totals))]
    return [*page, dim(f"Policy: {config}")] if config else page


def details(report: Report[Scan], options: ViewOptions) -> Page:
    files = report.body.files
    rows = tensor_table.worst_first(files, report.findings, options)
    page = tensor_table.table(rows, files, options) + tensor_table.remarks(files)
    for title, entry in rows:
        if entry.by:
            from tensorcheck.features.scan import slices_table

            page += [BLANK, *slices_table.draw(title, entry, entry.by, options)]
    if rows and rows[0].entry.histogram is not None:
        from tensorcheck.features.scan import histogram

        for title, entry in rows:
            page += [BLANK, *histogram.draw(title, entry)]
        page += [BLANK, dim(histogram.LEGEND)]
    return page


VIEW = View(summary, coverage, details, after_errors="not everything could be checked")
