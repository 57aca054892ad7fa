"""Statistics that are measured block by block and merged."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.arrays import numerics
from tensorcheck.arrays.numerics.decode import NONFINITE_KINDS, decode, is_missing, nonfinite, to_number
from tensorcheck.core import wide
from tensorcheck.core.dtypes import BOOL, DTYPES, E8M0, FLOAT32, FLOAT64, Array, DType, Layout
from tensorcheck.core.wide import Norm, Number

SAFE_HIGH = 2.0**400  # Up to this magnitude, sums of squares do not overflow float64.
SAFE_LOW = 2.0**-400  # Down to this magnitude, squares do not underflow and lose digits.

_ADDITIVE = ("finite", "nan", "posinf", "neginf", "zeros", "subnormal", "missing", "deviation", "squares")
_KERNEL_TYPES = {
    dtype
    for dtype in DTYPES.values()
    if dtype.kind != "complex" and dtype.bits in (8, 16, 32, 64) and dtype not in (E8M0, BOOL)
}


class Stats(NamedTuple):
    """The counts of each kind of value, and the extremes and moments of those that are finite and not missing.

    The mean is pivot + offset, which keeps digits that one float would lose. `deviation` is the sum of the squared
    distances from the mean, and `squares` that of the squared values. All four are computed from the values divided by
    2**exponent.
    """

    finite: int = 0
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
        return {"nan": self.nan, "+inf": self.posinf, "-inf": self.neginf}

    def count_of(self, kinds: Collection[str]) -> int:
        return sum([count for kind, count in self.by_kind.items() if kind in kinds])

    def kinds(self, without: Collection[str] = ()) -> tuple[str, ...]:
        """The kinds of NaN and Inf that are present."""
        present = ("nan",) * bool(self.nan) + ("+inf",) * bool(self.posinf) + ("-inf",) * bool(self.neginf)
        return tuple([kind for kind in present if kind not in without]) if without else present

    @property
    def absmax(self) -> Number:
        if not self.finite:
            return 0
        return self.high if self.high >= -self.low else -self.low

    @property
    def norm(self) -> Norm:
        return Norm(self.squares, self.exponent)

    def merge(self, other: "Stats") -> "Stats":
        """The statistics of both sets of values together, by the pairwise update of Chan, Golub and LeVeque."""
        a, b = (self, other) if self.finite else (other, self)
        if b.finite and a.exponent != b.exponent:
            exponent = max(side.exponent for side in (a, b) if side.squares)
            a, b = a._rescaled(exponent), b._rescaled(exponent)
        mean_gap = (b.pivot - a.pivot) + (b.offset - a.offset)
        share = b.finite / (a.finite + b.finite or 1)
        return Stats(
            finite=a.finite + b.finite,
            nan=a.nan + b.nan,
            posinf=a.posinf + b.posinf,
            neginf=a.neginf + b.neginf,
            zeros=a.zeros + b.zeros,
            subnormal=a.subnormal + b.subnormal,
            low=min(a.low, b.low),
            high=max(a.high, b.high),
            pivot=a.pivot,
            offset=a.offset + mean_gap * share,
            deviation=a.deviation + (b.deviation + mean_gap * mean_gap * a.finite * share),
            squares=a.squares + b.squares,
            exponent=a.exponent,
            missing=a.missing + b.missing,
        )

    def _rescaled(self, exponent: int) -> "Stats":
        shift = self.exponent - exponent
        return self._replace(
            pivot=math.ldexp(self.pivot, shift),
            offset=math.ldexp(self.offset, shift),
            deviation=math.ldexp(self.deviation, 2 * shift),
            squares=math.ldexp(self.squares, 2 * shift),
            exponent=exponent,
        )

    def repeated(self, times: int) -> "Stats":
        """The statistics of so many copies of the same values."""
        return self._replace(**{name: getattr(self, name) * times for name in _ADDITIVE})

    def summary(self) -> tuple[Any, Any, Any, Any, Any, Any]:
        """The min, max, absmax, mean, std and L2 norm. Without finite values, all but the norm are None."""
        if not self.finite:
            return None, None, None, None, None, 0.0
        mean, std, l2 = self.pivot + self.offset, math.sqrt(self.deviation / self.finite), math.sqrt(self.squares)
        if not self.exponent:
            return self.low, self.high, self.absmax, mean, std, l2
        return self.low, self.high, self.absmax, *(wide.ldexp(value, self.exponent) for value in (mean, std, l2))  # type: ignore[return-value]


def measure(block: Array, dtype: DType, missing: Array | None = None) -> Stats:
    """The statistics of a stored block. Values that equal one of the `missing` markers are only counted."""
    if missing is not None:
        present = block[~is_missing(block, missing)]
        return measure(present, dtype)._replace(missing=block.size - present.size)
    if not block.flags.c_contiguous:
        block = block.ravel("K")
    if dtype in _KERNEL_TYPES:
        stats = Stats(*numerics.kernels.scan(block, dtype.layout))
        if dtype is not FLOAT64 or not stats.absmax or SAFE_LOW < stats.absmax < SAFE_HIGH:
            return stats
    values = decode(block, dtype).reshape(-1)
    if dtype.kind == "complex" and dtype.bits in (64, 128):
        moduli = np.empty(values.size)
        if not numerics.kernels.moduli(values, moduli):
            return Stats(*numerics.kernels.scan(moduli, FLOAT64.layout))
    if dtype is BOOL:
        values = (values.view(np.uint8) != 0).view(np.uint8)
    if not dtype.inexact:
        return Stats(*numerics.kernels.scan(values, Layout(dtype.layout.kind, 8)))
    if dtype.narrow and dtype.kind == "float":
        return measure(values, FLOAT32)._replace(subnormal=_count_subnormals(values, dtype))
    return _measure_scaled(values, dtype)


def measure_decoded(values: Array) -> Stats:
    """The statistics of an array whose NumPy dtype is its real type."""
    return measure(values, DTYPES[values.dtype.name])


def _count_subnormals(values: Array, dtype: DType) -> int:
    return int(np.count_nonzero(is_subnormal(values, dtype)))


def is_subnormal(values: Array, dtype: DType) -> Array:
    """A mask of the decoded values that are subnormal in `dtype`. A complex value is if either part is."""
    smallest_normal = dtype.smallest_normal or np.finfo(values.dtype).smallest_normal
    parts = (values.real, values.imag) if dtype.kind == "complex" else (values,)
    found = [(np.abs(part) < smallest_normal) & (part != 0) for part in parts]
    return np.asarray(found[0] | found[-1])


@np.errstate(all="ignore")
def _measure_scaled(values: Array, dtype: DType) -> Stats:
    """Measures complex values, long doubles and extreme float64. They are scaled to near 1, so no sum overflows."""
    from tensorcheck.arrays.numerics.twin import moments

    nan = posinf = neginf = 0
    if not (finite := np.isfinite(values)).all():
        nan, posinf, neginf = (int(np.count_nonzero(nonfinite(values, [kind]))) for kind in NONFINITE_KINDS)
        values = values[finite]
    if not values.size:
        return Stats(0, nan, posinf, neginf)
    zeros, subnormal = values.size - int(np.count_nonzero(values)), _count_subnormals(values, dtype)
    values = values.astype(np.result_type(values, np.float64), copy=False)
    parts = values.view(values.real.dtype)
    top = np.abs(parts).max()
    exponent = 0 if SAFE_LOW < top < SAFE_HIGH else int(np.frexp(top)[1])
    scaled = np.ldexp(parts, -exponent).view(values.dtype) if exponent else values
    if dtype.kind == "complex":
        scaled = np.abs(scaled)
        values = np.abs(values) if exponent else scaled
    # A modulus can overflow where the parts do not.
    low, high = (
        to_number(exact) if np.isfinite(exact) else wide.ldexp(float(reduced), exponent)
        for exact, reduced in ((values.min(), scaled.min()), (values.max(), scaled.max()))
    )
    return Stats(values.size, nan, posinf, neginf, zeros, subnormal, low, high, *moments(scaled), exponent)
