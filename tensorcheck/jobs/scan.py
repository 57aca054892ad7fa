"""Measures every selected tensor, and judges it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.report import Entry, Finding, Report
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.engine.engine import Engine, Failure
from tensorcheck.engine.plan import Job
from tensorcheck.formats.stores import open_handles
from tensorcheck.jobs import listing, nonfinite
from tensorcheck.jobs.inputs import Selected, Selection, check_unchanged, open_paths, select
from tensorcheck.jobs.measure import Measured, entry_of, locate_nonfinite, measure_all
from tensorcheck.numerics.histogram import Histogram, histogram
from tensorcheck.numerics.pattern import Location

if TYPE_CHECKING:
    from tensorcheck.core.conditions import Condition


class Checks(NamedTuple):
    allow: Sequence[nonfinite.Allowance] = ()
    allow_fill: bool = False
    conditions: Sequence["Condition"] = ()
    detail: bool = False


def scan_paths(paths: Sequence[str], selection: Selection, checks: Checks, engine: Engine) -> Report:
    report = Report("scan")
    with open_handles():
        return scan_files(open_paths(paths, selection, report).files, selection, checks, engine, report)


def scan_files(
    files: Sequence[TensorFile], selection: Selection, checks: Checks, engine: Engine, report: Report
) -> Report:
    measured = measure_all(select(files, selection, report), engine, report)
    entries = {each.tensor: entry_of(each.tensor, each.tensor.dtype, m.stats) for each, m in measured.items()}
    if checks.detail:
        _add_histograms(list(measured), entries, engine, report)
    for each in measured:
        if each.tensor.stored_as:
            entries[each.tensor]["stored_as"] = each.tensor.stored_as
        listing.add_other_names(each, entries)
    _judge_nonfinite(measured, entries, checks, engine, report)
    totals = listing.totals({each: m.stats for each, m in measured.items()}, entries)
    for condition in checks.conditions:
        report.findings += failed_assertions(condition, list(measured), entries, totals["global_norm"])
    check_unchanged(files, report)
    report.body = {"totals": totals, "files": listing.file_entries(files, entries)}
    return report


def failed_assertions(
    condition: "Condition", selected: Sequence[Selected], entries: Mapping[Tensor, Entry], global_norm: object
) -> list[Finding]:
    known = {"global_norm": global_norm}
    if condition.is_global:
        return [Finding("assert", "error", None, None, why) for why in [condition.failure(known)] if why]
    return [
        Finding("assert", "error", each.file.path, each.tensor.name, why)
        for each in selected
        if (why := condition.failure(entries[each.tensor] | known))
    ]


def _judge_nonfinite(
    measured: Mapping[Selected, Measured],
    entries: Mapping[Tensor, Entry],
    checks: Checks,
    engine: Engine,
    report: Report,
) -> None:
    suspects = {each: m for each, m in measured.items() if m.stats.nonfinite or each.tensor.gaps}
    allowed = {each: nonfinite.allowed_kinds(each, checks.allow, allow_fill=checks.allow_fill) for each in suspects}
    searches = {}
    for each, m in suspects.items():
        wanted = [(tensor, nonfinite.present(m.stats)) for tensor in each.names]
        for tensor, kinds in [*wanted, (each.tensor, nonfinite.present(m.stats, allowed[each]))]:
            if kinds:
                # Another name may see the same values in another order.
                own = m if tensor is each.tensor else Measured(m.stats, tuple(slice(0, n) for n in tensor.shape))
                searches[tensor, kinds] = partial(locate_nonfinite, tensor, own, kinds)
    found = dict(zip(searches, engine.attempt(searches.values()), strict=True))
    for each, m in suspects.items():
        for tensor in each.names:
            if isinstance(location := found.get((tensor, nonfinite.present(m.stats))), Location):
                entries[tensor]["first_nonfinite"] = list(location.first)
            elif location:
                report.errors.append(each.problem(location.message))
        if kinds := nonfinite.present(m.stats, allowed[each]):
            where = getattr(found[each.tensor, kinds], "where", "")
            message = nonfinite.counted_at(each.tensor, m.stats, kinds, where) + nonfinite.advice(each.tensor, kinds)
            report.findings.append(Finding("nonfinite", "error", each.file.path, each.tensor.name, message))
        if accepted := nonfinite.counted(m.stats, allowed[each]):
            entries[each.tensor]["allowed"] = accepted
        if unwritten := nonfinite.unwritten_finding(each, allowed[each], allow_fill=checks.allow_fill):
            report.findings.append(unwritten)


def _histogram_of(dtype: DType, missing: Array | None, block: Array, box: Box) -> Histogram:
    return histogram(block, dtype, missing)


def _add_histograms(
    selected: Sequence[Selected], entries: Mapping[Tensor, Entry], engine: Engine, report: Report
) -> None:
    tensors = [each.tensor for each in selected]
    jobs = [Job(t.source, partial(_histogram_of, t.dtype, t.missing), t.nbytes) for t in tensors]
    for each, result in zip(selected, engine.fold(jobs, "Counting magnitudes"), strict=True):
        if type(result) is Failure:
            report.errors.append(each.problem(result.message))
            continue
        tensor, counts = each.tensor, result or Histogram()
        if tensor.gaps and tensor.gaps.are_values:
            counts.update(dict.fromkeys(histogram(tensor.gaps.fill, tensor.dtype, tensor.missing), tensor.gaps.size))
        entries[tensor]["histogram"] = [{"exponent": e, "count": count} for e, count in sorted(counts.items())]
