"""Describes an index of a tensor by its file's coordinates, as in "time=2020-01-03, lat=-3, lon=42"."""

import math
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck.arrays.numerics.decode import decode
from tensorcheck.core import axes, boxes, words
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.measure import read_block

if TYPE_CHECKING:
    from tensorcheck.core.clock import Clock


class Coordinates(NamedTuple):
    """The coordinate values along one axis, if its file has any."""

    dimension: str
    values: Array | None = None
    units: str = ""
    clock: "Clock | None" = None

    def value(self, index: int) -> float | None:
        if self.values is None or index >= self.values.size or not math.isfinite(self.values[index]):
            return None
        return float(self.values[index])

    def describe(self, index: int) -> str:
        """Such as "time=48 h", or "time[8]" if the index has no coordinate value."""
        if self.values is None or self.value(index) is None:
            return f"{self.dimension}[{index}]"
        if self.clock:
            return f"{self.dimension}={self.clock.text(self.values[index].item())}"
        digits = 7 if self.values.itemsize == 4 else 12  # More digits would show the rounding error of the type.
        return f"{self.dimension}={words.number(self.values[index].item(), digits)} {self.units}".rstrip()


def of_axis(file: TensorFile, tensor: Tensor, axis: int) -> Coordinates:
    if not (names := axes.names_of(tensor)):
        return Coordinates("")
    path = tensor.dimensions[axis]
    variable = file.coordinate(path)
    if variable and variable.dtype.kind != "complex" and 0 < variable.size <= axes.MAX_AXIS_LENGTH:
        with suppress(ReadError):  # The scan reports this error, if the variable is selected.
            values = decode(read_block(variable.source, boxes.whole(variable.shape), Fetcher()), variable.dtype)
            labels = file.labels().get(variable.name)
            units = (labels.units if labels else None) or ""
            units = "" if units.startswith("degree") or units == "1" else units
            return Coordinates(names[axis], values, units, variable.clock)
    return Coordinates(names[axis])


def describe_index(file: TensorFile, tensor: Tensor, index: Shape) -> str:
    if not axes.names_of(tensor):
        return words.index(index)
    named = ", ".join(of_axis(file, tensor, axis).describe(at) for axis, at in enumerate(index))
    return f"{named} (index {words.index(index)})"


def step_box(tensor: Tensor, axis: int, index: int) -> Box:
    """The part of a tensor at one index of an axis."""
    whole = boxes.whole(tensor.shape)
    return (*whole[:axis], slice(index, index + 1), *whole[axis + 1 :])
