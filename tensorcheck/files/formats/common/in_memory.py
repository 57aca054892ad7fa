"""NumPy arrays in memory as tensors."""

from collections.abc import Iterable

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import FLOAT64, Array, DType
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.formats.common.strided import slowest_first, strided_tile, to_native


class InMemory(Source):
    def __init__(self, array: Array, dtype: DType | None = None) -> None:
        self.array, self.shape, self.dtype = array, array.shape, dtype

    @property
    def tile(self) -> Shape:
        return strided_tile(self.shape, self.array.strides, self.array.itemsize)

    def blocks(self) -> Iterable[Box]:
        return boxes.grid(boxes.whole(self.shape), self.tile, slowest_first(self.array.strides))

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        values = boxes.part(self.array, box)
        return to_native(values).view(self.dtype.storage) if self.dtype else values


def rare_value(dtype: DType) -> Array:
    """A marker for missing values, where the others are not known beforehand. For types of 32 bits or more.

    It is near the type's limit but not at it, since masks use the limit itself.
    """
    limit = dtype.lowest or dtype.largest
    return np.array([limit * 0.987654321 if dtype.inexact else limit - limit // 81], dtype.storage)


def with_missing(tensor: Tensor, values: Array, mask: Array) -> Tensor:
    """Returns the tensor with its masked values replaced by a fill value that occurs nowhere else in it."""
    dtype, present = tensor.dtype, values[~mask]
    if dtype.inexact:
        extremes = np.array([dtype.lowest, dtype.largest]).astype(values.dtype)
    else:
        extremes = np.array([dtype.lowest], values.dtype)
    unused = [each for each in extremes if np.isfinite(each) and each not in present]
    unused = unused or list(np.setdiff1d(np.arange(present.size + 1).astype(values.dtype), present))
    if not unused:  # Every value of this small type occurs, so a wider type is needed.
        wider = values.astype(np.float64)
        return with_missing(Tensor(tensor.name, FLOAT64, InMemory(wider, FLOAT64), tensor.role), wider, mask)
    filled = np.where(mask, unused[0], values).astype(values.dtype.newbyteorder("="))
    missing = np.array(unused[:1], filled.dtype).view(dtype.storage)
    return Tensor(tensor.name, dtype, InMemory(filled, dtype), tensor.role, missing=missing)
