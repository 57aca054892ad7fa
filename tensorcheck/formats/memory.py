"""Arrays in memory, as one more format."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorcheck.core import boxes, limits
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import DTYPES, Array, DType, from_numpy
from tensorcheck.core.errors import UsageError
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.formats.common import records
from tensorcheck.formats.common.roles import role_of
from tensorcheck.formats.common.strided import slowest_first, strided_tile, to_native

PATH = "<memory>"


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


def as_array(value: Any) -> Array:
    """A NumPy view of an array, a list or a framework's CPU tensor."""
    if hasattr(value, "detach") and hasattr(value, "resolve_conj"):
        return _from_torch(value)
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make an array of this {type(value).__name__}: {error}") from error


def _from_torch(tensor: Any) -> Array:
    import torch  # Loaded already: the caller holds one of its tensors.

    if tensor.device.type != "cpu":
        raise UsageError(f"the tensor is on {tensor.device}; pass tensor.cpu()")
    if tensor.layout != torch.strided:
        raise UsageError("the tensor is sparse; pass its values, or a tensorcheck.SparseTensor")
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor).detach().resolve_conj().resolve_neg()
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise UsageError(f"the type {tensor.dtype} is not supported")
    if dtype.in_numpy:
        return np.asarray(tensor.numpy())
    return np.asarray(tensor.view(getattr(torch, f"int{dtype.bits}")).numpy()).view(dtype.to_numpy())


def tensor_of(name: str, value: Any) -> Tensor:
    array = as_array(value)
    if (dtype := from_numpy(array.dtype)) is None:
        raise UsageError(f"{name} must hold numbers, but its dtype is {array.dtype}")
    return Tensor(name, dtype, InMemory(array, dtype))


def add_array(file: TensorFile, name: str, array: Array, options: ReadOptions) -> None:
    whole = InMemory(array)
    for full_name, leaf, dtype in records.numeric_leaves(file, name, array.dtype, options):
        source = records.Field(whole, leaf, dtype) if leaf.path else InMemory(array, dtype)
        file.tensors.append(Tensor(full_name, dtype, source, role_of(full_name, source.shape)))


def read_value(value: Any) -> TensorFile:
    """An array, or a mapping of arrays, which may nest as a checkpoint does."""
    file = TensorFile(PATH, "memory")
    seen: dict[Any, Array] = {}
    for name, item in _flatten("", value, 0):
        array, before = as_array(item), len(file.tensors)
        add_array(file, name or "array", array, ReadOptions())
        place = array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
        if array.size and array.dtype.names is None:
            seen[place] = array  # Keeps its address from being used again.
            for tensor in file.tensors[before:]:
                tensor.tie = place
    return file


def _flatten(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > limits.NESTING:
        raise UsageError(f"the mapping nests more than {limits.NESTING} deep")
    if isinstance(value, Mapping):
        items: Iterable[tuple[Any, Any]] = value.items()
    elif isinstance(value, list | tuple) and not _is_plain(value):
        items = enumerate(value)
    else:
        yield name, value
        return
    for key, item in items:
        yield from _flatten(f"{name}.{key}" if name else str(key), item, depth + 1)


def _is_plain(sequence: Any) -> bool:
    """Whether it is nested lists of numbers that make one array."""
    if not sequence or any(getattr(item, "ndim", 0) or hasattr(item, "detach") for item in sequence):
        return False
    try:
        return np.asarray(sequence).dtype.kind in "biufc"
    except (TypeError, ValueError, RuntimeError):
        return False
