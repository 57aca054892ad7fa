"""Tensors and files as a report lists them.

As in every body of a report, the fields are the JSON's. One whose default is None is left out while it is None,
and a trailing underscore is dropped.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorcheck.core.dtypes import Array
from tensorcheck.core.tensor import Role
from tensorcheck.core.wide import Number


class Bin(NamedTuple):
    """A histogram's bin: how many magnitudes lie from 2**exponent up to twice that."""

    exponent: int
    count_: int


class Decoding(NamedTuple):
    """The name and shape of a quantized or packed tensor once it is decoded, and its encoding."""

    name: str
    shape: list[int]
    encoding: str


class By(NamedTuple):
    """The statistics of --by. Each array has one element per index of the axis, masked where a slice has no values."""

    axis: int
    nan: Array
    posinf: Array
    neginf: Array
    missing: Array
    unwritten: Array
    min: Array
    max: Array
    mean: Array
    std: Array
    dimension: str | None = None


class TensorEntry(NamedTuple):
    """A tensor's statistics. The fields are also the names that --assert conditions use.

    The name, dtype and shape are as stored. The statistics are of the decoded values.
    """

    name: str
    role: Role
    dtype: str
    shape: list[int]
    elements: int
    nan: int
    posinf: int
    neginf: int
    missing: int
    unwritten: int
    zeros: int
    subnormal: int
    min: Number | None
    max: Number | None
    absmax: Number | None
    mean: Number | None
    std: Number | None
    l2: Number
    first_nonfinite: list[int] | None
    stored_as: str | None = None
    encoding: str | None = None
    histogram: Sequence[Bin] | None = None
    decoded: Decoding | None = None
    same_as: str | None = None  # The first name of a tied tensor, if this is another.
    allowed: str | None = None  # The NaN and Inf that the policy allows, as in "2 -Inf".
    left_alone: str | None = None  # Why a clip or a cast did not change the tensor.
    file: str | None = None
    values: Sequence[Any] | None = None  # The first few values, for --print and eval.
    quantiles: Mapping[str, Number | None] | None = None
    by: By | None = None
    dates: Sequence[str] | None = None  # For dates or time spans: `min` and `max` as text.

    @property
    def nonfinite(self) -> int:
        return self.nan + self.posinf + self.neginf


class Skipped(NamedTuple):
    """A member of a file that holds no numbers."""

    name: str
    reason: str


class FileEntry(NamedTuple):
    path: str
    format: str
    tensors: Sequence[TensorEntry]
    skipped: Sequence[Skipped]


class Totals(NamedTuple):
    """The sums over all tensors. A tied tensor with several names counts once."""

    tensors: int
    elements: int
    nan: int
    posinf: int
    neginf: int
    missing: int
    unwritten: int
    bytes: int
    l2: Number
    global_norm: Number

    @property
    def nonfinite(self) -> int:
        return self.nan + self.posinf + self.neginf
