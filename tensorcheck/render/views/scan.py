"""How a scan is shown."""

from tensorcheck.core import words
from tensorcheck.core.report import Report
from tensorcheck.render.page import BLANK, Page, ViewOptions, dim
from tensorcheck.render.views import first, histogram, tensors


def summary(report: Report) -> str:
    totals = report.body["totals"]
    failures = [finding for finding in report.findings if finding.severity == "error"]
    bad = {(finding.file, finding.tensor) for finding in failures if finding.rule == "nonfinite"}
    others = len(failures) - len(bad)
    parts = [f"NaN or Inf in {len(bad):,} of {words.count(totals['tensors'], 'tensor')}"] if bad else []
    if others:
        parts.append(f"{words.count(others, 'other check' if bad else 'check')} failed")
    if parts or not totals["tensors"]:
        return "; ".join(parts)
    allowed = totals["nan"] or totals["posinf"] or totals["neginf"]
    return f"no NaN or Inf{' but those allowed' if allowed else ''}{' in the rest' if report.errors else ''}"


def coverage(report: Report) -> Page:
    totals = report.body["totals"]
    files = [file for file in report.body["files"] if file["tensors"]]
    policy: Page = [dim(f"Policy: {report.body['config']}")] if report.body.get("config") else []
    if not files:
        return policy
    values = words.count(totals["elements"] - totals["unwritten"], "value")
    place = files[0]["path"] if len(files) == 1 else words.count(len(files), "file")
    finite = " of the finite values" if totals["nan"] or totals["posinf"] or totals["neginf"] else ""
    return [
        dim(
            f"Checked {words.count(totals['tensors'], 'tensor')}, {values} ({words.size(totals['bytes'])}), in {place}"
        ),
        dim(f"Global norm{finite}: {words.number(totals['global_norm'], 6)}"),
        *policy,
    ]


def details(report: Report, options: ViewOptions) -> Page:
    page = tensors.table(report, options) + tensors.remarks(report)
    if any("histogram" in entry for file in report.body["files"] for entry in file["tensors"][:1]):
        files = tensors.short_paths([file["path"] for file in report.body["files"] if file["tensors"]])
        for path, entry in first(tensors.in_order(report, options), options):
            page += [BLANK, *histogram.draw(tensors.name_cell(path, entry, files).text, entry)]
        page += [BLANK, dim(histogram.LEGEND)]
    return page
