"""Answers "my run went NaN: when, where, and which checkpoint is safe?"."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from tensorcheck.checks.policy import Policy
from tensorcheck.checks.runs import Jump, Size
from tensorcheck.checks.table import conclude, judge
from tensorcheck.checks.values import Examined
from tensorcheck.core.inventory import Fate, Item
from tensorcheck.core.report import Finding, Report
from tensorcheck.core.selection import Selection
from tensorcheck.jobs.inputs import Inputs, open_paths
from tensorcheck.jobs.scan import Scan, Scanned, scan
from tensorcheck.jobs.timeline.jumps import STANDS_OUT, Series, typical_sizes
from tensorcheck.jobs.timeline.order import checkpoints, step_of
from tensorcheck.jobs.timeline.results import Checkpoint, Status, Timeline, Turns
from tensorcheck.jobs.timeline.slots import owners
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.locate import locate_above
from tensorcheck.storage.stores import open_handles

_JUMPS_LOCATED = 3


def timeline(paths: Sequence[str], selection: Selection, policy: Policy, engine: Engine) -> Report[Timeline]:
    order = checkpoints(paths, selection.exclude_files)
    run, notes = _Run(policy, engine), dict.fromkeys(order.notes)
    for parts in order.checkpoints:
        with open_handles():
            inputs = open_paths(parts, selection, engine)
            scanned = scan(inputs, policy, engine)
            run.add(parts[0], inputs, scanned)
        unremarkable = set(inputs.empty_files)  # Every checkpoint has its scheduler.pt.
        notes |= dict.fromkeys(note for note in scanned.report.notes if note not in unremarkable)
    series = [each.entry(len(run.checkpoints)) for each in run.series.values()]
    body = Timeline(run.turns, run.checkpoints, series)
    return conclude("timeline", body, order.inventory + run.inventory, run.findings, list(notes), policy)


class _Run:
    def __init__(self, policy: Policy, engine: Engine) -> None:
        self.policy, self.engine = policy, engine
        self.series: dict[str, Series] = {}
        self.checkpoints: list[Checkpoint] = []
        self.turns = Turns(None, None, None)
        self.inventory: list[Item] = []
        self.findings: list[Finding] = []
        self._odd_numbers: set[str | None] = set()

    def add(self, path: str, inputs: Inputs, scanned: Scanned) -> None:
        report = scanned.report
        # A long run has too many tensors to list: the checkpoint stands for those that were checked.
        self.inventory += [
            item._replace(file=item.file or path)
            for item in report.inventory
            if item.fate in (Fate.FAILED, Fate.NOT_READ)
        ]
        if not report.errors:
            self.inventory.append(Item(Fate.CHECKED, path, None))
        new, signs, spread = self._follow(path, inputs, scanned)
        numbers = self._new_odd_numbers(report)
        last_clean, first_warning, first_nonfinite = self.turns
        if not first_nonfinite:
            self.findings += signs
            first_warning = first_warning or next(iter(signs + numbers), None)
        warnings = [each for each in report.findings if each.severity == "warning"]
        self.findings += new + numbers + [each for each in warnings if each.rule not in ("python-float", "not-checked")]
        first_nonfinite = first_nonfinite or next(iter(new), None)
        if not (first_warning or first_nonfinite or report.errors):
            last_clean = path
        self.turns = Turns(last_clean, first_warning, first_nonfinite)

        status: Status = "warning" if signs or numbers or first_warning else "clean"
        if report.errors:
            status = "unreadable"
        elif spread:
            status = "nonfinite"
        totals = report.body.totals
        inf = totals.posinf + totals.neginf
        self.checkpoints.append(
            Checkpoint(path, step_of(path), status, totals.tensors, spread, totals.nan, inf, totals.global_norm)
        )

    def _follow(self, path: str, inputs: Inputs, scanned: Scanned) -> tuple[list[Finding], list[Finding], int]:
        """The tensors that have just gone bad, those that have jumped, and how many are bad in all."""
        failures = {(finding.file, finding.tensor): finding for finding in scanned.report.failures}
        position, typical, slots = (
            len(self.checkpoints),
            typical_sizes(self.series.values()),
            owners(list(inputs.files)),
        )
        new, jumps, spread = [], [], 0
        for key, seen in _followed(inputs, scanned, step_of(path)):
            series = self.series.setdefault(key, Series(key, seen.tensor.role))
            series.owner = series.owner or slots.get(seen.tensor.name)
            jump = Jump(seen.each, series.peak, Size(float(seen.stats.absmax), float(seen.stats.norm.value)))
            if failure := failures.get((seen.each.file.path, seen.tensor.name)):
                if not series.bad:
                    new.append(_with_owner(failure, series))
                series.bad[position] = max(seen.stats.nonfinite, 1)
                spread += 1
            elif series.is_sign(jump, typical):
                series.jumped = True
                jumps.append((jump, series))
            series.record(position, jump.now)
        signs = []
        for rank, (jump, series) in enumerate(sorted(jumps, key=lambda pair: -pair[0].ratio)):
            found = judge([self._located(jump) if rank < _JUMPS_LOCATED else jump], self.policy)
            signs += [_with_owner(finding, series) for finding in found]
        return new, signs, spread

    def _located(self, jump: Jump) -> Jump:
        if jump.in_norm or jump.each.tensor.size == 1:
            return jump
        (where,) = self.engine.attempt([partial(locate_above, jump.each.tensor, STANDS_OUT * jump.before.absmax)])
        return jump if isinstance(where, Failure) else jump._replace(where=where)

    def _new_odd_numbers(self, report: Report[Scan]) -> list[Finding]:
        """Python numbers that have gone NaN or Inf. `best = inf` in the first checkpoint is only a start."""
        odd = [each for each in report.findings if each.rule == "python-float" and each.tensor not in self._odd_numbers]
        self._odd_numbers.update(finding.tensor for finding in odd)
        return [each for each in odd if self.checkpoints or each.data not in (math.inf, -math.inf)]


def _followed(inputs: Inputs, scanned: Scanned, step: int | None) -> Iterator[tuple[str, Examined]]:
    """The float tensors, each under a key that is the same in every checkpoint."""
    counts = Counter(inputs.names)
    for seen in scanned.examined.values():
        name, relative = seen.tensor.name, inputs.files[seen.each.file].relative
        if not seen.tensor.dtype.inexact:
            continue
        if len(counts) == 1 and relative.startswith(f"{name}."):  # It is named after its file.
            yield "tensor", seen
        elif counts[name] > 1:
            yield re.sub(rf"(?<!\d)0*{step}(?!\d)", "*", relative) + f":{name}", seen
        else:
            yield name, seen


def _with_owner(finding: Finding, series: Series) -> Finding:
    if not series.owner:
        return finding
    owner = f"{series.owner.parameter}, inferred" if series.owner.inferred else series.owner.parameter
    return finding._replace(message=f"{finding.message} (the state of {owner})")
