"""Works out why an op has made a NaN or Inf of operands that explain none."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tensorcheck.core import words
from tensorcheck.core.trails import Cause, Kind
from tensorcheck.frameworks.pytorch import ops, values
from tensorcheck.frameworks.pytorch.masks import Masks

_MOST_SHOWN = 4
_OVERWRITTEN = "…"


class Operand(NamedTuple):
    given: Any  # A tensor or a number.
    seen: Any  # What it held when the op read it, or None if the op has overwritten that.

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.given, torch.Tensor)


def are_aligned(op: ops.Op, operands: Sequence[Operand], result: Any) -> bool:
    """Whether each value of the result comes from the operands' values at the same index."""
    tensors = [result, *(each.given for each in operands if each.is_tensor)]
    if not op.is_pointwise or any(t.is_complex() or t.is_nested or t.layout is not torch.strided for t in tensors):
        return False
    pairs = (pair for tensor in tensors for pair in zip(tensor.shape[::-1], result.shape[::-1], strict=False))
    return all(tensor.ndim <= result.ndim for tensor in tensors) and all(own in (1, full) for own, full in pairs)


def numbers_at(operands: Sequence[Operand], shape: Sequence[int], index: tuple[int, ...]) -> list[Any]:
    return [
        each.seen.expand(shape)[index].item() if each.is_tensor and each.seen is not None else each.seen
        for each in operands
    ]


def shown(operands: Sequence[Operand], numbers: Sequence[Any] | None) -> list[str]:
    if numbers is not None:
        return [_number(number) for number in numbers]
    tensors = [_range(each.seen) for each in operands if each.is_tensor and values.parts(each.given)]
    listed = tensors[:_MOST_SHOWN] + [_OVERWRITTEN] * (len(tensors) > _MOST_SHOWN)
    return listed + [_number(each.given) for each in operands if not each.is_tensor and not math.isfinite(each.given)]


def _number(number: Any) -> str:
    if number is None:
        return _OVERWRITTEN
    if isinstance(number, float) and math.isfinite(number):
        return repr(float(f"{number:.5g}"))
    return words.number(number)


def _range(tensor: Any) -> str:
    if tensor is None:
        return _OVERWRITTEN
    part = values.parts(tensor)[0]
    low, high = map(float, values.widened(part).aminmax())
    return f"{words.shape(part.shape)} from {words.number(low)} to {words.number(high)}"


def cause_of(op: ops.Op, kind: Kind, operands: Sequence[Operand], numbers: Sequence[Any] | None, masks: Masks) -> Cause:
    if op.function in ops.ALLOCATE:
        return Cause.UNINITIALISED
    literals = [each.given for each in operands if not each.is_tensor]
    if any(map(math.isnan if kind == "nan" else math.isinf, literals)) and "norm" not in op.function:
        return Cause.LITERAL
    tensors = [
        part for each in operands if each.is_tensor and each.seen is not None for part in values.parts(each.seen)
    ]
    if kind == "nan":
        return Cause.INVALID
    if op.function in ops.LOGARITHMS:
        is_switch = op.function == "log" and tensors and _is_zeros_and_ones(tensors[0])
        return Cause.LITERAL if is_switch else Cause.POLE
    if op.function in ops.DIVISIONS and (numbers is None or 0 in numbers):
        return Cause.POLE
    if kind == "-inf" and op.function not in ops.MIX - ops.ADD_A_MASK:
        if numbers is None:
            numbers = [float(values.widened(part).min()) for part in tensors]
        if any(number is not None and masks.holds(number) for number in numbers):
            return Cause.LITERAL
    return Cause.OVERFLOW


def _is_zeros_and_ones(part: Any) -> bool:
    """The log of such a tensor is a way to make a mask."""
    ones = part == 1
    return bool(ones.any() and (ones | (part == 0)).all())
