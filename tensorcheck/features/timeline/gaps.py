"""The gap rule over a whole run, whose steps may lie in many files."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Shape
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.findings import Finding, failed
from tensorcheck.features.timeline.run import Event, Impact, Run
from tensorcheck.files.formats.common.rules import NONFINITE, STOPS_EARLY
from tensorcheck.inspection.coordinates import describe_index
from tensorcheck.inspection.examine import Examined
from tensorcheck.inspection.gap_rule import can_be_followed
from tensorcheck.inspection.value_rules import NAN_FILL_HINT, SPREADING, spreading_message
from tensorcheck.measure import gaps
from tensorcheck.measure.gaps import Course, FollowGaps, GapHistory
from tensorcheck.policy import Policy


class _Place(NamedTuple):
    position: int
    file: str
    name: str
    words: str  # The time and place, in the file's coordinates.


@dataclass
class _Followed:
    shape: Shape  # Of one step.
    history: GapHistory = field(default_factory=GapHistory)
    steps: int = 0
    places: dict[gaps.Event, _Place] = field(default_factory=dict)  # Of the first gap and the first loss.
    files: list[tuple[int, _Place, bool]] = field(default_factory=list)  # First steps, and whether each is a position.
    has_nan: bool = False
    may_end: bool = False  # As stations may.

    def place_of_step(self, step: int) -> _Place:
        first, place, is_by_step = self.files[bisect_right(self.files, step, key=lambda each: each[0]) - 1]
        return place._replace(position=place.position + (step - first) * is_by_step)

    @property
    def last_mask(self) -> bytes:
        return next(iter(self.history.ends.values())).last.tobytes()


class GapFollower:
    def __init__(self, run: Run) -> None:
        self._run, self._followed = run, dict[tuple[str, Shape], _Followed]()

    def add(self, key: str, examined: Examined, position: int, step_axis: int | None = None) -> None:
        """Each index of `step_axis` has a position of its own. Without one, all the tensor's times share a position."""
        tensor, file, stats = examined.tensor, examined.each.file, examined.stats
        if not (tensor.may_have_gaps and tensor.size):
            return
        axis = tensor.gap_axis if step_axis is None else step_axis
        shape = gaps.cells_shape(tensor, axis)
        followed = self._followed.setdefault((key, shape), _Followed(shape))
        probe = FollowGaps(tensor.dtype, tensor.missing, tensor.nan_is_fill, axis, first_step=followed.steps)
        try:
            if (stats.missing or stats.nan or tensor.gaps) and can_be_followed(tensor):
                history = gaps.history_of(tensor, probe).with_whole_steps(shape)
            else:
                history = probe.of_mask(None, boxes.whole(tensor.shape))
        except ReadError as error:
            self._run.inventory.append(failed(file.path, tensor.name, cause_of(error)))
            return
        followed.files.append((followed.steps, _Place(position, file.path, tensor.name, ""), step_axis is not None))
        followed.history.merge(history)
        for event in {followed.history.first_gap, followed.history.first_loss} - {None, *followed.places}:
            assert event
            words = describe_index(file, tensor, gaps.index_at((event[0] - followed.steps, event[1]), axis))
            followed.places[event] = followed.place_of_step(event[0])._replace(words=words)
        followed.steps += 1 if axis is None else tensor.shape[axis]
        followed.has_nan |= bool(tensor.nan_is_fill and (stats.nan or tensor.unwritten))
        followed.may_end |= tensor.is_at_stations or tensor.role == "coordinate" or bool(tensor.clock)

    def events(self, policy: Policy) -> Iterator[Event]:
        """Call it when the run is complete."""
        courses = {key: each.history.course(each.steps) for key, each in self._followed.items()}
        masks = {(each.shape, each.last_mask) for key, each in self._followed.items() if courses[key] is Course.FIXED}
        stopped = {event.finding.tensor for event in self._run.events if event.finding.rule is STOPS_EARLY}
        for (key, shape), followed in self._followed.items():
            history, course = followed.history, courses[key, shape]
            is_mask = course is Course.FIXED or (followed.steps == 1 and (shape, followed.last_mask) in masks)
            is_reported = not history.loses_cells and followed.files[-1][1].name in stopped
            if course is Course.SPREADING and not (followed.may_end or is_reported):
                yield from self._event(key, followed, *_spreading(followed), policy)
            elif followed.has_nan and not (is_mask or policy.allow_fill) and history.first_gap:
                yield from self._event(key, followed, *_moving(followed.places[history.first_gap]), policy)

    def _event(self, key: str, followed: _Followed, place: _Place, finding: Finding, policy: Policy) -> Iterator[Event]:
        run, series = self._run, self._run.series.get(key)
        finding = finding._replace(file=run.snapshots[place.position].path_in(place.file))
        if series:
            series.has_judged_gaps = True
        if policy.accepts(finding):
            run.accepted.append(finding)
        elif followed.has_nan and series:
            counts, onset = series.history.gaps, place.position
            usual = counts[onset - 1] if onset and finding.rule is SPREADING else 0
            series.history.nonfinite[onset:] += np.maximum(counts[onset:] - np.nan_to_num(usual), 0)
            run.snapshots[onset].other_nonfinite += not series.history.nonfinite[onset]
            yield Event(onset, Impact.NONFINITE, finding, series)
        else:
            for snapshot in run.snapshots[place.position :]:
                snapshot.has_failure = True
            yield Event(place.position, Impact.NONFINITE if followed.has_nan else Impact.FAILURE, finding, series)


def _spreading(followed: _Followed) -> tuple[_Place, Finding]:
    history = followed.history
    if history.loses_cells and history.first_loss:
        place = followed.places[history.first_loss]
        return place, SPREADING.finding(place.file, place.name, spreading_message(place.words))
    place = followed.place_of_step(history.last_present + 1)
    return place, SPREADING.finding(place.file, place.name, "every value is missing from here to the end")


def _moving(place: _Place) -> tuple[_Place, Finding]:
    message = f"first NaN at {place.words}"
    return place, NONFINITE.finding(place.file, place.name, message, hint=NAN_FILL_HINT, kinds=["nan"])
