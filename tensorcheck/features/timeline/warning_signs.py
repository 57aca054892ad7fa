"""Turns the growth, the defects and the bad metrics of a gathered run into events."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tensorcheck.core.errors import ReadError
from tensorcheck.core.findings import Finding
from tensorcheck.features.timeline.growth import CLEARLY_LARGER, growth_of, usual_sizes
from tensorcheck.features.timeline.metric_trends import BadReading, after_previous, bad_readings
from tensorcheck.features.timeline.missing_tensors import defects_of
from tensorcheck.features.timeline.rules import BadMetric, Defect, DefectiveTensor, GrownTensor, Growth, Metric, Reading
from tensorcheck.features.timeline.run import Event, Impact, Run
from tensorcheck.features.timeline.series import Series
from tensorcheck.inspection import coordinates
from tensorcheck.measure import Engine
from tensorcheck.measure.locate import first_above, locate_above
from tensorcheck.policy import Policy, judge

_MAX_LOCATED = 3  # Locating the large values takes a second read, so it is done only for the first findings.
_JUST_BELOW = 0.999  # A search for values above this share of absmax finds the largest one, in spite of rounding.


def growth_events(run: Run, first_nonfinite: int, policy: Policy, engine: Engine) -> Iterator[Event]:
    """Growth that begins by the position of the first NaN or Inf. Later growth is only a consequence of that."""
    times, usual = run.times(), usual_sizes(run.series.values())
    found = [
        (series, growth)
        for series in run.series.values()
        if not series.is_bookkeeping
        for growth in growth_of(series, times, usual)
        if growth.onset <= first_nonfinite
    ]
    for rank, (series, growth) in enumerate(sorted(found, key=lambda pair: (pair[1].onset, -pair[1].factor))):
        file, name = _file_and_name(run, series, growth.onset)
        where = _locate_large_values(series, growth, policy, engine) if rank < _MAX_LOCATED else ""
        grown = GrownTensor(file, name, series.key, growth, run.snapshots[growth.confirmed_at].path, where)
        for finding in _unaccepted_findings(run, grown, policy):
            for snapshot in run.snapshots[growth.onset :] if growth.is_blow_up else ():
                snapshot.has_failure = True
            yield Event(growth.onset, Impact.LASTING_WARNING, finding, series)


def _unaccepted_findings(run: Run, result: object, policy: Policy) -> Iterator[Finding]:
    """Judges a result. A finding that the policy accepts goes to `run.accepted`, and rules out no checkpoint."""
    for finding in judge([result], policy):
        if policy.accepts(finding):
            run.accepted.append(finding)
        else:
            yield finding


def _file_and_name(run: Run, series: Series, position: int) -> tuple[str, str]:
    location = series.location_at(position)
    return run.snapshots[position].path_in(location.file), location.name


def _locate_large_values(series: Series, growth: Growth, policy: Policy, engine: Engine) -> str:
    """Says where in the tensor the large values lie, by reading its checkpoint again. Returns "" if it cannot."""
    if growth.measure == "the norm" or series.size == 1:
        return ""
    location, absmax = series.location_at(growth.confirmed_at), series.history.absmax
    below_largest = _JUST_BELOW * absmax[growth.confirmed_at]
    for each in location.checkpoint.open(policy.selection, engine).selected():
        if (each.file.path, each.tensor.name) == (location.file, location.name):
            with suppress(ReadError, OSError):  # A job that is still running may have deleted this checkpoint by now.
                if location.axis is None:
                    above_healthy = CLEARLY_LARGER * np.nanmax(absmax[: growth.onset])
                    return locate_above(each.tensor, min(above_healthy, below_largest))
                box = coordinates.step_box(each.tensor, location.axis, growth.confirmed_at - location.start)
                index = first_above(each.tensor, below_largest, box)
                return f"largest at {coordinates.describe_index(each.file, each.tensor, index)}"
    return ""


def defect_events(run: Run, policy: Policy) -> Iterator[Event]:
    """One event for each defect, except that tensors which go absent in the same checkpoint share one."""
    should_be_complete = np.array([not (each.is_final or each.is_unreadable) for each in run.snapshots])
    groups: dict[tuple[int, str, str], list[tuple[Series, Defect]]] = {}
    for series in run.series.values():
        for defect in defects_of(series, should_be_complete):
            if series.has_judged_gaps and defect.kind in ("gaps", "empty"):
                continue
            subject = "" if defect.kind == "absent" else series.key
            groups.setdefault((defect.positions[0], defect.kind, subject), []).append((series, defect))
    for (position, kind, _), group in sorted(groups.items()):
        series, defect = group[0]
        if kind == "absent":
            file, name = run.snapshots[position].path, series.key
        else:
            file, name = _file_and_name(run, series, position)
        for finding in _unaccepted_findings(run, DefectiveTensor(file, name, defect, len(group) - 1), policy):
            for affected in {at for _, each in group for at in each.positions}:
                run.snapshots[affected].has_warning = True
            impact = Impact.LASTING_WARNING if kind in ("gaps", "huge") else Impact.LOCAL_WARNING
            yield Event(position, impact, finding, series)


def metric_events(run: Run, metrics: Mapping[Metric, Sequence[Reading]], policy: Policy) -> Iterator[Event]:
    """For each metric: a logged NaN loss, the spikes at which a checkpoint was saved, and the first lasting fault."""
    reported_by_scan = {(event.position, event.finding.tensor) for event in run.events}
    for metric, readings in metrics.items():
        if nans := [at for at, each in enumerate(readings) if each.is_logged_nan_loss]:
            first_nan = after_previous([each.value for each in readings], nans[0])
            yield from _bad_reading_events(run, metric, readings, first_nan, policy)
            readings = [each for each in readings if not each.is_logged_nan_loss]
        for bad in bad_readings(metric, [each.value for each in readings]):
            reading = readings[bad.at]
            is_at_a_checkpoint = bad.at + 1 == len(readings) or readings[bad.at + 1].position > reading.position
            if (bad.is_lasting or is_at_a_checkpoint) and (reading.position, reading.name) not in reported_by_scan:
                yield from _bad_reading_events(run, metric, readings, bad, policy)
            if bad.is_lasting:
                break


def _bad_reading_events(
    run: Run, metric: Metric, readings: Sequence[Reading], bad: BadReading, policy: Policy
) -> Iterator[Event]:
    reading, position = readings[bad.at], _first_affected_position(run, readings, bad)
    for finding in _unaccepted_findings(run, BadMetric(metric, reading, bad.level_before, readings[-1].value), policy):
        run.snapshots[position].has_warning = True
        run.snapshots[reading.position].has_failure |= reading.is_logged_nan_loss
        yield Event(position, Impact.LASTING_WARNING if bad.is_lasting else Impact.LOCAL_WARNING, finding)


def _first_affected_position(run: Run, readings: Sequence[Reading], bad: BadReading) -> int:
    """A logged value is a mean over the steps since the previous entry, so it affects each checkpoint saved since."""
    position = readings[bad.at].position
    previous = readings[bad.at - 1] if bad.at else None
    if not bad.is_lasting or previous is None or previous.step is None:
        return position
    saved_since = (at for at in range(previous.position, position) if (run.snapshots[at].step or 0) > previous.step)
    return next(saved_since, position)
