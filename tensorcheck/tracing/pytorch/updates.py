"""Finds parameters that do not learn, with no NaN to show it: their updates are rounded away, or never come."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from tensorcheck.tracing.events import NoGradient, Stalled
from tensorcheck.tracing.functions import names_in
from tensorcheck.tracing.identity import ByIdentity
from tensorcheck.tracing.pytorch import private, values
from tensorcheck.tracing.pytorch.modules import Modules
from tensorcheck.tracing.pytorch.ops import Op, tensors_in
from tensorcheck.tracing.tracer import Tracer

STALLED_SHARE = 0.2  # A parameter has stalled if it loses this share of its intended change,
STALLED_UPDATES = 8  # over this many measured updates or more.
UPDATES_WITHOUT_GRADIENT = 3  # In fewer, a branch of the model may just not have had its turn.
_EVERY_UPDATE_UNTIL = 32  # Later updates are measured ever more rarely.
_SAMPLED_VALUES = 1 << 12  # Of each parameter.
_NARROW = (torch.float16, torch.bfloat16)
_ARITHMETIC = names_in("add sub mul addcdiv addcmul lerp fused_adam fused_adamw fused_sgd fused_adagrad")
_COMPENSATED = re.compile("kahan|compensat", re.IGNORECASE)  # Such an optimizer keeps what is lost, for later.


@dataclass
class _Record:
    name: str
    dtype: str
    has_gradient: bool = False  # In the update that is running.
    updates: int = 0
    gradients: int = 0  # In how many updates it had one.
    measured: int = 0
    intended: Any = 0.0  # The sum of the changes' sizes in float32. These two stay on the device.
    achieved: Any = 0.0


class Updates:
    def __init__(self, tracer: Tracer, modules: Modules) -> None:
        self._tracer, self._modules = tracer, modules
        self._records, self._counts = ByIdentity[_Record](), ByIdentity[int]()
        self._all: list[_Record] = []  # The program may drop its model before it ends.
        self._measured: dict[int, _Record] = {}  # During an update, by the address of the parameter's values.

    @property
    def is_measuring(self) -> bool:
        return bool(self._measured)

    def began(self, optimizer: Any) -> None:
        count = self._counts[optimizer] = (self._counts.get(optimizer) or 0) + 1
        is_measured = count % (1 + count // _EVERY_UPDATE_UNTIL) == 0
        with private.unobserved():
            for parameter, record in self._trained_by(optimizer):
                record.has_gradient = parameter.grad is not None
                if is_measured and parameter.dtype in _NARROW and not _is_compensated(optimizer, parameter):
                    self._measured |= {part.data_ptr(): record for part in values.parts(parameter)}

    def ended(self, optimizer: Any) -> None:
        """A closure makes the gradients within the step, and some optimizers drop them within it."""
        for record in self._measured.values():
            record.measured += 1
        self._measured = {}
        with private.unobserved():
            for parameter, record in self._trained_by(optimizer):
                record.updates += 1
                record.gradients += record.has_gradient or parameter.grad is not None

    def _trained_by(self, optimizer: Any) -> list[tuple[Any, _Record]]:
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        if new := [each for each in parameters if each not in self._records]:
            names = {id(each): name for model in self._modules.models for name, each in model.named_parameters()}
            for each in new:
                name = names.get(id(each), f"parameter {len(self._all)}")
                self._all.append(_Record(name, str(each.dtype).removeprefix("torch.")))
                self._records[each] = self._all[-1]
        return [(each, self._records[each]) for each in parameters]

    def measuring(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], None] | None:
        """Before an op, does to a float32 sample what it will do to a parameter. Returns what to call after it."""
        targets = list(tensors_in(args[:1])) if op.function in _ARITHMETIC and 0 in op.written else []
        if not any(each.dtype in _NARROW and each.data_ptr() in self._measured for each in targets):
            return None
        before, exact = _sample(targets), _sample(args)
        with suppress(RuntimeError):  # An operand is broadcast, so the samples do not match.
            op.call(*exact, **{key: _sample(value) for key, value in kwargs.items()})
            return lambda: self._compare(targets, before, list(tensors_in(exact[:1])))
        return None

    def _compare(self, targets: Sequence[Any], before: Sequence[Any], exact: Sequence[Any]) -> None:
        for target, old, new in zip(targets, before, exact, strict=True):
            if record := self._measured.get(target.data_ptr()):
                intended = (new - old).nan_to_num(0, 0, 0)
                record.intended += intended.abs().sum()
                record.achieved += ((_sample(target) - old).nan_to_num(0, 0, 0) * intended.sign()).sum()

    def report(self) -> None:
        routed = {_family(each.name) for each in self._all if 0 < each.gradients < each.updates}
        routed |= {_family(each.name) for each in self._all if each.gradients and "expert" in each.name.lower()}
        for each in self._all:
            with private.unobserved():
                lost = 1 - float(each.achieved / each.intended) if each.intended > 0 else 0
            if each.measured >= STALLED_UPDATES and lost >= STALLED_SHARE:
                self._tracer.idle.append(Stalled(each.name, each.dtype, lost, each.measured))
            if not each.gradients and each.updates >= UPDATES_WITHOUT_GRADIENT and _family(each.name) not in routed:
                self._tracer.idle.append(NoGradient(each.name, each.updates))


def _is_compensated(optimizer: Any, parameter: Any) -> bool:
    return any(_COMPENSATED.search(str(key)) for key in optimizer.state.get(parameter, ()))


def _family(name: str) -> str:
    """The experts of a layer differ only in a number. One that no token was routed to is healthy."""
    return re.sub(r"\d+", "", name)


def _sample(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_sample(each) for each in value]
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    flat = value.reshape(-1)[:: 1 + value.numel() // _SAMPLED_VALUES] if value.ndim else value
    return flat.to(torch.float32, copy=True)
