"""Looks at a tensor's values where they are."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tensorcheck.arrays import numerics
from tensorcheck.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tensorcheck.tracing.events import KINDS, Kind
from tensorcheck.tracing.marks import Marks
from tensorcheck.tracing.pytorch import private
from tensorcheck.tracing.values import Mask, Values, View

_TESTS = {"nan": torch.isnan, "+inf": torch.isposinf, "-inf": torch.isneginf}
# The width, and the largest finite bit pattern.
_LIMITS = {
    getattr(torch, dtype.name): (dtype.bits // 8, dtype.layout.largest)
    for dtype in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)
}
_DEEPEST = 8
_peak = numerics.kernels.peak


def is_clean(tensor: Any) -> bool:
    """Whether what an op has just written holds no NaN or Inf. This runs after every op."""
    dtype = tensor.dtype
    if (limit := _LIMITS.get(dtype)) is None:
        if not (dtype.is_floating_point or dtype.is_complex):
            return True
    elif tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous():
        return bool(_peak(tensor.data_ptr(), tensor.nbytes, limit[0]) <= limit[1])
    return all(map(_is_finite, parts(tensor)))


def _is_finite(part: Any) -> bool:
    if part.is_cpu and (limit := _LIMITS.get(part.dtype)):
        dense = part if _span(part) == part.numel() else part.contiguous()
        return bool(_peak(dense.data_ptr(), dense.nbytes, limit[0]) <= limit[1])
    return bool(torch.stack(widened(part).aminmax()).isfinite().all())


def _span(part: Any) -> int:
    return 1 + sum((length - 1) * stride for length, stride in zip(part.shape, part.stride(), strict=True))


def is_dispatching(kind: Any) -> bool:
    """Whether it is a subclass that runs ops in its own way."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def parts(tensor: Any) -> list[Any]:
    """The plain tensors of real floats that hold its values. There may be none."""
    tensor = private.untransformed(tensor)
    if is_dispatching(type(tensor)):
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
        inner = (getattr(tensor, name) for name in names)
        return [part for each in inner if isinstance(each, torch.Tensor) for part in parts(each)]
    if not _has_readable_floats(tensor):
        return []
    if tensor.is_nested or tensor.layout is not torch.strided:
        return parts(private.stored_values(tensor))
    if not tensor.numel() or not tensor.data_ptr() or not tensor.untyped_storage().nbytes():  # Sharding frees it.
        return []
    if tensor.is_complex():
        return [torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)]
    return [tensor]


def _has_readable_floats(tensor: Any) -> bool:
    is_packed = "_x2" in str(tensor.dtype)
    if is_packed or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return not (tensor.is_meta or tensor.is_mkldnn or torch.nn.parameter.is_lazy(tensor))


class TorchValues(Values):
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return str(self.tensor.dtype).removeprefix("torch.")

    @property
    def is_plain(self) -> bool:
        return not (self.tensor.is_complex() or self.tensor.is_nested) and self.tensor.layout is torch.strided

    def item(self, shape: Sequence[int], index: tuple[int, ...]) -> Any:
        return self.tensor.expand(shape)[index].item()

    def parts(self) -> Sequence[Values]:
        return [self if part is self.tensor else TorchValues(part) for part in parts(self.tensor)]

    def kinds(self) -> list[Kind]:
        if _is_finite(self.tensor):
            return []
        low, high = self.extremes()
        if math.isnan(high):
            return [kind for kind in KINDS if self.where(kind).any()]
        is_present: dict[Kind, bool] = {"+inf": high == math.inf, "-inf": low == -math.inf}
        return [kind for kind in KINDS if is_present.get(kind)]

    def where(self, kind: Kind, beside: Mask = None) -> Mask:
        mask = _TESTS[kind](widened(self.tensor))
        return mask if beside is None else mask.to(beside.device)

    def first(self, mask: Mask) -> tuple[int, ...]:
        position = int(mask.reshape(-1).view(torch.uint8).argmax())
        return tuple(map(int, np.unravel_index(position, tuple(mask.shape))))

    def count(self, mask: Mask) -> int:
        return int(mask.count_nonzero())

    def extremes(self) -> tuple[float, float]:
        low, high = widened(self.tensor).aminmax()
        return float(low), float(high)

    def is_zeros_and_ones(self) -> bool:
        ones = self.tensor == 1
        return bool(ones.any() and (ones | (self.tensor == 0)).all())

    def storage(self) -> Any:
        return self.tensor.untyped_storage()

    def view(self) -> View:
        width = self.tensor.element_size()
        axes = tuple((stride * width, length) for stride, length in zip(self.tensor.stride(), self.shape, strict=True))
        return View(self.tensor.storage_offset() * width, axes)

    def fills_storage(self) -> bool:
        return bool(self.tensor.nbytes == self.storage().nbytes())


def may_be_marked(tensor: Any, marks: Marks) -> bool:
    try:
        return is_dispatching(type(tensor)) or marks.has(tensor.untyped_storage())
    except (RuntimeError, ValueError):  # It has no storage of its own.
        return True


def widened(part: Any) -> Any:
    """Few ops take 8-bit floats."""
    return part if part.dtype in _LIMITS else part.float()


def named_tensors(value: Any, path: tuple[str, ...] = (), opened: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Those in a module's result or a checkpoint. Given `opened`, it opens any object once, as pickle does."""
    if isinstance(value, torch.Tensor):
        yield ".".join(path), value
    elif len(path) < _DEEPEST:
        members = _members(value)
        if not members and opened is not None and id(value) not in opened and not callable(value):
            opened.add(id(value))
            members = getattr(value, "__dict__", {}).items()
        for key, member in members:
            yield from named_tensors(member, (*path, str(key)), opened)


def _members(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value)
    if isinstance(value, torch.nn.Module):
        return [*value.named_parameters(), *value.named_buffers()]
    if isinstance(value, torch.distributions.Distribution | SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()
