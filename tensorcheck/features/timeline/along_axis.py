"""Scans files in which each index of an axis is a step. The steps of several files follow each other."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tensorcheck.arrays.numerics.slices import Figure, Slices
from tensorcheck.core import axes, words
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import UsageError
from tensorcheck.core.findings import Finding, Kind, failed
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor
from tensorcheck.features.timeline.gather import Gatherer, assertion_applies
from tensorcheck.features.timeline.keys import TensorKeys
from tensorcheck.features.timeline.order import CheckpointFiles
from tensorcheck.features.timeline.run import Event, Impact, Snapshot
from tensorcheck.features.timeline.series import Location
from tensorcheck.files.formats.common.rules import NONFINITE, STOPS_EARLY, UNWRITTEN
from tensorcheck.inspection import Scanned, coordinates, scan
from tensorcheck.inspection.examine import Examined
from tensorcheck.inspection.inputs import Inputs
from tensorcheck.inspection.policy_rules import MatchedRule, MatchedTensor
from tensorcheck.inspection.value_rules import LABELS, VALID_RANGE
from tensorcheck.measure import Engine
from tensorcheck.measure.locate import first_nonfinite
from tensorcheck.measure.probes import Depth, Measured
from tensorcheck.policy import Policy, PolicyRule
from tensorcheck.report.entries import TensorEntry

MAX_STEPS = 1_000_000  # The statistics of every step stay in memory, and each step is an entry of the report.
_FIGURE_OF_KIND = {"nan": Figure.NAN, "+inf": Figure.POSINF, "-inf": Figure.NEGINF}


def only_time_axis(inputs: Inputs) -> str | None:
    """The name of a single file's time dimension, if that leaves no doubt what the steps are."""
    in_time = [each.tensor for each in inputs.selected() if each.tensor.has_true_time_axis]
    found = {
        (each.dimensions[each.time_axis or 0], each.shape[each.time_axis or 0]) for each in in_time if each.dimensions
    }
    if len(inputs.files) != 1 or len(found) != 1:
        return None
    [(dimension, length)] = found
    name = dimension.removeprefix("/")
    return name if 1 < length <= MAX_STEPS and "/" not in name else None  # Groups may be steps themselves.


class AxisGatherer(Gatherer):
    """Builds a `Run` with a snapshot for each index of an axis."""

    def __init__(self, policy: Policy, assertions: Sequence[PolicyRule], engine: Engine, axis: str) -> None:
        super().__init__(policy, assertions, engine)
        self.axis, self.keys = axis, TensorKeys(joins_unnamed_tensors=False)
        self._next_position: dict[str, int] = {}  # For each key, the position after its last step so far.

    def add(self, checkpoint: CheckpointFiles, inputs: Inputs, *, is_only_checkpoint: bool) -> None:
        tensors, path = [each.tensor for each in inputs.selected()], checkpoint.paths[0]
        step_axes = _step_axes(tensors, self.axis)
        length = max((tensor.shape[axis] for tensor, axis in step_axes.items()), default=0)
        if tensors and not 0 < length <= MAX_STEPS:
            bad_length = f"the axis has {words.count(length, 'step')}, but timeline follows 1 to {MAX_STEPS:,}"
            self.run.inventory.append(
                failed(path, None, bad_length if step_axes else axes.no_such_axis_message(tensors, self.axis))
            )
            self.run.snapshots.append(Snapshot(path, None, is_unreadable=True))
            return
        _require_same_start_time(inputs.selected(), step_axes)
        counts_small = any({"zeros", "subnormal"} & set(rule.conditions[0].names) for rule in self.assertions)
        scanned = scan(inputs, self.policy, self.engine, Depth(axes=step_axes, counts_small=counts_small))
        self.run.add_inventory(path, inputs, scanned)
        keys = self.keys.of(checkpoint, inputs, scanned.measured)
        with_steps = [each for each in scanned.measured if each.tensor in step_axes]
        if not with_steps:
            self.run.snapshots.append(Snapshot(path, None, is_unreadable=True))
            return
        # A file goes on where its variables left off. One with new variables covers the same steps as earlier files.
        start = max(self._next_position.get(keys[each], 0) for each in _data_variables(with_steps))
        self._next_position |= {keys[each]: start + length for each in with_steps}
        longest = max(with_steps, key=lambda each: (each.tensor.shape[step_axes[each.tensor]], each.tensor.size))
        times = coordinates.of_axis(longest.file, longest.tensor, step_axes[longest.tensor])
        for index in range(len(self.run.snapshots) - start, length):
            label = times.describe(index)
            self.run.snapshots.append(
                Snapshot(f"{longest.file.path}:{label}", start + index, times.value(index), coordinate=label)
            )
        for snapshot in self.run.snapshots[start : start + length]:
            snapshot.is_unreadable |= bool(scanned.report.errors)
        self._add_steps(checkpoint, scanned, keys, range(start, start + length))

    def _add_steps(
        self, checkpoint: CheckpointFiles, scanned: Scanned, keys: Mapping[Selected, str], positions: range
    ) -> None:
        """Spreads the statistics and findings of a scan over the snapshots at these positions."""
        findings = scanned.report.findings
        nonfinite_findings = {(each.file, each.tensor): each for each in findings if each.rule is NONFINITE}
        slices_of: dict[Selected, Slices] = {}
        for each, examined in scanned.examined.items():
            measured = scanned.measured[each]
            step_axis = measured.slices.axis if isinstance(measured, Measured) and measured.slices else None
            self.gaps.add(keys[each], examined, positions.start, step_axis)
            if isinstance(measured, Measured) and measured.slices:
                slices_of[each] = measured.slices
                location = Location(positions.start, checkpoint, each.file.path, each.tensor.name, measured.slices.axis)
                nonfinite_finding = nonfinite_findings.pop((location.file, location.name), None)
                self._add_series(keys[each], examined, measured.slices, location, nonfinite_finding)
                _add_to_totals(self.run.snapshots[positions.start : positions.stop], each, measured.slices)
        self.run.add_findings(positions.start, nonfinite_findings.values())  # These tensors lack the axis.
        by_name = {(each.file.path, each.tensor.name): each for each in slices_of}
        for finding in (each for each in findings if each.rule is not NONFINITE):
            if subject := by_name.get((finding.file or "", finding.tensor or "")):
                for index in _affected_steps(finding, scanned.examined[subject], slices_of[subject], len(positions)):
                    self.run.add_findings(positions.start + index, [finding])
            else:
                self.run.add_findings(positions.start, [finding])
        for rule in self.assertions:
            self._check_every_step(rule, scanned, keys, slices_of, positions)

    def _check_every_step(
        self,
        rule: PolicyRule,
        scanned: Scanned,
        keys: Mapping[Selected, str],
        slices_of: Mapping[Selected, Slices],
        positions: range,
    ) -> None:
        covered = {
            each: examined
            for each, examined in scanned.examined.items()
            if assertion_applies(rule, examined, self.run.series.get(keys[each]))
        }
        for index, position in enumerate(positions):
            snapshot = self.run.snapshots[position]
            applied = MatchedRule(rule, [], covered, snapshot.global_norm)
            self.check_assertion(position, None, applied)
            for each, examined in covered.items():
                if entry := _entry_at(examined, slices_of.get(each), index):
                    path = snapshot.path_in(each.file.path)
                    self.check_assertion(position, keys[each], MatchedTensor(applied, path, examined.tensor, entry))

    def _add_series(
        self, key: str, examined: Examined, slices: Slices, location: Location, nonfinite_finding: Finding | None
    ) -> None:
        tensor, step_count = examined.tensor, slices.table.shape[1]
        if not (tensor.size and (nonfinite_finding or tensor.dtype.inexact)):
            return
        series = self.run.series_for(key, examined, tensor.size // step_count)
        missing = slices.count_of(Figure.MISSING, *([Figure.NAN] if examined.each.tensor.nan_is_fill else []))
        unwritten = series.size - slices.stored
        if examined.forbidden:
            nonfinite = _count_kinds(slices, examined.forbidden.kinds)
        else:  # A finding that cannot be traced to values applies to every step.
            nonfinite = np.full(step_count, 1 if nonfinite_finding else 0)
        series.add_slices(location, slices, nonfinite, missing + unwritten)
        if nonfinite_finding:
            index = int(np.flatnonzero(nonfinite)[0])
            position = location.start + index
            finding = nonfinite_finding._replace(
                file=self.run.snapshots[position].path_in(location.file),
                message=_describe_first_nonfinite(examined, slices, index) or nonfinite_finding.message,
            )
            self.run.report_once(("nonfinite", key), Event(position, Impact.NONFINITE, finding, series))


def _add_to_totals(snapshots: Sequence[Snapshot], selected: Selected, slices: Slices) -> None:
    nans, infs = slices.count_of(Figure.NAN), slices.count_of(Figure.POSINF, Figure.NEGINF)
    norms = slices.l2 if selected.is_clipped else np.zeros(nans.size)
    for snapshot, nan, inf, norm in zip(snapshots, nans.tolist(), infs.tolist(), norms.tolist(), strict=False):
        snapshot.tensors, snapshot.nan, snapshot.inf = snapshot.tensors + 1, snapshot.nan + nan, snapshot.inf + inf
        snapshot.global_norm = math.hypot(snapshot.global_norm, norm)


def _count_kinds(slices: Slices, kinds: Collection[str]) -> Array:
    return slices.count_of(*(_FIGURE_OF_KIND[kind] for kind in kinds))


def _describe_first_nonfinite(examined: Examined, slices: Slices, index: int) -> str | None:
    """Says where the first NaN or Inf of a step lies, and how many the step holds."""
    if not examined.forbidden:
        return None
    counts = {kind: int(_count_kinds(slices, [kind])[index]) for kind in examined.forbidden.kinds}
    kinds = [kind for kind, count in counts.items() if count]
    first = first_nonfinite(examined.tensor, kinds[:1], coordinates.step_box(examined.tensor, slices.axis, index))
    where = coordinates.describe_index(examined.each.file, examined.tensor, first)
    counted = words.listing([f"{counts[kind]:,} {LABELS[kind]}" for kind in kinds])
    return f"first {LABELS[kinds[0]]} at {where}; that step holds {counted}"


def _affected_steps(finding: Finding, examined: Examined, slices: Slices, length: int) -> Sequence[int]:
    """The indices of the axis to which a finding on a whole tensor applies. A warning is put at the last one."""
    if finding.rule.kind is not Kind.FACT:
        return [length - 1]
    step_count = slices.table.shape[1]
    if finding.rule is STOPS_EARLY and examined.absences:
        return range(min(step_count - examined.absences.last_steps, length - 1), length)
    if finding.rule is VALID_RANGE and examined.out_of_range and (first := examined.out_of_range.far.marks.first):
        # The first value in C order is also the earliest one only if the steps are the first axis.
        return range(first[0] if slices.axis == 0 else 0, length)
    if finding.rule is UNWRITTEN:
        not_stored = examined.tensor.size // step_count - slices.stored
        return np.flatnonzero(not_stored if examined.tensor.gaps else slices.count_of(Figure.MISSING)).tolist() or [0]
    return [0]


def _step_axes(tensors: Sequence[Tensor], axis: str) -> dict[Tensor, int]:
    """The tensors that have the axis of steps, each with its number of that axis.

    An axis given as a number means that axis of the largest tensor. Another tensor has the same axis if it has a
    dimension of that name, or without names, if its length there is the same.
    """
    found = axes.axes_in(tensors, axis)
    if not found or not axes.is_number(axis):
        return found
    largest = max(found, key=lambda tensor: tensor.size)
    if names := axes.names_of(largest):
        return axes.axes_in(tensors, names[found[largest]])
    length = largest.shape[found[largest]]
    vectors = {tensor: 0 for tensor in tensors if tensor.shape == (length,)}
    return vectors | {tensor: at for tensor, at in found.items() if tensor.shape[at] == length}


def _require_same_start_time(selected: Sequence[Selected], step_axes: Mapping[Tensor, int]) -> None:
    """Files whose names give no order are read as the same steps, so they must begin at the same time."""
    by_file = {
        each.file: each.tensor for each in _data_variables([each for each in selected if each.tensor in step_axes])
    }
    times = [
        coordinates.of_axis(file, tensor, step_axes[tensor]) for file, tensor in by_file.items() if len(by_file) > 1
    ]
    if len({each.describe(0) for each in times if each.values is not None}) > 1:
        examples = words.listing([file.path for file in by_file], most=3)
        raise UsageError(f"the order of {examples} is unclear: they begin at different times. Name the files in order")


def _data_variables(tensors: Sequence[Selected]) -> Sequence[Selected]:
    """The tensors other than coordinates and vectors, if there are any. Every file has its own copy of the times."""
    return [each for each in tensors if each.tensor.role != "coordinate" and len(each.tensor.shape) > 1] or tensors


def _entry_at(examined: Examined, slices: Slices | None, index: int) -> TensorEntry | None:
    """A tensor's statistics at one step, for --assert. A tensor without the axis is checked with the first step."""
    if slices is None:
        return examined.entries[0] if index == 0 else None
    if index >= slices.table.shape[1]:
        return None
    column = Slices(slices.axis, slices.table[:, index : index + 1])
    low, high, mean, std, *counts = column.table[:, 0].tolist()
    finite, nan, posinf, neginf, missing, zeros, subnormal = map(int, counts)
    shape = [length for axis, length in enumerate(examined.tensor.shape) if axis != slices.axis]
    entry = examined.entries[0]._replace(
        shape=shape,
        elements=math.prod(shape),
        nan=nan,
        posinf=posinf,
        neginf=neginf,
        missing=missing,
        unwritten=math.prod(shape) - int(column.stored[0]),
        zeros=zeros,
        subnormal=subnormal,
    )
    if not finite:
        return entry._replace(min=None, max=None, absmax=None, mean=None, std=None, l2=0.0)
    return entry._replace(min=low, max=high, absmax=max(high, -low), mean=mean, std=std, l2=float(column.l2[0]))
