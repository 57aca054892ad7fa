"""Finds the axis that a user means: by its number, or by its dimension's name."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from tensorcheck.core import words
from tensorcheck.core.tensor import Tensor

MAX_AXIS_LENGTH = 1 << 22  # The longest axis that gets statistics per index. Each index takes about 100 bytes.


def is_number(axis: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", axis))


def names_of(tensor: Tensor) -> list[str]:
    """The names of a tensor's dimensions, or an empty list unless every axis has a name."""
    names = [posixpath.basename(path) for path in tensor.dimensions]
    return names if len(names) == len(tensor.shape) and all(names) else []


def _axis_number(tensor: Tensor, axis: str) -> int | None:
    """The position of an axis that is given by number or by name, or None if the tensor has no such axis."""
    names, ndim = [posixpath.basename(path) for path in tensor.dimensions], len(tensor.shape)
    if is_number(axis):
        return int(axis) % ndim if -ndim <= int(axis) < ndim else None
    return names.index(axis) if axis and axis in names[:ndim] else None


def axes_in(tensors: Iterable[Tensor], axis: str) -> dict[Tensor, int]:
    """The tensors that have the axis, each with the axis's position."""
    return {tensor: at for tensor in tensors if (at := _axis_number(tensor, axis)) is not None}


def no_such_axis_message(tensors: Sequence[Tensor], axis: str) -> str:
    """The error message for an axis that none of the tensors has. It lists the axes that they do have."""
    if is_number(axis):
        most = max((len(tensor.shape) for tensor in tensors), default=0)
        return f"no tensor has an axis {axis}: they have at most {words.count(most, 'axis', 'axes')}"
    names = list(dict.fromkeys(name for tensor in tensors for name in names_of(tensor)))
    advice = f"The dimensions are {words.listing(names, most=8)}" if names else "The axes have no names: give a number"
    return f"no tensor has a dimension '{axis}'. {advice}"
