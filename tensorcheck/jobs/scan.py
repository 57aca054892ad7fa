"""Measures every selected tensor, and judges it."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorcheck.checks import oddities
from tensorcheck.checks.demands import Covered
from tensorcheck.checks.policy import Policy
from tensorcheck.checks.table import conclude, judge
from tensorcheck.checks.values import Examined
from tensorcheck.core.entries import FileEntry, Totals
from tensorcheck.core.report import Report
from tensorcheck.core.selection import Selected, Selection
from tensorcheck.jobs import listing
from tensorcheck.jobs.examine import Subject, apply_rule, examine
from tensorcheck.jobs.inputs import Inputs, open_paths, unselected_note
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.probes import Measured, survey
from tensorcheck.measure.structure import zero_rows
from tensorcheck.storage.stores import open_handles


class Scan(NamedTuple):
    config: str | None
    totals: Totals
    files: Sequence[FileEntry]


class Scanned(NamedTuple):
    report: Report[Scan]
    examined: Mapping[Selected, Examined]


def scan_paths(
    paths: Sequence[str], selection: Selection, policy: Policy, engine: Engine, *, detail: bool = False
) -> Report[Scan]:
    with open_handles():
        return scan(open_paths(paths, selection, engine), policy, engine, detail=detail).report


def scan(inputs: Inputs, policy: Policy, engine: Engine, *, detail: bool = False) -> Scanned:
    selected = inputs.selected()
    measured = dict(zip(selected, survey([each.tensor for each in selected], engine, detail=detail), strict=True))
    subjects = [Subject(each, each.tensor, result) for each, result in measured.items() if isinstance(result, Measured)]
    outcomes = measured | examine(subjects, policy, engine)
    examined = {each: seen for each, seen in outcomes.items() if isinstance(seen, Examined)}
    failures = {name: why.message for each, why in outcomes.items() if isinstance(why, Failure) for name in each.names}
    totals = listing.totals(examined.values())

    results: list[object] = [part for seen in examined.values() for part in seen.suspicions]
    results.append(totals)
    odd = _oddities(examined.values(), engine)
    for rule in policy.rules:
        results += apply_rule(rule, policy, inputs.files, examined, totals.global_norm, odd)
    sparse = {at: each for at, each in enumerate(results) if isinstance(each, Covered) and each.may_have_zero_rows}
    rows = engine.attempt(partial(zero_rows, covered.tensor) for covered in sparse.values())
    for (at, covered), found in zip(sparse.items(), rows, strict=True):
        if isinstance(found, Failure):
            failures[covered.tensor] = found.message
        else:
            results[at] = covered._replace(zero_rows=found)

    inventory = inputs.inventory(examined, failures) + inputs.refusals(selected)
    inventory += inputs.audit(engine, inventory)
    body = Scan(policy.source, totals, listing.file_entries(inputs.files, examined.values()))
    notes = inputs.notes + unselected_note(inputs.names, sum(len(each.names) for each in selected))
    notes += oddities.notes_on(odd)
    return Scanned(conclude("scan", body, inventory, inputs.findings + judge(results, policy), notes, policy), examined)


def _oddities(examined: Collection[Examined], engine: Engine) -> dict[Selected, oddities.Oddity]:
    suspects = [seen for seen in examined if oddities.may_have_zero_codes(seen)]
    codes = zip(suspects, survey([seen.tensor.stored for seen in suspects], engine), strict=True)
    zeroed = {
        seen.each
        for seen, found in codes
        if isinstance(found, Measured) and found.stats.zeros == seen.tensor.stored.size
    }
    return oddities.oddities(examined, zeroed)
