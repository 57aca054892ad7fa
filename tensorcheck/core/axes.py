"""Finds the axis that a user means: by its number, or by its dimension's name."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from tensorcheck.core import words
from tensorcheck.core.tensor import Tensor

LONGEST = 1 << 22  # The figures of each index take about 100 bytes.


def is_number(axis: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", axis))


def names_of(tensor: Tensor) -> list[str]:
    """Empty, unless every axis has one."""
    names = [posixpath.basename(path) for path in tensor.dimensions]
    return names if len(names) == len(tensor.shape) and all(names) else []


def axis_in(tensor: Tensor, axis: str) -> int | None:
    if is_number(axis):
        return int(axis) % len(tensor.shape) if -len(tensor.shape) <= int(axis) < len(tensor.shape) else None
    return names.index(axis) if axis in (names := names_of(tensor)) else None


def axes_in(tensors: Iterable[Tensor], axis: str) -> dict[Tensor, int]:
    return {tensor: at for tensor in tensors if (at := axis_in(tensor, axis)) is not None}


def absence(tensors: Sequence[Tensor], axis: str) -> str:
    """Why no tensor has the axis."""
    if is_number(axis):
        most = max((len(tensor.shape) for tensor in tensors), default=0)
        return f"no tensor has an axis {axis}: they have at most {words.count(most, 'axis', 'axes')}"
    names = list(dict.fromkeys(name for tensor in tensors for name in names_of(tensor)))
    advice = f"The dimensions are {words.listing(names, most=8)}" if names else "The axes have no names: give a number"
    return f"no tensor has a dimension '{axis}'. {advice}"
