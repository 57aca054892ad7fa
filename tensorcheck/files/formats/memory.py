"""Python objects in memory, read as if they were one more file format."""

import math
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from datetime import date, timedelta
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from tensorcheck.arrays.frameworks import containers
from tensorcheck.arrays.frameworks.arrays import as_array, comes_from, is_masked, is_torch
from tensorcheck.arrays.frameworks.columns import as_arrow
from tensorcheck.arrays.frameworks.containers import Leaf
from tensorcheck.arrays.frameworks.sparse import as_sparse, is_sparse
from tensorcheck.core import words
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import FLOAT64, Array, DType, from_numpy
from tensorcheck.core.errors import UsageError, cause_of
from tensorcheck.core.findings import Fate
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats import held
from tensorcheck.files.formats.common import contents, records, rules
from tensorcheck.files.formats.common.chunked import COrderSource, unwritten_values
from tensorcheck.files.formats.common.in_memory import InMemory, with_missing
from tensorcheck.files.formats.common.numbers import PythonNumbers
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.signatures import HEAD_BYTES
from tensorcheck.files.storage import Bytes, Region

PATH = "<memory>"
_OPTIONS = ReadOptions(reads_dates=True)


class _OnDevice(COrderSource):
    """A PyTorch tensor on an accelerator, which is copied to the host block by block."""

    def __init__(self, tensor: Any, dtype: DType) -> None:
        self.tensor, self.shape, self.raw = tensor.detach(), tuple(tensor.shape), dtype.storage

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        return as_array(self.tensor[box].cpu()).view(self.raw)


def tensor_of(name: str, value: Any) -> Tensor:
    array = as_array(value)
    if (dtype := from_numpy(array.dtype)) is None:
        raise UsageError(f"{name} must hold numbers, but its dtype is {array.dtype}")
    return Tensor(name, dtype, InMemory(array, dtype))


def sparse_tensors(name: str, value: Any) -> list[Tensor]:
    """Returns the stored values and the indices of a sparse array, as two tensors."""
    sparse = as_sparse(value).canonical()
    values, indices = tensor_of(name, sparse.values), tensor_of(f"{name}.indices", sparse.indices)
    values.encoding = "sparse" if sparse.shape is None else f"sparse, of shape {words.shape(sparse.shape)}"
    indices.role = "index"
    return [values, indices]


class Ties:
    """Finds tied tensors. The same memory under several keys counts once, but in a list it counts each time."""

    def __init__(self) -> None:
        self._listed: Counter[Hashable] = Counter()

    def of(self, leaf: Leaf, array: Array) -> Hashable:
        """Returns the array's `Tensor.tie`, which is valid while the array lives.

        JAX arrays are never tied, since JAX may share the memory of equal results, such as two gradients.
        """
        if not array.size or array.dtype.names or is_masked(leaf.value) or comes_from(leaf.value, "jax", "jaxlib"):
            return None
        return self.at(leaf, (array.__array_interface__["data"][0], array.shape, array.strides, array.dtype))

    def at(self, leaf: Leaf, place: Hashable) -> Hashable:
        """Returns the `Tensor.tie` of a leaf whose memory is identified by `place`."""
        if leaf.has_key:
            return place, 1
        self._listed[place] += 1
        return place, self._listed[place]


def read_object(value: Any, path: str = PATH) -> TensorFile:
    """Returns all that an object holds, as if it had been saved as a checkpoint."""
    if type(value) in (list, tuple) and not value:  # NumPy would take it for an empty array.
        return read_leaves([], path)
    tree = containers.take_apart(value, by_columns=lambda _: True, scope="everything")
    return read_leaves(containers.leaves(tree), path, as_checkpoint=True, with_coordinates=True)


def read_leaves(
    leaves: Sequence[Leaf], path: str = PATH, *, as_checkpoint: bool = False, with_coordinates: bool = False
) -> TensorFile:
    """Returns the leaves of a container as a file.

    With `as_checkpoint`, a Python Inf under a key beside the arrays is judged as it would be in a saved file. With
    `with_coordinates`, xarray's coordinates are added as tensors.
    """
    leaves = [*leaves, *_coordinates_of(leaves)] if with_coordinates else leaves
    file, ties = TensorFile(path, "memory"), Ties()
    numbers, has_arrays = PythonNumbers(file), any(hasattr(leaf.value, "shape") for leaf in leaves)
    for leaf in leaves:
        name, count_before = leaf.name or "array", len(file.tensors)
        try:
            is_infinite_setting = leaf.has_key and type(leaf.value) is float and math.isinf(leaf.value)
            if as_checkpoint and has_arrays and is_infinite_setting:
                numbers.add(name, leaf.value)
            else:
                _add(file, name, leaf, ties)
        except Exception as error:  # Each library raises its own error when it cannot hand over values.
            file.not_read(name, cause_of(error))
        for tensor in file.tensors[count_before:]:
            if leaf.role and tensor.role == "data":
                tensor.role = leaf.role
    _take_metadata(file, [leaf for leaf in leaves if held.is_held(leaf.value)])
    return file


def _take_metadata(file: TensorFile, leaves: Sequence[Leaf]) -> None:
    """From the variables of open datasets."""
    labelled = {leaf.name or "array": leaf.value for leaf in leaves}
    file.labels = lambda: {name: held.labels_of(value) for name, value in labelled.items()}
    owners = {id(leaf.owner): leaf.owner for leaf in leaves}
    file.feature_type = "".join(str(held.attributes_of(owner).get("featureType", "")) for owner in owners.values())
    file.is_netcdf = any(map(held.is_netcdf, labelled.values()))


def is_labelled(value: Any) -> bool:
    """Whether a value is an xarray object with coordinates."""
    return comes_from(value, "xarray") and hasattr(value, "coords")


def _coordinates_of(leaves: Sequence[Leaf]) -> Iterable[Leaf]:
    """Returns the coordinates of xarray's variables.

    As in a file, each is named as a sibling of its variable.
    """
    found = {
        (*leaf.path[:-1], key): coordinate
        for leaf in leaves
        if is_labelled(leaf.value)
        for key, coordinate in leaf.value.coords.items()
        if coordinate.dtype.kind in "biufcMm" or _holds_cftime_dates(coordinate)
    }
    taken = {leaf.path for leaf in leaves}
    return (Leaf(path, value, True, "coordinate") for path, value in found.items() if path not in taken)


def _add(file: TensorFile, name: str, leaf: Leaf, ties: Ties) -> None:
    value = leaf.value
    if what := without_numbers(value):
        file.skip(name, what)
    elif is_sparse(value):
        file.tensors += sparse_tensors(name, value)
    elif is_torch(value) and (value.is_meta or "Uninitialized" in type(value).__name__):
        file.skip(name)
        file.report(rules.NO_DATA, name, "a meta or lazy tensor, which has no values to check")
    elif is_torch(value) and value.device.type != "cpu":
        dtype = tensor_of(name, value.new_empty(0).cpu()).dtype
        tie = ties.at(leaf, (value.device, value.data_ptr(), value.shape, value.stride(), value.dtype))
        file.tensors.append(Tensor(name, dtype, _OnDevice(value, dtype), role_of(name, tuple(value.shape), dtype), tie))
    elif (column := as_arrow(value)) is not None:
        from tensorcheck.files.formats.tables import columns, parts

        columns.add_columns(file, parts.InMemory(name, column), _OPTIONS)
    elif _holds_cftime_dates(value):
        file.tensors.append(_cftime_tensor(name, value))
    elif held.is_held(value):
        _add_held(file, name, leaf, ties)
    else:
        _add_array(file, name, leaf, ties)


def _holds_cftime_dates(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or is_labelled(value)
    return is_array and value.dtype == object and value.size > 0 and comes_from(np.asarray(value).flat[0], "cftime")


def _cftime_tensor(name: str, value: Any) -> Tensor:
    import cftime

    from tensorcheck.core.clock import Clock

    dates, units = np.asarray(value), "microseconds since 1970-01-01"
    tensor = tensor_of(name, np.asarray(cftime.date2num(dates, units), np.int64))
    tensor.clock, tensor.role = Clock.of_cf(units, dates.flat[0].calendar), "date"
    return tensor


def _add_held(file: TensorFile, name: str, leaf: Leaf, ties: Ties) -> None:
    value = leaf.value
    if comes_from(value, "h5py"):
        from tensorcheck.files.formats.hdf5 import conventions

        attributes = conventions.attributes_of(value.id)
        if conventions.is_placeholder(attributes, value.id) or conventions.non_numeric_content(name, attributes):
            file.skip(name)
            return
        _report_unwritten_chunks(file, name, value)
    for full_name, field, dtype in records.numeric_leaves(file, name, value.dtype, _OPTIONS):
        if held.has_masked_chunks(value) and not (dtype.inexact and dtype.bits >= 32):
            dtype = FLOAT64
        whole = held.Held(value, None if field.path else dtype)
        source = records.Field(whole, field, dtype)
        tensor = Tensor(full_name, dtype, source, role_of(full_name, source.shape, dtype), missing=whole.marker)
        file.tensors.append(records.with_dates(tensor, field.raw))
        if not field.path:
            tensor.tie = ties.at(leaf, id(value))
            held.apply_conventions(tensor, value, "/".join(map(str, leaf.path[:-1])))


def _report_unwritten_chunks(file: TensorFile, name: str, dataset: Any) -> None:
    """Reports the chunks of an open h5py dataset that were never written. h5py silently reads them as the fill."""
    from tensorcheck.files.formats.hdf5 import conventions, storage

    attributes = conventions.attributes_of(dataset.id)
    is_excused = conventions.is_placeholder(attributes, dataset.id) or attributes.keys() & conventions.FILLS
    if dataset.shape and not (is_excused or dataset.is_virtual or dataset.external):
        written = storage.written_parts(dataset.id, dataset.id.get_create_plist())
        if written is not None:
            count, first = unwritten_values(written, dataset.shape)
            share = f"{count:,} of {words.count(dataset.size, 'value')}"
            file.report(rules.UNWRITTEN, name, f"{share} never written, first at {words.index(first)}")


def without_numbers(value: Any) -> str | None:
    """Returns "text" or "objects" for a value that holds no numbers, and None for one that may hold some."""
    if isinstance(value, str | os.PathLike):
        return "text"
    if isinstance(value, bytes | bytearray):
        content = contents.identify("", Region.of(Bytes(bytes(value))), bytes(value[:HEAD_BYTES]))
        return "text" if content.fate is Fate.NO_NUMBERS else None
    is_setting = isinstance(value, Enum | type | np.dtype | FunctionType | BuiltinFunctionType | slice | ModuleType)
    is_torch_setting = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device", "layout")
    is_random_key = str(getattr(value, "dtype", "")).startswith("key<")
    if value is None or is_setting or is_torch_setting or is_random_key or comes_from(value, "datetime"):
        return "objects"
    return None


def _add_array(file: TensorFile, name: str, leaf: Leaf, ties: Ties) -> None:
    array, mask = _values_and_mask(leaf.value)
    if array.dtype.names and array.dtype.hasobject:
        file.not_read(name, "the objects in its records are not looked into")
    whole = InMemory(array)
    for full_name, field, dtype in records.numeric_leaves(file, name, array.dtype, _OPTIONS):
        source = records.Field(whole, field, dtype) if field.path or field.raw.kind in "Mm" else InMemory(array, dtype)
        tensor = Tensor(full_name, dtype, source, role_of(full_name, source.shape, dtype), ties.of(leaf, array))
        if records.with_dates(tensor, field.raw).clock:
            tensor.tie = None
        elif mask is not None and (own_mask := records.field_of(mask, field.path)).any():
            tensor = with_missing(tensor, records.field_of(array, field.path), own_mask)
        file.tensors.append(tensor)


def _values_and_mask(value: Any) -> tuple[Array, Array | None]:
    """Returns any array-like as a NumPy array, and a mask that is True at its missing values, if it has one."""
    if comes_from(value, "dask") and hasattr(value, "compute"):  # np.asarray would drop the masks of its chunks.
        value = value.compute()
    if getattr(getattr(value, "dtype", None), "tz", None):  # Dates with a time zone, whose `values` are in UTC.
        return as_array(value.values), None
    if hasattr(getattr(value, "dtype", None), "numpy_dtype") and hasattr(value, "isna"):  # A pandas column with NA.
        raw = np.dtype(value.dtype.numpy_dtype)
        if raw.kind in "biufc":
            return value.to_numpy(raw, na_value=raw.type(0)), np.asarray(value.isna())
    if hasattr(value, "get_data") and hasattr(value, "get_mask"):  # PyTorch's mask is True where a value is present.
        return as_array(value.get_data()), ~as_array(value.get_mask())
    is_sequence = (
        hasattr(type(value), "__len__")
        and hasattr(type(value), "__getitem__")
        and not isinstance(value, bytes | bytearray)
    )
    if not (is_sequence or hasattr(value, "__array__") or isinstance(value, Number)):
        raise UsageError(f"{type(value).__name__} objects are not looked into. Pass their arrays")
    values, mask = as_array(value), np.ma.getmaskarray(value) if is_masked(value) else None
    return (values, mask) if values.dtype.kind != "O" else _objects_as_numbers(values, mask)


def _objects_as_numbers(objects: Array, mask: Array | None) -> tuple[Array, Array | None]:
    """Converts an array of Python objects to numbers, and masks the items that are not numbers, such as None.

    An array of text and NaN is taken for text, since NaN is how pandas marks a missing text.
    """
    kinds = {type(item) for item in objects.flat}
    is_number = np.vectorize(lambda item: isinstance(item, Number), otypes=[bool])(objects)
    if not all(issubclass(kind, Number) or _is_non_numeric_scalar(kind) for kind in kinds):
        raise UsageError(f"the {words.listing(sorted(kind.__name__ for kind in kinds))} objects are not looked into")
    numbers = np.array(np.where(is_number, objects, 0).tolist())
    if numbers.dtype.kind == "O":  # Decimals, or integers of over 64 bits.
        numbers = numbers.astype(float)
    is_text = objects.ndim < 2 and any(issubclass(kind, str) for kind in kinds) and np.isnan(numbers[is_number]).all()
    if is_text or not is_number.any():
        return np.empty(objects.shape, "U1"), None
    return numbers, ~is_number if mask is None else mask | ~is_number


def _is_non_numeric_scalar(kind: type) -> bool:
    return issubclass(kind, str | NoneType | np.bool_ | Enum | date | timedelta) or kind.__name__ == "NAType"
