"""Scans a run's checkpoints in turn. A checkpoint is a set of files, or one group within a file."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tensorcheck.core import axes, words
from tensorcheck.core.findings import Finding, Kind
from tensorcheck.features.timeline.gaps import GapFollower
from tensorcheck.features.timeline.keys import TensorKeys
from tensorcheck.features.timeline.metrics import MetricReader
from tensorcheck.features.timeline.optimizer_state import SlotMatcher
from tensorcheck.features.timeline.order import CheckpointFiles
from tensorcheck.features.timeline.run import Event, Impact, Run, Snapshot
from tensorcheck.features.timeline.series import Location, Series
from tensorcheck.features.timeline.step_groups import StepGroup, step_groups
from tensorcheck.files.formats.common.rules import NONFINITE, SUSPECT_NUMBER, UNKNOWN_DATA
from tensorcheck.inspection import Scanned, listing, scan
from tensorcheck.inspection.examine import Examined
from tensorcheck.inspection.inputs import Inputs, open_paths
from tensorcheck.inspection.policy_rules import MatchedRule, MatchedTensor
from tensorcheck.measure import Engine
from tensorcheck.policy import Policy, PolicyRule, judge


class Gatherer:
    """Builds a `Run` from the checkpoints that are added to it.

    Each of the `assertions` holds one --assert condition. They are kept out of the policy, since a scan would apply
    them to all the steps of a file at once.
    """

    def __init__(self, policy: Policy, assertions: Sequence[PolicyRule], engine: Engine) -> None:
        self.policy, self.assertions, self.engine = policy._replace(strict=False, allow_fill=True), assertions, engine
        self.run, self.metrics, self.slots = Run(), MetricReader(), SlotMatcher()
        self.keys = TensorKeys(joins_unnamed_tensors=True)
        self.gaps = GapFollower(self.run)  # It judges the declared gaps, which no one checkpoint's scan can.

    def add(self, checkpoint: CheckpointFiles, inputs: Inputs, *, is_only_checkpoint: bool) -> None:
        scanned = scan(inputs, self.policy, self.engine)
        self.run.add_inventory(checkpoint.paths[0], inputs, scanned)
        if is_only_checkpoint and len(inputs.files) == 1 and (groups := step_groups(scanned.examined)):
            self._add_groups(checkpoint, scanned, groups)
            return
        position, is_unreadable = len(self.run.snapshots), bool(scanned.report.errors)
        tensors = {
            key: scanned.examined[each] for each, key in self.keys.of(checkpoint, inputs, scanned.examined).items()
        }
        self.metrics.read_python_numbers(position, checkpoint.step, inputs)
        self.run.inventory += self.metrics.read_logs(position, inputs)
        snapshot = Snapshot(checkpoint.name, checkpoint.step, checkpoint.time, checkpoint.is_final, is_unreadable)
        self._add_snapshot(snapshot, checkpoint, tensors, scanned.report.findings)
        self.run.add_findings(position, self._infinite_python_numbers(inputs))
        self.slots.add({key: examined.each for key, examined in tensors.items()})
        if is_only_checkpoint and not is_unreadable:
            advice = f"If it holds many steps, pass --axis {_time_dimension(inputs) or 0}"
            self.run.notes[f"This is one checkpoint, so nothing was compared. {advice}"] = None

    def _add_groups(self, checkpoint: CheckpointFiles, scanned: Scanned, groups: Sequence[StepGroup]) -> None:
        """Adds a snapshot for each group. Tensors outside the groups, such as a mesh, are checked with the first."""
        findings_by_tensor: dict[str | None, list[Finding]] = {}
        for finding in scanned.report.findings:
            findings_by_tensor.setdefault(finding.tensor, []).append(finding)
        grouped = {each.tensor.name for group in groups for each in group.keys}
        outside = {each.tensor.name: each for each in scanned.examined.values() if each.tensor.name not in grouped}
        outside_findings = [each for name, found in findings_by_tensor.items() if name not in grouped for each in found]
        damaged = [item.tensor for item in scanned.report.errors]
        for group in groups:
            tensors = {key: scanned.examined[each] for each, key in group.keys.items()}
            findings = [finding for each in group.keys for finding in findings_by_tensor.get(each.tensor.name, [])]
            if group is groups[0]:
                tensors, findings = outside | tensors, outside_findings + findings
            is_unreadable = any(name is None or f"{name}/".startswith(f"{group.path}/") for name in damaged)
            path = f"{checkpoint.paths[0]}:{group.path}"
            snapshot = Snapshot(path, group.name.step, group.name.time, is_unreadable=is_unreadable)
            self._add_snapshot(snapshot, checkpoint, tensors, findings)

    def _add_snapshot(
        self,
        snapshot: Snapshot,
        checkpoint: CheckpointFiles,
        tensors: Mapping[str, Examined],
        findings: Collection[Finding],
    ) -> None:
        run, position, totals = self.run, len(self.run.snapshots), listing.totals(tensors.values())
        snapshot.tensors, snapshot.global_norm = totals.tensors, totals.global_norm
        snapshot.nan, snapshot.inf = totals.nan, totals.posinf + totals.neginf
        run.snapshots.append(snapshot)
        self.metrics.read_scalar_tensors(position, snapshot.step, tensors.values())
        nonfinite_findings = {(each.file, each.tensor): each for each in findings if each.rule is NONFINITE}
        run.add_findings(position, (each for each in findings if each.rule is not NONFINITE))
        for key, examined in tensors.items():
            file, tensor, stats = examined.each.file, examined.tensor, examined.stats
            finding = nonfinite_findings.pop((file.path, tensor.name), None)
            self.gaps.add(key, examined, position)
            if tensor.dtype.inexact or finding:
                series = run.series_for(key, examined, tensor.size)
                gaps = (
                    stats.missing
                    + examined.entries[0].unwritten
                    + (stats.nan if examined.each.tensor.nan_is_fill else 0)
                )
                nonfinite = max(stats.nonfinite, 1) if finding else 0
                series.add(Location(position, checkpoint, file.path, tensor.name), stats, nonfinite, gaps)
            if finding:
                run.report_once(("nonfinite", key), Event(position, Impact.NONFINITE, finding, run.series[key]))
        run.add_findings(position, nonfinite_findings.values())
        for rule in self.assertions:
            applied = MatchedRule(rule, [], [examined.each for examined in tensors.values()], totals.global_norm)
            self.check_assertion(position, None, applied)
            for key, examined in tensors.items():
                if assertion_applies(rule, examined, run.series.get(key)):
                    covered = MatchedTensor(applied, examined.each.file.path, examined.tensor, examined.entries[0])
                    self.check_assertion(position, key, covered)

    def _infinite_python_numbers(self, inputs: Inputs) -> Iterator[Finding]:
        """A scan tolerates a Python Inf, but in a run it is suspect if the number was finite before."""
        for file in inputs.files:
            for name, value in file.tolerated_numbers.items():
                finding = SUSPECT_NUMBER.finding(
                    file.path, name, f"this Python number has become {words.number(value)}"
                )
                if self.policy.selection.selects(name) and not self.policy.accepts(finding):
                    yield finding

    def scan_separately(self, paths: Sequence[str], *, allow_fill: bool) -> list[Finding]:
        """Scans the files of a run's folder that have no place in its order, such as best.pt."""
        inputs = open_paths(paths, self.policy.selection, self.engine)
        selection = self.policy.selection._replace(staged=True)  # Then it is no error if they hold nothing selected.
        scanned = scan(inputs._replace(selection=selection), self.policy._replace(allow_fill=allow_fill), self.engine)
        self.run.add_inventory(paths[0], inputs, scanned)
        return [finding for finding in scanned.report.findings if finding.rule is not UNKNOWN_DATA]

    def check_assertion(self, position: int, key: str | None, result: MatchedRule | MatchedTensor) -> None:
        """Judges an --assert at one position, for the tensor with this key, or with None for the whole checkpoint."""
        snapshot = self.run.snapshots[position]
        for finding in judge([result], self.policy):
            if finding.rule.kind is Kind.NOT_CHECKED:
                snapshot.is_unreadable = True
                self.run.report_once((finding.rule, finding.tensor), Event(position, Impact.NONE, finding))
            elif self.policy.accepts(finding):
                self.run.report_once((finding.rule, key), Event(position, Impact.NONE, finding))
            else:
                snapshot.has_failure = True
                event = Event(position, Impact.FAILURE, finding._replace(file=finding.file or snapshot.path))
                self.run.report_once((result.rule.conditions[0], key), event)


def _time_dimension(inputs: Inputs) -> str | None:
    tensors = (each.tensor for each in inputs.selected() if axes.names_of(each.tensor))
    return next((axes.names_of(each)[each.time_axis] for each in tensors if each.time_axis is not None), None)


def assertion_applies(rule: PolicyRule, examined: Examined, series: Series | None) -> bool:
    """--assert skips coordinates and times, unless --include names them or the condition tests a name or a role."""
    is_time = series is not None and series.role == "data" and series.key.lower() in ("t", "time") and series.size == 1
    is_asked_for = examined.each.opted_in or bool({"name", "role"} & set(rule.conditions[0].names))
    return is_asked_for or not (is_time or examined.tensor.role == "coordinate")
