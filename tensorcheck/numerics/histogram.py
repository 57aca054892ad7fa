"""How many values there are of each magnitude."""

from collections import Counter

import numpy as np

from tensorcheck.core.dtypes import Array, DType
from tensorcheck.numerics.decode import decode, is_missing


class Histogram(Counter[int]):
    """Maps e to the number of finite values with 2**e <= |x| < 2**(e + 1)."""

    def merge(self, other: "Histogram") -> "Histogram":
        return Histogram(self + other)


@np.errstate(all="ignore")
def histogram(block: Array, dtype: DType, missing: Array | None = None) -> Histogram:
    values = decode(block if missing is None else block[~is_missing(block, missing)], dtype).reshape(-1)
    sizes = np.abs(values if dtype.inexact else values.astype(np.float64))
    exponents = np.frexp(sizes[np.isfinite(sizes) & (sizes != 0)])[1] - 1
    if not exponents.size:
        return Histogram()
    low = int(exponents.min())
    return Histogram({low + at: count for at, count in enumerate(np.bincount(exponents - low).tolist()) if count})
