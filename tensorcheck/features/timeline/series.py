"""One tensor's statistics at every checkpoint of a run.

Throughout this package, a position is the index of a checkpoint in the run: 0, 1, 2 for the steps 100, 200, 300.
"""

import re
import sys
from array import array
from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorcheck.arrays.numerics.slices import Figure, Slices
from tensorcheck.arrays.numerics.stats import Stats
from tensorcheck.core.dtypes import Array
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.features.timeline.order import CheckpointFiles
from tensorcheck.files.formats.common.roles import PARAMETER_KEY

_WEIGHT_MATRIX = re.compile(r"(^|[./_])(weight|kernel|embedding)(:0)?$")
_SQUARED_STATE = re.compile(r"(_sq|square_avg|velocity|\bsum)$|(^|[./])(nu|sum_of_squares)[./]")
_BOOKKEEPING = re.compile(r"(?i)(^|[./_:])(time|d?t|step|iter\w*|epoch|cycle|lr|loss|scale|grad_norm|tokens)s?(_\*)?$")
_KERAS_VARIABLE = re.compile(r"(^|/)vars/\d+$")


class Location(NamedTuple):
    """Where a tensor is stored, from the position `start` on."""

    start: int
    checkpoint: CheckpointFiles
    file: str
    name: str
    axis: int | None = None  # The axis whose indices are the steps, if the tensor holds several.


class History(NamedTuple):
    """Each array has one element for each position, which is NaN where the checkpoint lacks the tensor."""

    absmax: Array
    l2: Array
    value_range: Array  # max − min.
    finite: Array  # The number of finite values.
    nonfinite: Array  # The number of NaN and Inf values that the policy does not allow.
    gaps: Array  # The number of values that are missing, or were never written.


class Series:
    """A tensor that is followed through a run. `key` is its name in every checkpoint."""

    def __init__(self, key: str, tensor: Tensor, size: int, *, file_holds_a_model: bool) -> None:
        self.key, self.role = key, tensor.role
        self.size = size  # The number of values at one position.
        is_optimizer_state = tensor.role == "optimizer"
        self.in_model = file_holds_a_model or is_optimizer_state  # Otherwise it is a field, such as a temperature.
        self.is_weight_matrix = len(tensor.shape) > 1 and bool(_WEIGHT_MATRIX.search(key))
        self.holds_squares = is_optimizer_state and bool(_SQUARED_STATE.search(key))
        # A step counter, a time or a logged scalar may grow without limit.
        self.is_bookkeeping = self.role not in ("data", "optimizer") or (size == 1 and bool(_BOOKKEEPING.search(key)))
        # A model's tensors of one kind, such as all its parameters or all exp_avg, have values of about the same size.
        self.kind = key.rpartition(".")[2] if is_optimizer_state else self.role
        self.locations: list[Location] = []
        self.has_judged_gaps = False  # Whether the gap rule has a finding on it, which says all there is to say.
        self.run_length = 0  # The number of checkpoints. It must be set before `history` is read.
        self._rows = array("d")  # Flat rows, each with a position and then the fields of History.

    def add(self, location: Location, stats: Stats, nonfinite: int, gaps: int) -> None:
        """Adds the statistics of one checkpoint."""
        value_range = float(stats.high) - float(stats.low) if stats.finite else 0
        sizes = (min(float(size), sys.float_info.max) for size in (stats.absmax, stats.norm.value, value_range))
        self._rows.extend((location.start, *sizes, stats.finite, nonfinite, gaps))
        self.locations.append(location)

    @np.errstate(over="ignore")
    def add_slices(self, location: Location, slices: Slices, nonfinite: Array, gaps: Array) -> None:
        """Adds the statistics of every index of an axis."""
        value_range = np.maximum(slices.table[Figure.HIGH] - slices.table[Figure.LOW], 0)
        sizes = np.minimum([slices.absmax, slices.l2, value_range], sys.float_info.max)
        columns = [location.start + np.arange(nonfinite.size), *sizes, slices.table[Figure.FINITE], nonfinite, gaps]
        self._rows.frombytes(np.stack(columns, axis=1).tobytes())
        self.locations.append(location)

    def location_at(self, position: int) -> Location:
        return self.locations[max(bisect_right(self.locations, position, key=lambda each: each.start) - 1, 0)]

    @cached_property
    def history(self) -> History:
        rows = np.frombuffer(self._rows).reshape(-1, 1 + len(History._fields))
        table = np.full((len(History._fields), self.run_length), np.nan)
        table[:, rows[:, 0].astype(int)] = rows[:, 1:].T
        return History(*table)


def holds_a_model(file: TensorFile) -> bool:
    """Whether the file has optimizer state, or any tensor whose name ends in a word such as `weight`."""
    return any(
        tensor.role == "optimizer" or PARAMETER_KEY.search(tensor.name) or _KERAS_VARIABLE.search(tensor.name)
        for tensor in file.tensors
    )
