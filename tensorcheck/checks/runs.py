"""The rules on how a run moves from one checkpoint to the next."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tensorcheck.checks.breach import Breach
from tensorcheck.checks.policy import Policy
from tensorcheck.core import words

Measure = Literal["absmax", "the norm", "max − min"]
Fault = Literal["absent", "empty", "zero", "gaps", "absurd"]
Quantity = Literal["loss", "val_loss", "grad_norm", "loss_scale"]

_FAULTS: dict[Fault, str] = {
    "absent": "it is absent, though every earlier checkpoint has it",
    "empty": "every value is missing, which none was before",
    "zero": "every value has become zero",
    "gaps": "its gaps begin to spread, from {before} values to {after}",
    "absurd": "it reaches {after} in the first checkpoint already",
}
_QUANTITIES: dict[Quantity, str] = {
    "loss": "the loss",
    "val_loss": "the validation loss",
    "grad_norm": "the gradient norm",
    "loss_scale": "the loss scale",
}


class Grown(NamedTuple):
    file: str
    tensor: str
    measure: Measure
    before: float  # The highest so far.
    after: float
    until: str | None  # The later checkpoint that has `after`, unless it jumped there at once.
    where: str = ""


class Lapsed(NamedTuple):
    file: str
    tensor: str
    fault: Fault
    before: float
    after: float
    others: int  # Further tensors that are absent with it.


class Recorded(NamedTuple):
    file: str
    name: str
    quantity: Quantity
    step: int | None
    level: float  # NaN if there is none before it.
    value: float
    last: float  # The run's last.


def jump(found: Grown, policy: Policy) -> Iterator[Breach]:
    if found.until is None:
        yield _grown(found, "jumped from {before} to {after}")


def growth(found: Grown, policy: Policy) -> Iterator[Breach]:
    if found.until is not None:
        yield _grown(found, "grows from here on, from {before} to {after} in {until}")


def _grown(found: Grown, wording: str) -> Breach:
    change = wording.format(before=words.number(found.before, 2), after=words.number(found.after, 2), until=found.until)
    return Breach(
        "warning", ", ".join(filter(None, [f"{found.measure} {change}", found.where])), found.file, found.tensor
    )


def lapse(found: Lapsed, policy: Policy) -> Iterator[Breach]:
    message = _FAULTS[found.fault].format(before=f"{found.before:,.0f}", after=words.number(found.after))
    if found.others:
        message += f", and so {'is' if found.others == 1 else 'are'} {words.count(found.others, 'other tensor')}"
    yield Breach("warning", message, found.file, found.tensor)


def record(found: Recorded, policy: Policy) -> Iterator[Breach]:
    message = f"{_QUANTITIES[found.quantity]} is {words.number(found.value)}"
    if found.step is not None:
        message += f" at step {found.step}"
    if not math.isnan(found.level):
        message += f", after {words.number(found.level)}"
    if words.number(found.last) != words.number(found.value):
        message += f", and ends at {words.number(found.last)}"
    yield Breach("warning", message, found.file, found.name)
