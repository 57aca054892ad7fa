"""Compares the tensors of two files or folders, name by name."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import ROUND_CEILING, Context
from functools import partial
from typing import Any, NamedTuple

from tensorcheck.core import boxes, globs, locations, words
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.report import Entry, Finding, Problem, Report, Severity
from tensorcheck.core.source import Extent, Fetcher, Source
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.engine.engine import Engine, Failure
from tensorcheck.engine.plan import Job
from tensorcheck.formats.npy import stem_of
from tensorcheck.formats.stores import open_handles
from tensorcheck.jobs.inputs import Selected, Selection, check_unchanged, open_paths, report_unreadable
from tensorcheck.jobs.measure import verify_checksums
from tensorcheck.numerics.difference import Difference, Tolerance, Worst, difference


class Settings(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    prefixes: Sequence[str] = ()


class Side(NamedTuple):
    label: str
    files: Mapping[TensorFile, str]  # With their paths within the side.


class Pair(Source):
    """The same box of two tensors."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.a, self.b, self.shape = a.source, b.source, a.shape
        gaps = [
            tensor.gaps and (tensor.dtype, tensor.gaps.fill.tobytes(), list(tensor.source.blocks()))
            for tensor in (a, b)
        ]
        # Two tensors with the same gaps need not be compared there, unless the gaps hold NaN to be counted.
        self.sparse = bool(
            a.gaps and gaps[0] == gaps[1] and a.gaps.fill == a.gaps.fill and not (a.gaps.are_values and a.gaps.fill)
        )
        self.dense = bool(a.gaps) and not self.sparse

    @property
    def tile(self) -> Shape:
        return boxes.common_tile(self.a.tile, self.b.tile) if not self.sequential else self._leader.tile

    @property
    def _leader(self) -> Source:
        return self.b if self.b.sequential and not self.a.sequential else self.a

    @property
    def sequential(self) -> bool:
        return self.a.sequential or self.b.sequential

    def blocks(self) -> Iterable[Box]:
        own = self.sparse or (self._leader is self.a and not self.dense and self.tile == self.a.tile)
        return self.a.blocks() if own else super().blocks()

    def extent(self, box: Box) -> Extent | None:
        return self.a.extent(box)

    def read(self, box: Box, fetcher: Fetcher) -> Any:
        if (extent := self.b.extent(box)) and extent[0].remote:
            fetcher.spare.reach(self.b.extent(boxes.whole(self.shape)))
        return Blocks(self.a.read(box, fetcher), self.b.read(box, fetcher.spare))


class Blocks(NamedTuple):
    a: Any
    b: Any

    @property
    def nbytes(self) -> int:
        return int(self.a.nbytes + self.b.nbytes)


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
    left, right = _by_name(a, b, selection, settings.prefixes, report)
    # What an unreadable file would have held is not known to be missing.
    only_a, only_b = (
        [] if report.errors else [name for name in one if name not in other]
        for one, other in ((left, right), (right, left))
    )
    for names, held, rule, other in ((only_a, left, "extra", b), (only_b, right, "missing", a)):
        report.findings += [
            Finding(rule, "error", held[name].file.path, name, f"it is not in {other.label}") for name in names
        ]
    report.notes += _prefix_advice(only_a, only_b)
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


def _by_name(
    a: Side, b: Side, selection: Selection, prefixes: Sequence[str], report: Report
) -> list[dict[str, Selected]]:
    def stripped(name: str) -> str:
        for prefix in prefixes:
            name = name.removeprefix(prefix)
        return name

    sides = [[(stripped(t.name), file, t) for file in side.files for t in file.tensors] for side in (a, b)]
    if len(sides[0]) == len(sides[1]) == 1:
        sides[1] = [(sides[0][0][0], *sides[1][0][1:])]
    elif [file.format for side in (a, b) for file in side.files] == ["npy", "npy"] and a.files and b.files:
        first, second = (stem_of(file) for side in (a, b) for file in side.files)  # Fields are named after their file.
        own = re.compile(rf"^{re.escape(second)}(?=\.|$)")
        sides[1] = [(first + name[len(second) :] if own.match(name) else name, file, t) for name, file, t in sides[1]]
    everything = [spelling for listed in sides for name, _, tensor in listed for spelling in (name, tensor.name)]
    for pattern in selection.include:
        if not report.errors and not any(globs.matches(name, pattern) for name in everything):
            report.errors.append(
                Problem(
                    None, None, f"--include '{pattern}' matches no tensor{words.suggestion(pattern, everything[:5000])}"
                )
            )
    # A name that a folder has in several files is told apart by the file.
    repeated = {name for listed in sides for name, count in Counter(name for name, _, _ in listed).items() if count > 1}
    excluded = {
        name
        for listed in sides
        for name, _, t in listed
        if any(globs.matches_any(n, selection.exclude) for n in (name, t.name))
    }
    wanted = {
        name for listed in sides for name, _, t in listed if selection.selects(name) or selection.selects(t.name)
    } - excluded
    named: list[dict[str, Selected]] = [{}, {}]
    for side, listed, found in zip((a, b), sides, named, strict=True):
        for name, file, tensor in (item for item in listed if item[0] in wanted):
            key = f"{side.files[file]}:{name}" if name in repeated and len(a.files) + len(b.files) > 2 else name
            if found.setdefault(key, Selected(file, tensor, [tensor], False)).tensor is not tensor:
                report.errors.append(Problem(file.path, tensor.name, f"two tensors are both named {key}"))
    if left_out := len({name for listed in sides for name, _, _ in listed} - wanted):
        report.notes.append(f"{words.count(left_out, 'tensor')} not selected by --include and --exclude")
    return named


def _prefix_advice(only_a: Sequence[str], only_b: Sequence[str]) -> list[str]:
    def splits(name: str) -> list[tuple[str, str]]:
        cuts = [0, *(at + 1 for at, char in enumerate(name) if char in "./")][:4]
        return [(name[:cut], name[cut:]) for cut in cuts]

    starts: dict[str, list[str]] = {}
    for prefix, rest in (split for name in only_b[:2000] for split in splits(name)):
        starts.setdefault(rest, []).append(prefix)
    gains = Counter(
        (mine, theirs) for name in only_a[:2000] for mine, rest in splits(name) for theirs in starts.get(rest, ())[:4]
    )
    if not gains:
        return []
    best = max(gains, key=lambda pair: (gains[pair], -len("".join(pair))))
    flags = " ".join(
        f"--strip-prefix {shlex.quote(prefix)}" for prefix in sorted(best, key=len, reverse=True) if prefix
    )
    return (
        [f"The names differ by a prefix. To match them, pass {flags}"]
        if 2 * gains[best] >= min(len(only_a), len(only_b), 2000)
        else []
    )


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
