"""The rules on how a run changes from one checkpoint to the next."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tensorcheck.core import words
from tensorcheck.core.findings import Finding, Kind, Rule
from tensorcheck.policy import Policy, check

Measure = Literal["absmax", "the norm", "max − min"]
Metric = Literal["loss", "val_loss", "grad_norm", "loss_scale"]

_DEFECT_MESSAGES = {
    "absent": "the tensor is absent, though every earlier checkpoint has it",
    "empty": "every value is missing, though the tensor has values in every earlier checkpoint",
    "zero": "every value has become zero",
    "gaps": "the number of missing values starts growing here, and goes from {before} to {after}",
    "huge": "absmax is already {after} in the first checkpoint",
}
_METRIC_TITLES: dict[Metric, str] = {
    "loss": "the loss",
    "val_loss": "the validation loss",
    "grad_norm": "the gradient norm",
    "loss_scale": "the loss scale",
}


class Growth(NamedTuple):
    """Unhealthy growth in one measure of a tensor."""

    measure: Measure
    onset: int  # The first position outside the healthy range.
    confirmed_at: int  # The position at which the growth passed its limit.
    before: float  # The highest size before the onset.
    after: float  # The size at `confirmed_at`.
    is_blow_up: bool = False

    @property
    def factor(self) -> float:
        return self.after / self.before if self.before else math.inf


class GrownTensor(NamedTuple):
    file: str
    tensor: str
    key: str  # The tensor's name throughout the run.
    growth: Growth
    confirmed_in: str  # The path of the checkpoint at `growth.confirmed_at`.
    where: str  # Where the large values lie in the tensor, or "" if that was not looked up.


class Defect(NamedTuple):
    """A tensor that has lost values, or that is huge from the start."""

    kind: Literal["absent", "empty", "zero", "gaps", "huge"]
    positions: Sequence[int]  # The checkpoints that have the defect.
    before: float = 0
    after: float = 0


class DefectiveTensor(NamedTuple):
    file: str
    tensor: str
    defect: Defect
    others: int  # The number of other tensors that go absent in the same checkpoint.


class Reading(NamedTuple):
    """One value of a metric, from a checkpoint or a log."""

    position: int  # Of the first checkpoint that holds it.
    step: int | None
    value: float
    file: str
    name: str
    is_logged_nan_loss: bool = False  # Whether a log says so outright. A logged 0 that hides a NaN is only a guess.


class BadMetric(NamedTuple):
    metric: Metric
    reading: Reading  # The first bad one.
    level_before: float  # NaN if there is no earlier reading.
    last_value: float  # At the end of the run.


BLOW_UP = Rule(
    "blow-up",
    Kind.FACT,
    "A tensor grew a million times in one step and stayed large, or has grown a million times and is not slowing",
)
JUMP = Rule("jump", Kind.GUESS, "A tensor is suddenly far larger than in all earlier checkpoints")
GROWTH = Rule("growth", Kind.GUESS, "A tensor has grown 100 times over several checkpoints, and goes on growing")


@check(GrownTensor)
def grown_tensor(found: GrownTensor, policy: Policy) -> Iterator[Finding]:
    growth = found.growth
    sizes = f"from {words.number(growth.before, 2)} to {words.number(growth.after, 2)}"
    if growth.confirmed_at == growth.onset:
        rule, change = JUMP, f"jumped {sizes}"
    else:
        rule, change = GROWTH, f"starts growing here, and goes {sizes} by {found.confirmed_in}"
    message = ", ".join(filter(None, [f"{growth.measure} {change}", found.where]))
    if growth.is_blow_up:
        rule, message = BLOW_UP, f"the tensor blew up: {message}"
    yield rule.finding(found.file, found.tensor, message, other_names=[found.key])


LAPSE = Rule(
    "lapse",
    Kind.GUESS,
    "During a run, a tensor disappears or loses values, or a weight matrix becomes all zero. "
    "Also when a tensor is huge from the start",
)


@check(DefectiveTensor)
def defective_tensor(found: DefectiveTensor, policy: Policy) -> Iterator[Finding]:
    defect = found.defect
    message = _DEFECT_MESSAGES[defect.kind].format(before=f"{defect.before:,.0f}", after=words.number(defect.after))
    if found.others:
        message += f". The same goes for {words.count(found.others, 'other tensor')}"
    yield LAPSE.finding(found.file, found.tensor, message)


NAN_LOSS = Rule("nan-loss", Kind.FACT, "A run's log records a training or validation loss of NaN")
RECORD = Rule("record", Kind.GUESS, "A run's loss rises, its gradient norm explodes, or its loss scale collapses")


@check(BadMetric)
def bad_metric(found: BadMetric, policy: Policy) -> Iterator[Finding]:
    reading = found.reading
    message = f"{_METRIC_TITLES[found.metric]} is {words.number(reading.value)}"
    if reading.step is not None:
        message += f" at step {reading.step}"
    if not math.isnan(found.level_before):
        message += f", where it had been {words.number(found.level_before)}"
    if words.number(found.last_value) != words.number(reading.value):
        message += f", and ends at {words.number(found.last_value)}"
    if reading.is_logged_nan_loss:
        yield NAN_LOSS.finding(reading.file, reading.name, message, kinds=["nan"])
    else:
        yield RECORD.finding(reading.file, reading.name, message)
