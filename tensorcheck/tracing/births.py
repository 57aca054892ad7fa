"""Works out why an op has made a NaN or Inf of operands that explain none."""

import math
from collections.abc import Sequence
from typing import Any

from tensorcheck.core import words
from tensorcheck.tracing import functions
from tensorcheck.tracing.events import Birth, Cause, Kind
from tensorcheck.tracing.masks import Masks
from tensorcheck.tracing.values import Call, Operand, Values

MOST_SHOWN = 4  # Operands.
_OVERWRITTEN = "…"


def are_aligned(call: Call, result: Values) -> bool:
    """Whether each value of the result comes from the operands' values at the same index."""
    arrays = [result, *(each.array for each in call.operands if each.array)]
    if not call.is_pointwise or not all(array.is_plain and len(array.shape) <= len(result.shape) for array in arrays):
        return False
    pairs = (pair for array in arrays for pair in zip(array.shape[::-1], result.shape[::-1], strict=False))
    return all(own in (1, full) for own, full in pairs)


def numbers_at(operands: Sequence[Operand], shape: Sequence[int], index: tuple[int, ...]) -> list[Any]:
    """None stands for a value that has been overwritten."""
    return [(each.as_read and each.as_read.item(shape, index)) if each.array else each.number for each in operands]


def shown(operands: Sequence[Operand], numbers: Sequence[Any] | None) -> list[str]:
    if numbers is not None:
        return [shown_number(number) for number in numbers]
    arrays = [_range(each.as_read) for each in operands if each.array and each.array.parts()]
    listed = arrays[:MOST_SHOWN] + [_OVERWRITTEN] * (len(arrays) > MOST_SHOWN)
    return listed + [shown_number(each.number) for each in operands if not math.isfinite(each.number)]


def shown_number(number: Any) -> str:
    if number is None:
        return _OVERWRITTEN
    if isinstance(number, complex):
        return f"{number:.5g}"
    if isinstance(number, float) and math.isfinite(number):
        return repr(float(f"{number:.5g}"))
    return words.number(number)


def _range(array: Values | None) -> str:
    if array is None:
        return _OVERWRITTEN
    part = array.parts()[0]
    low, high = part.extremes()
    return f"{words.shape(part.shape)} from {words.number(low)} to {words.number(high)}"


def cause_of(call: Call, kind: Kind, numbers: Sequence[Any] | None, masks: Masks) -> Cause:
    """`numbers` are the operands' values at the first bad index, if the op works value by value."""
    function, literals = call.function, [each.number for each in call.operands]
    if function in functions.ALLOCATE:
        return Cause.UNINITIALISED
    if (
        any(map(math.isnan if kind == "nan" else math.isinf, literals)) and "norm" not in function
    ):  # There Inf is an order.
        return Cause.LITERAL
    if kind == "nan":
        return Cause.INVALID
    return _cause_of_inf(call, kind, numbers, masks)


def _cause_of_inf(call: Call, kind: Kind, numbers: Sequence[Any] | None, masks: Masks) -> Cause:
    function = call.function
    parts = [part for each in call.operands if each.as_read for part in each.as_read.parts()]
    if function == "log" and parts and parts[0].is_zeros_and_ones():  # That is a way to make a mask.
        return Cause.LITERAL
    if is_pole(function, numbers):
        return Cause.POLE
    if kind == "-inf" and function not in functions.MIX - functions.ADD_A_MASK:  # Two finite masks may add up to -Inf.
        lowest = [part.extremes()[0] for part in parts] if numbers is None else numbers
        if any(number is not None and masks.holds(number) for number in lowest):
            return Cause.LITERAL
    return Cause.OVERFLOW


def is_log_of_zero(birth: Birth) -> bool:
    return birth.cause is Cause.POLE and birth.function in functions.LOGS_OF_ZERO


def is_pole(function: str, numbers: Sequence[Any] | None) -> bool:
    """Whether an Inf is the function's true value there, and no overflow."""
    return function in functions.LOGARITHMS or (function in functions.DIVISIONS and (numbers is None or 0 in numbers))
