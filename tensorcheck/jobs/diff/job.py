"""Compares the tensors of two files or folders, name by name."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorcheck.checks.differences import Compared, Unpaired
from tensorcheck.checks.policy import Policy
from tensorcheck.checks.table import conclude, judge
from tensorcheck.core import locations, words
from tensorcheck.core.inventory import Fate, Item, failed, having
from tensorcheck.core.report import Report
from tensorcheck.core.selection import Selected, Selection
from tensorcheck.jobs.diff.names import Side, by_name, prefix_advice
from tensorcheck.jobs.diff.pair import Pair
from tensorcheck.jobs.diff.results import Diff, DiffTotals, entry_of
from tensorcheck.jobs.inputs import open_paths
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.plan import Job
from tensorcheck.numerics.difference import Difference, Tolerance, difference, difference_around_gaps
from tensorcheck.storage.stores import open_handles


class Settings(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    prefixes: Sequence[str] = ()

    def tolerance(self, a: Selected, b: Selected) -> Tolerance:
        is_structure = a.tensor.role == "index" and not a.tensor.dtype.inexact  # No index is nearly another.
        if is_structure or (self.rtol is None and self.atol is None):
            return Tolerance.default(a.tensor.dtype, b.tensor.dtype)
        return Tolerance(self.rtol or 0, self.atol or 0)


def open_side(path: str, selection: Selection, engine: Engine) -> Side:
    return Side(locations.location(path), open_paths([path], selection, engine))


def diff_paths(a: str, b: str, selection: Selection, settings: Settings, engine: Engine) -> Report[Diff]:
    with open_handles():
        return diff_sides(open_side(a, selection, engine), open_side(b, selection, engine), settings, engine)


def diff_sides(a: Side, b: Side, settings: Settings, engine: Engine) -> Report[Diff]:
    left, right, inventory, notes = by_name(a, b, settings.prefixes)
    lone = [Unpaired(name, each, False, b.label) for name, each in left.items() if name not in right]
    lone += [Unpaired(name, each, True, a.label) for name, each in right.items() if name not in left]
    inventory += [Item(Fate.LEFT_OUT, each.each.file.path, each.name, "it has no counterpart") for each in lone]
    if having(Fate.FAILED, inventory):
        lone = []  # What an unreadable file would have held is not known to be missing.
    elif not left and not right:
        inventory.append(failed(None, None, "nothing to compare: no tensor is selected"))

    pairs = {name: (left[name], right[name]) for name in left if name in right}
    results, compared = _compare(pairs, settings, engine), []
    for name, (first, second) in pairs.items():
        if isinstance(found := results.get(name), Failure):
            inventory.append(failed(first.file.path, name, f"here or in {second.file.path}: {found.message}"))
        else:
            inventory.append(Item(Fate.CHECKED, first.file.path, name))
            compared.append(Compared(name, first, second, b.label, found))
    compared.sort(key=_worst_first)
    for side in (a, b):
        inventory += side.inputs.audit(engine, inventory)
        if skipped := [item.tensor or "" for file in side.inputs.files for item in file.skipped]:
            notes.append(f"Not compared in {side.label}, as they are not numbers: {words.listing(skipped)}")

    entries = [entry_of(pair, pair.found) for pair in compared if pair.found]
    different = sum(bool(entry.different) for entry in entries)
    body = Diff(
        a.label, b.label, DiffTotals(len(entries), sum(entry.elements for entry in entries), different), entries
    )
    findings = a.inputs.findings + b.inputs.findings + judge([*lone, *compared], Policy())
    return conclude(
        "diff", body, inventory, findings, a.inputs.notes + b.inputs.notes + notes + prefix_advice(lone), Policy()
    )


def _compare(
    pairs: Mapping[str, tuple[Selected, Selected]], settings: Settings, engine: Engine
) -> dict[str, Difference | Failure]:
    """For the pairs whose shapes are equal."""
    jobs = {}
    for name, (a, b) in pairs.items():
        if a.tensor.shape == b.tensor.shape:
            types, missing = (a.tensor.dtype, b.tensor.dtype), (a.tensor.missing, b.tensor.missing)
            work = partial(difference, types, settings.tolerance(a, b))
            if any(fill is not None for fill in missing):
                work = partial(difference_around_gaps, types, missing, settings.tolerance(a, b))
            jobs[name] = Job(Pair(a.tensor, b.tensor), work, a.tensor.nbytes + b.tensor.nbytes)
    results = engine.fold(list(jobs.values()), "Comparing")
    return {name: result or Difference() for name, result in zip(jobs, results, strict=True)}


def _worst_first(pair: Compared) -> tuple[bool, bool, int, float]:
    found = pair.found or Difference()
    return pair.found is not None, not found.total, -found.unmatched.total, -found.error.relative_to(found.reference)
