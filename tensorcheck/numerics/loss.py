"""What a cast would lose."""

from typing import NamedTuple

import numpy as np

from tensorcheck.core.dtypes import Array, DType, from_numpy
from tensorcheck.core.wide import Norm, Number
from tensorcheck.numerics.cast import encode
from tensorcheck.numerics.decode import decode
from tensorcheck.numerics.stats import measure


class Loss(NamedTuple):
    overflow: int = 0
    flushed: int = 0
    error: Norm = Norm()
    largest_error: Number = 0
    imaginary: int = 0  # The imaginary parts that are dropped, which `overflow` counts too.

    def merge(self, other: "Loss") -> "Loss":
        return Loss(
            self.overflow + other.overflow,
            self.flushed + other.flushed,
            self.error.merge(other.error),
            max(self.largest_error, other.largest_error),
            self.imaginary + other.imaginary,
        )


@np.errstate(all="ignore")
def loss_of(values: Array, target: DType, scale: float = 1) -> Loss:
    """For flat, decoded values, divided by `scale` for storage. The error of an overflow is that of saturating it."""
    converted = encode(values if scale == 1 else values / np.float64(scale), target, saturate=True)
    back = decode(converted.block, target)
    flushed = int(np.count_nonzero((back == 0) & (values != 0)))
    # The difference between a float32 and its rounding is exact in float32.
    exact_in = np.float32 if values.dtype == back.dtype == np.float32 and scale == 1 else np.float64
    kind = np.result_type(values, back, exact_in)
    errors = np.subtract(back if scale == 1 else back * np.float64(scale), values, dtype=kind)
    stats = measure(errors, from_numpy(errors.dtype))  # type: ignore[arg-type]
    beyond, imaginary = (0 if mask is None else int(np.count_nonzero(mask)) for mask in converted[1:])
    return Loss(beyond + imaginary, flushed, stats.norm, stats.absmax, imaginary)
