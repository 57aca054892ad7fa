"""The two sparse containers. Values at a repeated index add up, in the tensor that they stand for."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import UsageError
from tensorcheck.formats.memory import as_array


@dataclass(frozen=True, eq=False)
class IndexedSlices:
    """Some rows of a tensor: `values[i]` is row `indices[i]`."""

    values: Any
    indices: Any
    dense_shape: Any = None

    def __post_init__(self) -> None:
        if as_array(self.indices).shape != as_array(self.values).shape[:1] or not as_array(self.values).ndim:
            raise UsageError("IndexedSlices needs one index for each row of values")


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """Some elements of a tensor: `values[i]` is at `indices[i]`."""

    indices: Any
    values: Any
    dense_shape: Any

    def __post_init__(self) -> None:
        values, indices = as_array(self.values), as_array(self.indices)
        if values.ndim != 1 or (values.size and indices.shape != (values.size, len(self.dense_shape))):
            raise UsageError("SparseTensor needs flat values, and for each an index with one number for each axis")


class Repeats:
    """Adds up the values that a sparse container has at one index."""

    def __init__(self, sparse: IndexedSlices | SparseTensor) -> None:
        self.sparse = sparse
        self.unique, self.first, self.group = np.unique(
            as_array(sparse.indices), axis=0, return_index=True, return_inverse=True
        )
        self.group = self.group.reshape(-1)

    @cached_property
    def exist(self) -> bool:
        return len(self.first) < len(self.group)

    @property
    def dense_size(self) -> int | None:
        shape = self.sparse.dense_shape
        return None if shape is None else math.prod(map(int, shape))

    def sums(self, values: Array) -> Array:
        sums = np.zeros((len(self.first), *values.shape[1:]), np.result_type(values, np.float64))
        np.add.at(sums, self.group, values)
        return sums

    def stand_in(self, values: Array, axes: tuple[int, ...]) -> Array:
        """An array of the values' shape whose norms along `axes` are those of the dense tensor."""
        spread = self.sums(values)[self.group]
        if 0 in axes:
            spread[np.arange(len(self.group)) != self.first[self.group]] = 0
        return spread

    def merged(self, values: Array) -> IndexedSlices | SparseTensor:
        return replace(self.sparse, values=values, indices=self.unique)
