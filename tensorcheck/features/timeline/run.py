"""Everything that is gathered from a run's checkpoints, before the run is judged as a whole."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.core.findings import Fate, Finding, Item, Kind
from tensorcheck.core.wide import Number
from tensorcheck.features.timeline.series import Series, holds_a_model
from tensorcheck.files.formats.common.rules import NONFINITE, PYTHON_FLOAT, SUSPECT_NUMBER, UNKNOWN_DATA
from tensorcheck.inspection import Scanned
from tensorcheck.inspection.examine import Examined
from tensorcheck.inspection.inputs import Inputs
from tensorcheck.inspection.value_rules import ABSENT_CHUNKS, SPREADING, SUSPECT_SCALE

_LARGEST_TIME = 1e300  # Arithmetic on a step or a time beyond this could overflow float64.


class Impact(Enum):
    """How a finding affects the choice of a checkpoint to resume from."""

    NONFINITE = auto()  # A NaN or Inf, which rules out its checkpoint and all later ones.
    FAILURE = auto()  # A failed --assert or another broken rule, which does the same.
    LASTING_WARNING = auto()  # A warning that does the same.
    LOCAL_WARNING = auto()  # A warning that rules out only the checkpoints that it was found in.
    NONE = auto()


class Event(NamedTuple):
    """A finding, with the position in the run at which it begins."""

    position: int
    impact: Impact
    finding: Finding
    series: Series | None = None


@dataclass(slots=True)
class Snapshot:
    """The state of a run at one position: a checkpoint, a group within a file, or an index of an axis."""

    path: str
    step: int | None
    time: float | None = None
    is_final: bool = False  # Whether it is a final model or a `last` checkpoint, which has no step in its name.
    is_unreadable: bool = False
    has_warning: bool = False
    has_failure: bool = False  # Whether it breaks a rule other than those on NaN and Inf.
    other_nonfinite: int = 0  # Findings of NaN or Inf outside any Series, as in Python numbers.
    tensors: int = 0
    nan: int = 0
    inf: int = 0
    global_norm: Number = 0
    coordinate: str = ""  # For an index of an axis, such as "time=48 h".

    def path_in(self, file: str) -> str:
        """This snapshot's path within one of its files. Along an axis, each variable may have a file of its own."""
        return f"{file}:{self.coordinate}" if self.coordinate else file


@dataclass
class Run:
    snapshots: list[Snapshot] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    inventory: list[Item] = field(default_factory=list)
    accepted: list[Finding] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)  # An ordered set.
    _holds_a_model: dict[str, bool] = field(default_factory=dict)  # By the path of a file.
    _reported: set[Hashable] = field(default_factory=set)

    def series_for(self, key: str, examined: Examined, size: int) -> Series:
        """The series with this key, which is created at its first use."""
        if key not in self.series:
            file = examined.each.file
            if file.path not in self._holds_a_model:
                self._holds_a_model[file.path] = holds_a_model(file)
            self.series[key] = Series(key, examined.tensor, size, file_holds_a_model=self._holds_a_model[file.path])
        return self.series[key]

    def report_once(self, subject: Hashable, event: Event) -> None:
        """Keeps only the first event on a subject, since later checkpoints usually repeat it."""
        if subject not in self._reported:
            self._reported.add(subject)
            self.events.append(event)

    def add_inventory(self, path: str, inputs: Inputs, scanned: Scanned) -> None:
        """Takes over a scan's inventory, accepted findings and notes.

        A long run has too many tensors to list, so one item for the checkpoint stands for all that were checked.
        """
        report = scanned.report
        unchecked = (item for item in report.inventory if item.fate in (Fate.FAILED, Fate.NOT_READ, Fate.UNKNOWN))
        self.inventory += [item._replace(file=item.file or path) for item in unchecked]
        if not report.errors:
            self.inventory.append(Item(Fate.CHECKED, path, None))
        self.accepted += [finding for finding in report.accepted or () if finding.rule is not SPREADING]
        # Every checkpoint has a file without tensors, such as scheduler.pt. The guesses name a flag that only scan has.
        unwanted_notes = {*inputs.empty_files, *scanned.suspicion_notes}
        self.notes |= dict.fromkeys(note for note in report.notes if note not in unwanted_notes)

    def add_findings(self, position: int, findings: Iterable[Finding]) -> None:
        """Turns a scan's findings into events. The caller reports the NaN and Inf of a Series itself."""
        snapshot = self.snapshots[position]
        for finding in findings:
            subject = finding.rule, finding.tensor
            if finding.rule is SPREADING:  # That is judged over the whole run.
                continue
            if finding.rule in (NONFINITE, PYTHON_FLOAT):
                snapshot.other_nonfinite += 1
                self.report_once(subject, Event(position, Impact.NONFINITE, finding))
            elif finding.rule.kind is Kind.FACT:
                snapshot.has_failure = True
                self.report_once(subject, Event(position, Impact.FAILURE, finding))
            elif finding.rule is SUSPECT_NUMBER:
                if position == 0:  # A number that starts as Inf, as a best loss does, has just not been set yet.
                    self._reported.add(subject)
                self.report_once(subject, Event(position, Impact.LASTING_WARNING, finding))
            elif finding.rule in (SUSPECT_SCALE, ABSENT_CHUNKS):
                snapshot.has_warning = True
                self.events.append(Event(position, Impact.LOCAL_WARNING, finding))
            elif finding.rule is not UNKNOWN_DATA:
                self.events.append(Event(position, Impact.NONE, finding))

    def times(self) -> Array:
        """The time of each snapshot, for growth rates. Without rising times, its step is used, or else its position.

        Final checkpoints have neither, and follow at the last interval.
        """
        numbered = [each for each in self.snapshots if not each.is_final]
        for values in ([each.time for each in numbered], [each.step for each in numbered]):
            known = [value for value in values if value is not None]
            is_rising = all(earlier < later < _LARGEST_TIME for earlier, later in pairwise(known))
            if is_rising and len(known) == len(numbered) > 1:
                after_last = np.arange(1, len(self.snapshots) - len(known) + 1) * float(known[-1] - known[-2])
                return np.concatenate([np.array(known, float), known[-1] + after_last])
        return np.arange(len(self.snapshots), dtype=float)
