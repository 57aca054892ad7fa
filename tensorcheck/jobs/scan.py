"""Measures every selected tensor, and judges it."""

from collections.abc import Mapping, Sequence
from functools import partial

from tensorcheck.core import boxes, words
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.report import Entry, Finding, Report
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.jobs import listing, nonfinite, rules
from tensorcheck.jobs.inputs import Selected, Selection, check_unchanged, open_paths, select
from tensorcheck.jobs.measure import Measured, entry_of, locate_nonfinite, measure_all
from tensorcheck.jobs.policy import Policy
from tensorcheck.jobs.structure import stray_nans
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.plan import Job
from tensorcheck.numerics.histogram import Histogram, histogram
from tensorcheck.storage.stores import open_handles


def scan_paths(
    paths: Sequence[str], selection: Selection, policy: Policy, engine: Engine, *, detail: bool = False
) -> Report:
    report = Report("scan")
    with open_handles():
        return scan_files(
            open_paths(paths, selection, engine, report).files, selection, policy, engine, report, detail=detail
        )


def scan_files(
    files: Sequence[TensorFile],
    selection: Selection,
    policy: Policy,
    engine: Engine,
    report: Report,
    *,
    detail: bool = False,
) -> Report:
    measured = measure_all(select(files, selection, report), engine, report)
    entries = {each.tensor: entry_of(each.tensor, each.tensor.dtype, m.stats) for each, m in measured.items()}
    if detail:
        _add_histograms(list(measured), entries, engine, report)
    for each in measured:
        if each.tensor.stored_as:
            entries[each.tensor]["stored_as"] = each.tensor.stored_as
        if each.tensor.encoding:
            entries[each.tensor]["encoding"] = each.tensor.encoding
        listing.add_other_names(each, entries)
    totals = listing.totals({each: m.stats for each, m in measured.items()}, entries)
    report.body = {"config": policy.source, "totals": totals, "files": listing.file_entries(files, entries)}
    suspects = {each: m for each, m in measured.items() if m.stats.nonfinite or each.tensor.gaps}
    _judge_nonfinite(suspects, entries, policy, engine, report)
    rules.apply_rules(policy, files, list(measured), entries, engine, report)
    check_unchanged(files, report)
    return report


def _judge_nonfinite(
    suspects: Mapping[Selected, Measured],
    entries: Mapping[Tensor, Entry],
    policy: Policy,
    engine: Engine,
    report: Report,
) -> None:
    allowed, on_mask = _allowed_kinds(suspects, policy, engine, report)
    searches = {}
    for each, m in suspects.items():
        wanted = [(tensor, nonfinite.present(m.stats)) for tensor in each.names]
        for tensor, kinds in [*wanted, (each.tensor, nonfinite.present(m.stats, allowed[each] | on_mask[each]))]:
            if kinds:
                # Another name may see the same values in another order.
                own = m if tensor is each.tensor else Measured(m.stats, boxes.whole(tensor.shape))
                searches[tensor, kinds] = partial(locate_nonfinite, tensor, own, kinds)
    found = dict(zip(searches, engine.attempt(searches.values()), strict=True))
    for each, m in suspects.items():
        for tensor in each.names:
            if isinstance(location := found.get((tensor, nonfinite.present(m.stats))), Failure):
                report.errors.append(each.problem(location.message))
            elif location:
                entries[tensor]["first_nonfinite"] = list(location.first)
        if kinds := nonfinite.present(m.stats, allowed[each] | on_mask[each]):
            where = getattr(found[each.tensor, kinds], "where", "")
            message = nonfinite.counted_at(each.tensor, m.stats, kinds, where) + nonfinite.advice(each.tensor, kinds)
            report.findings.append(Finding("nonfinite", "error", each.file.path, each.tensor.name, message))
        elif policy.allow_fill and each.tensor.nan_is_fill and m.stats.nan and not m.stats.count:
            report.findings.append(
                Finding("only-fill", "warning", each.file.path, each.tensor.name, "it holds only NaN, its fill value")
            )
        if accepted := nonfinite.counted(m.stats, allowed[each]):
            entries[each.tensor]["allowed"] = accepted
        if unwritten := nonfinite.unwritten_finding(each, allowed[each], allow_fill=policy.allow_fill):
            report.findings.append(unwritten)


def _allowed_kinds(
    suspects: Mapping[Selected, Measured], policy: Policy, engine: Engine, report: Report
) -> tuple[dict[Selected, set[str]], dict[Selected, set[str]]]:
    """The kinds that are accepted in each tensor, and those that a finding about its fixed mask has dealt with."""
    allowed = {each: nonfinite.allowed_kinds(each, (), allow_fill=policy.allow_fill) for each in suspects}
    masked: dict[Selected, None] = {}
    for rule in policy.rules:
        for each, _ in rules.matching(policy, rule, list(suspects)):
            allowed[each].update(rule.allow)
            if rule.fixed_mask and suspects[each].stats.nan:
                masked[each] = None
    for each in masked:
        allowed[each].discard("nan")  # The mask is the narrower exception, so it wins.
    partly = [each for each in masked if suspects[each].stats.count]
    reported: dict[Selected, set[str]] = {each: set() for each in suspects}
    for each, strays in zip(partly, engine.attempt(partial(stray_nans, each.tensor) for each in partly), strict=True):
        if isinstance(strays, Failure):
            report.errors.append(each.problem(strays.message))
        elif strays.first is None:
            allowed[each].add("nan")
        else:
            reported[each].add("nan")
            message = f"{strays.total:,} NaN outside the fixed mask, first at {words.index(strays.first)}"
            report.findings.append(Finding("nonfinite", "error", each.file.path, each.tensor.name, message))
    return allowed, reported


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
            result = None
        tensor, counts = each.tensor, result or Histogram()
        if tensor.gaps and tensor.gaps.are_values:
            counts.update(dict.fromkeys(histogram(tensor.gaps.fill, tensor.dtype, tensor.missing), tensor.gaps.size))
        entries[tensor]["histogram"] = [{"exponent": e, "count": count} for e, count in sorted(counts.items())]
