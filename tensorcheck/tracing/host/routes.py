"""The ways in which an operation's result can depend on its operands' values."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.tracing.host.labels import MOST_TRAILS

# Says where in a result the operands' values end up. It is given an array of ranks for each operand, which are 0
# where a value is not to blame, and returns for each value of the result the highest rank that reaches it.
Route = Callable[[Sequence[Array], tuple[int, ...]], Array]


def pointwise(ranks: Sequence[Array], shape: tuple[int, ...]) -> Array:
    if not all(broadcasts(each.shape, shape) for each in ranks):
        return anywhere(ranks, shape)
    return np.asarray(reduce(np.maximum, ranks))


def anywhere(ranks: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """For a function that may mix all values. A value that stands where a bad one stood is taken for that one."""
    highest = np.asarray(max(each.max(initial=0) for each in ranks))
    if not (aligned := [each for each in ranks if each.shape == shape]):
        return highest
    in_place = reduce(np.maximum, aligned)
    return np.where(in_place > 0, in_place, highest)


def reduced(axes: Any) -> Route:
    def route(ranks: Sequence[Array], shape: tuple[int, ...]) -> Array:
        try:
            return np.asarray(ranks[0].max(axis=axes).reshape(shape)) if len(ranks) == 1 else anywhere(ranks, shape)
        except (ValueError, TypeError):
            return anywhere(ranks, shape)

    return route


def moved(move: Callable[[Sequence[Array]], Any]) -> Route:
    """For a function that only picks and arranges values: `move` does to the ranks what it did to them."""

    def route(ranks: Sequence[Array], shape: tuple[int, ...]) -> Array:
        try:
            with np.errstate(all="ignore"):
                result = np.nan_to_num(np.asarray(move(ranks)).real.astype(np.float32))
        except Exception:  # It takes its arguments in a way that was not foreseen.
            return anywhere(ranks, shape)
        return result.clip(0, MOST_TRAILS).astype(np.uint8) if result.shape == shape else anywhere(ranks, shape)

    return route


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(own in (1, full) for own, full in zip(shape[::-1], to[::-1], strict=False))
