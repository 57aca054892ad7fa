"""Statistics that are measured block by block and merged."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorcheck.core import wide
from tensorcheck.core.dtypes import BOOL, DTYPES, E8M0, FLOAT32, FLOAT64, Array, DType, Layout
from tensorcheck.core.wide import Norm, Number
from tensorcheck.numerics import kernels
from tensorcheck.numerics.decode import NONFINITE_KINDS, decode, is_missing, nonfinite, to_number

# Within these, squares neither overflow nor lose digits in float64.
SAFE_LOW, SAFE_HIGH = 2.0**-400, 2.0**400

_KERNEL_TYPES = {
    dtype
    for dtype in DTYPES.values()
    if dtype.kind != "complex" and dtype.bits in (8, 16, 32, 64) and dtype not in (E8M0, BOOL)
}


@dataclass(slots=True)
class Stats:
    """Counts of all values, and the extremes and moments of the finite ones that are not missing.

    The mean is pivot + offset, which keeps the digits that one float would lose. Both are in units
    of 2**exponent; deviation and squares are sums of squares in the same units.
    """

    count: int = 0
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    zeros: int = 0
    subnormal: int = 0
    low: Number = math.inf
    high: Number = -math.inf
    pivot: float = 0.0
    offset: float = 0.0
    deviation: float = 0.0
    squares: float = 0.0
    exponent: int = 0
    missing: int = 0

    @property
    def nonfinite(self) -> int:
        return self.nan + self.posinf + self.neginf

    @property
    def by_kind(self) -> dict[str, int]:
        return dict(zip(NONFINITE_KINDS, (self.nan, self.posinf, self.neginf), strict=True))

    @property
    def absmax(self) -> Number:
        return 0 if not self.count else self.high if self.high >= -self.low else -self.low

    @property
    def norm(self) -> Norm:
        return Norm(self.squares, self.exponent)

    def merge(self, other: "Stats") -> "Stats":
        """Adds the other's values to these, in place."""
        self.nan += other.nan
        self.posinf += other.posinf
        self.neginf += other.neginf
        self.zeros += other.zeros
        self.subnormal += other.subnormal
        self.missing += other.missing
        if not other.count:
            return self
        if self.exponent != other.exponent:
            exponent = max(side.exponent for side in (self, other) if side.squares)
            self._rescale(exponent)
            other = replace(other)
            other._rescale(exponent)
        if not self.count:
            self.pivot = other.pivot
        gap = (other.pivot - self.pivot) + (other.offset - self.offset)
        share = other.count / (self.count + other.count)
        self.offset += gap * share
        self.deviation += other.deviation + gap * gap * self.count * share
        self.squares += other.squares
        self.count += other.count
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self

    def _rescale(self, exponent: int) -> None:
        shift, self.exponent = self.exponent - exponent, exponent
        self.pivot, self.offset = math.ldexp(self.pivot, shift), math.ldexp(self.offset, shift)
        self.deviation = math.ldexp(self.deviation, 2 * shift)
        self.squares = math.ldexp(self.squares, 2 * shift)

    def repeated(self, times: int) -> "Stats":
        additive = (
            "count",
            "nan",
            "posinf",
            "neginf",
            "zeros",
            "subnormal",
            "missing",
            "deviation",
            "squares",
        )
        return replace(self, **{name: getattr(self, name) * times for name in additive})

    def summary(self) -> tuple[Any, Any, Any, Any, Any, Any]:
        """min, max, absmax, mean, std and l2."""
        if not self.count:
            return None, None, None, None, None, 0.0
        moments: tuple[Any, Any, Any]
        moments = self.pivot + self.offset, math.sqrt(self.deviation / self.count), math.sqrt(self.squares)
        if self.exponent:
            moments = tuple(wide.ldexp(value, self.exponent) for value in moments)  # type: ignore[assignment]
        return self.low, self.high, self.absmax, *moments


def measure(block: Array, dtype: DType, missing: Array | None = None) -> Stats:
    if missing is not None:
        present = block[~is_missing(block, missing)]
        return replace(measure(present, dtype), missing=block.size - present.size)
    if not block.flags.c_contiguous:
        block = block.ravel("K")
    if dtype in _KERNEL_TYPES:
        stats = Stats(*kernels.active.scan(block, dtype.layout))
        if dtype is not FLOAT64 or not stats.absmax or SAFE_LOW < stats.absmax < SAFE_HIGH:
            return stats
    values = decode(block, dtype).reshape(-1)
    if dtype is BOOL:
        values = (values.view(np.uint8) != 0).view(np.uint8)
    if not dtype.inexact:
        return Stats(*kernels.active.scan(values, Layout(dtype.layout.kind, 8)))
    if dtype.narrow and dtype.kind == "float":
        return replace(measure(values, FLOAT32), subnormal=_subnormals(values, dtype))
    return _measure_scaled(values, dtype)


def _subnormals(values: Array, dtype: DType) -> int:
    """A complex value is subnormal if either part is."""
    smallest_normal = dtype.smallest_normal or np.finfo(values.dtype).smallest_normal
    parts = (values.real, values.imag) if dtype.kind == "complex" else (values,)
    found = [(np.abs(part) < smallest_normal) & (part != 0) for part in parts]
    return int(np.count_nonzero(found[0] | found[-1]))


@np.errstate(all="ignore")
def _measure_scaled(values: Array, dtype: DType) -> Stats:
    """For complex values, long doubles and extreme float64: scaled near 1, where no sum overflows."""
    stats = Stats()
    if not (finite := np.isfinite(values)).all():
        counts = (int(np.count_nonzero(nonfinite(values, [kind]))) for kind in NONFINITE_KINDS)
        stats.nan, stats.posinf, stats.neginf = counts
        values = values[finite]
    if not values.size:
        return stats
    stats.count, stats.subnormal = values.size, _subnormals(values, dtype)
    stats.zeros = values.size - int(np.count_nonzero(values))
    values = values.astype(np.result_type(values, np.float64), copy=False)
    parts = values.view(values.real.dtype)
    top = np.abs(parts).max()
    stats.exponent = 0 if SAFE_LOW < top < SAFE_HIGH else int(np.frexp(top)[1])
    scaled = np.ldexp(parts, -stats.exponent).view(values.dtype) if stats.exponent else values
    if dtype.kind == "complex":
        scaled = np.abs(scaled)
        values = np.abs(values) if stats.exponent else scaled
    # A modulus can overflow where the parts do not.
    stats.low, stats.high = (
        to_number(exact) if np.isfinite(exact) else wide.ldexp(float(reduced), stats.exponent)
        for exact, reduced in ((values.min(), scaled.min()), (values.max(), scaled.max()))
    )
    from tensorcheck.numerics.twin import moments

    stats.pivot, stats.offset, stats.deviation, stats.squares = moments(scaled)
    return stats
