"""Compares the tensors of two files or folders, name by name."""

import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import ROUND_CEILING, Context
from functools import partial
from typing import NamedTuple

from tensorcheck.core import locations, words
from tensorcheck.core.report import Entry, Finding, Problem, Report, Severity
from tensorcheck.jobs.diff.names import Side, by_name, prefix_advice
from tensorcheck.jobs.diff.pair import Pair
from tensorcheck.jobs.inputs import Selected, Selection, check_unchanged, open_paths, report_unreadable
from tensorcheck.jobs.measure import verify_checksums
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.plan import Job
from tensorcheck.numerics.difference import Difference, Tolerance, Worst, difference
from tensorcheck.storage.stores import open_handles


class Settings(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    prefixes: Sequence[str] = ()


def open_side(path: str, selection: Selection, engine: Engine, report: Report) -> Side:
    opened = open_paths([path], selection, engine, report)
    return Side(
        locations.location(path),
        {file: located.relative for file, located in zip(opened.files, opened.inputs.files, strict=True)},
    )


def diff_paths(a: str, b: str, selection: Selection, settings: Settings, engine: Engine) -> Report:
    report = Report("diff")
    with open_handles():
        return diff_sides(
            open_side(a, selection, engine, report),
            open_side(b, selection, engine, report),
            selection,
            settings,
            engine,
            report,
        )


def diff_sides(a: Side, b: Side, selection: Selection, settings: Settings, engine: Engine, report: Report) -> Report:
    report_unreadable([*a.files, *b.files], selection, report)
    left, right = by_name(a, b, selection, settings.prefixes, report)
    # What an unreadable file would have held is not known to be missing.
    only_a, only_b = (
        [] if report.errors else [name for name in one if name not in other]
        for one, other in ((left, right), (right, left))
    )
    for names, held, rule, other in ((only_a, left, "extra", b), (only_b, right, "missing", a)):
        report.findings += [
            Finding(rule, "error", held[name].file.path, name, f"it is not in {other.label}") for name in names
        ]
    report.notes += prefix_advice(only_a, only_b)
    pairs = {name: (left[name], right[name]) for name in left if name in right}
    for name, (first, second) in list(pairs.items()):
        if first.tensor.shape != second.tensor.shape:
            message = (
                f"the shape is {words.shape(first.tensor.shape)}, but {words.shape(second.tensor.shape)} in {b.label}"
            )
            report.findings.append(Finding("shape", "error", first.file.path, name, message))
            del pairs[name]
        elif first.tensor.encoding != second.tensor.encoding:
            message = f"it is {first.tensor.encoding or 'plain'}, but in {b.label} {second.tensor.encoding or 'plain'}"
            report.findings.append(Finding("encoding", "error", first.file.path, name, message))
    entries = _compare(pairs, settings, engine, report)
    for side in (a, b):
        if skipped := [item.name for file in side.files for item in file.skipped]:
            report.notes.append(f"Not compared in {side.label}, as they are not numbers: {words.listing(skipped)}")
    if not left and not right and not report.errors:
        report.errors.append(Problem(None, None, "nothing to compare: no tensor is selected"))
    check_unchanged([*a.files, *b.files], report)
    totals = {"tensors": len(entries), "elements": sum(entry["elements"] for entry in entries)}
    report.body = {
        "a": a.label,
        "b": b.label,
        "totals": totals | {"different": sum(bool(e["different"]) for e in entries)},
        "tensors": entries,
    }
    return report


def _compare(
    pairs: Mapping[str, tuple[Selected, Selected]], settings: Settings, engine: Engine, report: Report
) -> list[Entry]:
    given = (
        None if settings.rtol is None and settings.atol is None else Tolerance(settings.rtol or 0, settings.atol or 0)
    )
    jobs = []
    for first, second in pairs.values():
        types = first.tensor.dtype, second.tensor.dtype
        work = partial(difference, types, given or Tolerance.default(*types))
        jobs.append(Job(Pair(first.tensor, second.tensor), work, first.tensor.nbytes + second.tensor.nbytes))
    damaged = verify_checksums([each for pair in pairs.values() for each in pair], engine)
    report.errors += [each.problem(failure.message) for each, failure in damaged.items()]
    compared = []
    for (name, (first, second)), result in zip(pairs.items(), engine.fold(jobs, "Comparing"), strict=True):
        if isinstance(result, Failure):
            report.errors.append(Problem(first.file.path, name, f"here or in {second.file.path}: {result.message}"))
        else:
            compared.append((_entry(name, first, second, result or Difference()), result or Difference()))
        for each in (first, second):
            if each.tensor.gaps and not each.tensor.gaps.are_values:
                message = f"{words.count(each.tensor.gaps.size, 'value')} never written, and compared as the fill value"
                report.findings.append(Finding("unwritten", "warning", each.file.path, name, message))
    compared.sort(key=lambda item: (not item[0]["different"], -item[0]["nonfinite"], -item[0]["relative_l2"]))
    report.findings += [finding for entry, found in compared for finding in _findings(entry, found)]
    return [entry for entry, _ in compared]


def _entry(name: str, first: Selected, second: Selected, found: Difference) -> Entry:
    def described(worst: Worst) -> Entry | None:
        return None if worst.at is None else {"error": worst.error, "index": list(worst.at), "a": worst.a, "b": worst.b}

    def enough(worst: Worst) -> float | None:
        rounded = Context(prec=2, rounding=ROUND_CEILING).create_decimal(worst.error * (1 + 1e-12))
        return float(rounded) if math.isfinite(worst.error) and not found.unmatched.total else None

    return {
        "name": name,
        "file": first.file.path,
        "dtypes": [first.tensor.dtype.name, second.tensor.dtype.name],
        "shape": list(first.tensor.shape),
        "elements": first.tensor.size,
        "different": found.over.total + found.unmatched.total,
        "nonfinite": found.unmatched.total,
        "max_absolute": described(found.absolute),
        "max_relative": described(found.relative),
        "relative_l2": found.error.relative_to(found.reference),
        "passes_with": {"atol": enough(found.absolute), "rtol": enough(found.relative)},
    }


def _findings(entry: Entry, found: Difference) -> Iterable[Finding]:
    def finding(rule: str, severity: Severity, message: str) -> Finding:
        return Finding(rule, severity, entry["file"], entry["name"], message)

    if found.unmatched.first is not None:
        yield finding(
            "nonfinite",
            "error",
            f"{found.unmatched.total:,} NaN or Inf on one side only, first at {words.index(found.unmatched.first)}",
        )
    if found.over.first is not None:
        share = f"{found.over.total:,} of {words.count(entry['elements'], 'value')} different"
        flags = " or ".join(f"--{flag} {value:g}" for flag, value in entry["passes_with"].items() if value)
        yield finding(
            "different",
            "error",
            f"{share}, by up to {words.number(found.absolute.error, 3)}" + f". {flags} would pass" * bool(flags),
        )
    if found.shared:
        yield finding("nonfinite", "warning", f"{found.shared:,} NaN or Inf, the same on both sides")
