"""All that is gathered of a run, before it is judged as a whole."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorcheck.checks.values import Examined
from tensorcheck.core.dtypes import Array
from tensorcheck.core.inventory import Fate, Item
from tensorcheck.core.report import Finding
from tensorcheck.core.wide import Number
from tensorcheck.jobs.inputs import Inputs
from tensorcheck.jobs.scan import Scanned
from tensorcheck.jobs.timeline.series import Series

_OF_VALUES = ("unwritten", "no-data", "incomplete", "zero-scale")  # Warnings that speak against a checkpoint.


class Weight(Enum):
    """What a finding means for the run."""

    NONFINITE = auto()
    FAILURE = auto()  # Of a condition.
    SIGN = auto()  # It speaks against its checkpoint, and all after it.
    DOUBT = auto()  # It speaks against its checkpoint alone.
    REMARK = auto()


class Event(NamedTuple):
    position: int
    weight: Weight
    finding: Finding
    series: Series | None = None


@dataclass(slots=True)
class Moment:
    """One checkpoint, group or index."""

    path: str
    step: int | None
    time: float | None = None
    is_final: bool = False
    is_unreadable: bool = False
    is_doubted: bool = False
    fails: bool = False  # Whether a condition does.
    tensors: int = 0
    nan: int = 0
    inf: int = 0
    global_norm: Number = 0
    tick: str = ""  # Along an axis, its coordinate.

    def within(self, file: str) -> str:
        """Each variable may have a file of its own."""
        return f"{file}:{self.tick}" if self.tick else file


@dataclass
class Run:
    moments: list[Moment] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    inventory: list[Item] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    _told: set[Hashable] = field(default_factory=set)

    def series_for(self, key: str, seen: Examined, size: int) -> Series:
        if key not in self.series:
            self.series[key] = Series.of(key, seen.tensor, seen.each.file.format, size)
        return self.series[key]

    def tell_once(self, subject: Hashable, event: Event) -> None:
        if subject not in self._told:
            self._told.add(subject)
            self.events.append(event)

    def account_for(self, path: str, inputs: Inputs, scanned: Scanned) -> None:
        """A long run has too many tensors to list: the checkpoint stands for those that were checked."""
        report, guesses = scanned.report, scanned.guesses  # Those name a flag that only scan has.
        unchecked = (item for item in report.inventory if item.fate in (Fate.FAILED, Fate.NOT_READ))
        self.inventory += [item._replace(file=item.file or path) for item in unchecked]
        if not report.errors:
            self.inventory.append(Item(Fate.CHECKED, path, None))
        unremarkable = set(inputs.empty_files)  # Every checkpoint has its scheduler.pt.
        self.notes |= dict.fromkeys(note for note in report.notes if note not in unremarkable and note not in guesses)

    def add_warnings(self, position: int, findings: Iterable[Finding]) -> None:
        """Those of a scan."""
        for finding in findings:
            if finding.rule == "python-float":
                # `best = inf` in the first checkpoint is only a start.
                subject = finding.rule, finding.tensor
                if not position and finding.data in (math.inf, -math.inf):
                    self._told.add(subject)
                self.tell_once(subject, Event(position, Weight.SIGN, finding))
            elif finding.severity == "warning" and finding.rule != "not-checked":
                self.moments[position].is_doubted |= finding.rule in _OF_VALUES
                self.events.append(
                    Event(position, Weight.DOUBT if finding.rule in _OF_VALUES else Weight.REMARK, finding)
                )

    def clock(self) -> Array:
        """When each moment is: its time, or its step, or failing those its position."""
        numbered = [each for each in self.moments if not each.is_final]
        for known in ([each.time for each in numbered], [each.step for each in numbered]):
            if len(known) > 1 and _rises(values := [each for each in known if each is not None], len(known)):
                further = np.arange(1, len(self.moments) - len(known) + 1) * float(values[-1] - values[-2])
                return np.concatenate([np.array(values, float), values[-1] + further])
        return np.arange(len(self.moments), dtype=float)


def _rises(values: Sequence[float], length: int) -> bool:
    return len(values) == length and all(earlier < later < 1e300 for earlier, later in pairwise(values))
