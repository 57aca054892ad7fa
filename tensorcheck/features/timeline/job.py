"""Answers "my run went wrong: when, where, and which checkpoint is safe?"."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorcheck.core import locations, words
from tensorcheck.core.dtypes import Array
from tensorcheck.core.findings import Finding
from tensorcheck.features.timeline import warning_signs
from tensorcheck.features.timeline.along_axis import AxisGatherer, only_time_axis
from tensorcheck.features.timeline.gather import Gatherer
from tensorcheck.features.timeline.optimizer_state import Owner
from tensorcheck.features.timeline.order import RunFiles, checkpoints_at, checkpoints_in_memory
from tensorcheck.features.timeline.request import Request
from tensorcheck.features.timeline.results import Checkpoint, RunSummary, SeriesEntry, Status, Timeline
from tensorcheck.features.timeline.rules import BLOW_UP, GROWTH, JUMP, Metric, Reading
from tensorcheck.features.timeline.run import Event, Impact, Run, Snapshot
from tensorcheck.features.timeline.series import Series
from tensorcheck.features.timeline.view import VIEW
from tensorcheck.inspection.inputs import paths_in
from tensorcheck.measure import Engine
from tensorcheck.policy import Policy, PolicyRule, build_report
from tensorcheck.policy.flags import conditions
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime

_RULES_OUT_LATER_CHECKPOINTS = (Impact.NONFINITE, Impact.FAILURE, Impact.LASTING_WARNING)


def run(request: Request, runtime: Runtime) -> Report[Timeline]:
    policy, engine = request.policy(), runtime.engine
    assertions = [PolicyRule(conditions=[condition]) for condition in conditions(request.assert_)]
    if paths := paths_in(request.source):
        files = checkpoints_at([locations.location(path) for path in paths], policy.selection.exclude_files)
    else:
        files = checkpoints_in_memory(request.source, has_step_axis=request.axis is not None)
    if request.axis is None:
        gatherer = Gatherer(policy, assertions, engine)
    else:
        gatherer = AxisGatherer(policy, assertions, engine, str(request.axis))
    is_only_checkpoint = len(files.checkpoints) == 1
    for checkpoint in files.checkpoints:
        inputs = checkpoint.open(policy.selection, engine)
        if is_only_checkpoint and paths and request.axis is None and (axis := only_time_axis(inputs)):
            gatherer = AxisGatherer(policy, assertions, engine, axis)
        gatherer.add(checkpoint, inputs, is_only_checkpoint=is_only_checkpoint)
        runtime.files.close_handles()  # A job that is still running must be able to free the disk of old checkpoints.
    return _judge_run(gatherer, files, policy, engine).shown_with(VIEW)


def _judge_run(gatherer: Gatherer, files: RunFiles, policy: Policy, engine: Engine) -> Report[Timeline]:
    run, metrics, owners = gatherer.run, gatherer.metrics.readings, gatherer.slots.owners(gatherer.run.series)
    for series in run.series.values():
        series.run_length = len(run.snapshots)

    run.events += list(gatherer.gaps.events(policy))
    first_nonfinite = _first_position(run, run.events, [Impact.NONFINITE])
    warnings = [
        *warning_signs.growth_events(run, first_nonfinite, policy, engine),
        *warning_signs.metric_events(run, metrics, policy),
        *warning_signs.defect_events(run, policy),
    ]
    events = [event for event in warnings if event.position <= first_nonfinite] + run.events
    events = sorted((_with_owner(event, owners) for event in events), key=lambda event: event.position)

    checkpoints = list(_checkpoints(run, events, metrics))
    grown = {event.series for event in events if event.finding.rule in (JUMP, GROWTH, BLOW_UP)}
    entries = [_series_entry(each, each in grown, owners.get(key, Owner())) for key, each in run.series.items()]
    body = Timeline(_summary(checkpoints, events, first_nonfinite), checkpoints, entries)
    findings = [*(event.finding for event in events), *run.accepted]
    findings += gatherer.scan_separately(files.unordered, allow_fill=policy.allow_fill) if files.unordered else []
    return build_report(
        "timeline", body, [*files.inventory, *run.inventory], findings, [*files.notes, *run.notes], policy
    )


def _first_position(run: Run, events: Sequence[Event], impacts: Sequence[Impact]) -> int:
    """The position of the first event with one of these impacts, or the length of the run if there is none."""
    return min((each.position for each in events if each.impact in impacts), default=len(run.snapshots))


def _with_owner(event: Event, owners: Mapping[str, Owner]) -> Event:
    """Adds to a finding on optimizer state which parameter that state belongs to."""
    owner = owners.get(event.series.key) if event.series else None
    if owner and owner.parameter:
        whose = f"{owner.parameter}, inferred" if owner.inferred else owner.parameter
    elif owner and owner.candidates:
        whose = f"one of {words.listing(owner.candidates, most=3)}"
    else:
        return event
    return event._replace(finding=event.finding._replace(message=f"{event.finding.message} (the state of {whose})"))


def _summary(checkpoints: Sequence[Checkpoint], events: Sequence[Event], first_nonfinite: int) -> RunSummary:
    def first(impact: Impact, until: float = math.inf) -> Finding | None:
        return next((each.finding for each in events if each.impact is impact and each.position <= until), None)

    return RunSummary(
        last_clean=next((each.path for each in reversed(checkpoints) if each.status == "clean"), None),
        first_warning=first(Impact.LASTING_WARNING, first_nonfinite) or first(Impact.LOCAL_WARNING, first_nonfinite),
        first_nonfinite=first(Impact.NONFINITE),
        first_failure=first(Impact.FAILURE),
    )


def _checkpoints(
    run: Run, events: Sequence[Event], metrics: Mapping[Metric, Sequence[Reading]]
) -> Iterator[Checkpoint]:
    first_ruled_out = _first_position(run, events, _RULES_OUT_LATER_CHECKPOINTS)
    nonfinite_counts = np.array([snapshot.other_nonfinite for snapshot in run.snapshots], int)
    for series in run.series.values():
        nonfinite_counts += series.history.nonfinite > 0
    last_values = {metric: {each.position: each.value for each in readings} for metric, readings in metrics.items()}
    for position, (snapshot, nonfinite_tensors) in enumerate(
        zip(run.snapshots, nonfinite_counts.tolist(), strict=True)
    ):
        yield Checkpoint(
            snapshot.path,
            snapshot.step,
            _status(snapshot, nonfinite_tensors, is_ruled_out=position >= first_ruled_out),
            snapshot.tensors,
            nonfinite_tensors,
            snapshot.nan,
            snapshot.inf,
            snapshot.global_norm,
            snapshot.time,
            **{metric: values.get(position) for metric, values in last_values.items()},
        )


def _status(snapshot: Snapshot, nonfinite_tensors: int, *, is_ruled_out: bool) -> Status:
    if snapshot.is_unreadable:
        return "unreadable"
    if nonfinite_tensors:
        return "nonfinite"
    if snapshot.has_failure:
        return "failed"
    return "warning" if snapshot.has_warning or is_ruled_out else "clean"


def _series_entry(series: Series, has_grown: bool, owner: Owner) -> SeriesEntry:
    return SeriesEntry(
        name=series.key,
        role="counter" if series.role == "data" and series.is_bookkeeping else series.role,
        jumped=has_grown,
        parameter=owner.parameter,
        inferred=owner.inferred,
        absmax=_nan_as_none(series.history.absmax),
        l2=_nan_as_none(series.history.l2),
        nonfinite=[None if count is None else int(count) for count in _nan_as_none(series.history.nonfinite)],
        candidates=owner.candidates or None,
    )


def _nan_as_none(values: Array) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]
