"""Compares dates as instants and time spans as lengths, whatever their units and epochs."""

from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.decode import decode, is_missing
from tensorcheck.arrays.numerics.difference import Difference, Tolerance, Worst, difference_around_gaps
from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box
from tensorcheck.core.clock import Clock
from tensorcheck.core.dtypes import FLOAT64, Array, DType
from tensorcheck.core.tensor import Tensor
from tensorcheck.core.wide import Norm

MAX_RELATIVE_SECONDS = 1  # --rtol allows no more. A share of the time since an arbitrary epoch could be hours.
_MISSING = np.array([np.finfo(np.float64).min])


class Times(NamedTuple):
    """What the comparison needs of a tensor."""

    dtype: DType
    missing: Array | None
    clock: Clock

    @staticmethod
    def of(tensor: Tensor) -> "Times":
        assert tensor.clock
        return Times(tensor.dtype, tensor.missing, tensor.clock)

    def seconds(self, values: Array, epoch: Fraction) -> tuple[Array, Array]:
        """The whole seconds since an epoch, and the rest. One float64 would lose nanoseconds."""
        tick, (start, start_rest) = self.clock.tick, divmod((self.clock.epoch or 0) - epoch, 1)
        wide = values.astype(np.float64 if self.dtype.inexact else np.int64)
        whole, rest = np.divmod(wide, tick.denominator)
        return whole * float(tick.numerator) + start, rest * float(tick.numerator) / tick.denominator + float(
            start_rest
        )

    def rounding(self, values: Array) -> Array:
        """How many seconds a stored value may be from the time that was meant."""
        return np.asarray(np.spacing(np.abs(values)) * float(self.clock.tick) if self.dtype.inexact else 0.0)


def are_comparable(a: Tensor, b: Tensor) -> bool:
    return bool(a.clock and b.clock and a.clock.is_comparable(b.clock))


@np.errstate(all="ignore")
def difference_of_times(
    a: Times, b: Times, tolerance: Tolerance, allowed: Collection[str], blocks: tuple[Array, Array], box: Box
) -> Difference:
    """Errors are in the units of B. The norms of dates mean nothing, and are left at 0."""
    x, y, epoch = decode(blocks[0], a.dtype), decode(blocks[1], b.dtype), b.clock.epoch or Fraction()
    (whole_a, rest_a), (whole_b, rest_b) = a.seconds(x, epoch), b.seconds(y, epoch)
    gap, tick = (whole_a - whole_b) + (rest_a - rest_b), float(b.clock.tick)
    slack = np.minimum(tolerance.rtol * np.abs(whole_b + rest_b), MAX_RELATIVE_SECONDS)
    if (a.clock, a.dtype) != (b.clock, b.dtype):
        slack = slack + a.rounding(x) + b.rounding(y)
    gap = np.where(np.abs(gap) <= slack, 0, gap / tick)
    sides = [np.where(np.isfinite(x), np.where(np.isfinite(y), gap, 0), x), np.where(np.isfinite(y), 0.0, y)]
    for side, times, block in zip(sides, (a, b), blocks, strict=True):
        if times.missing is not None:
            side[is_missing(block, times.missing)] = _MISSING[0]
    limit = Tolerance(atol=tolerance.atol)
    found = difference_around_gaps((FLOAT64, FLOAT64), (_MISSING, _MISSING), limit, allowed, (sides[0], sides[1]), box)
    worst = found.absolute
    if worst.at is not None:
        at = boxes.origin(boxes.within(tuple(slice(index, index + 1) for index in worst.at), box))
        worst = worst._replace(a=a.clock.text(x[at].item()), b=b.clock.text(y[at].item()))
    return found._replace(absolute=worst, relative=Worst(), error=Norm(), reference=Norm(), own=Norm())
