"""Finds the plain values inside Arrow's nested types."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorcheck.core.boxes import Shape
from tensorcheck.core.dtypes import Array

Step = str | None  # Into the field of a struct that has this name, or with None into the items of lists.


class Path(NamedTuple):
    steps: tuple[Step, ...]
    type: Any  # Of the values.
    declared_shape: Shape | None = None  # Of each row, if the type is a tensor's.


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def paths_in(kind: Any) -> Iterator[Path]:
    """In the order of Parquet's columns."""
    if isinstance(kind, pa.BaseExtensionType):
        order = list(getattr(kind, "permutation", None) or ())
        is_plain_tensor = isinstance(kind, pa.FixedShapeTensorType) and order == sorted(order)
        shape = tuple(kind.shape) if is_plain_tensor else None
        yield from (path._replace(declared_shape=shape) for path in paths_in(kind.storage_type))
    elif pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        yield from paths_in(kind.value_type)
    elif pa.types.is_map(kind):
        yield from paths_in(_as_list(kind))
    elif _is_list(kind):
        yield from (path._replace(steps=(None, *path.steps)) for path in paths_in(kind.value_type))
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from (path._replace(steps=(field.name, *path.steps)) for path in paths_in(field.type))
    else:
        yield Path((), kind)


def _as_list(kind: Any) -> Any:
    return pa.list_(pa.struct([kind.key_field, kind.item_field]))


def _plain(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if pa.types.is_dictionary(array.type):
        return _plain(array.dictionary_decode())
    if pa.types.is_run_end_encoded(array.type):
        return _plain(pc.run_end_decode(array))
    return array.cast(_as_list(array.type)) if pa.types.is_map(array.type) else array


class Flattened(NamedTuple):
    values: Any  # An array of plain values.
    lengths: list[Array]  # For each level of lists, from the outside in, each list's length. A null has -1.


def flattened(array: Any, steps: Sequence[Step]) -> Flattened:
    lengths = []
    for step in steps:
        array = _plain(array)
        if step is None:
            lengths.append(pc.list_value_length(array).fill_null(-1).to_numpy())
            array = array.flatten()
        else:
            array = pc.struct_field(array, [array.type.get_all_field_indices(step)[0]])
    return Flattened(_plain(array), lengths)


def numpy_type(kind: Any) -> np.dtype[Any] | None:
    """None if the values are not numbers or dates. Decimals become doubles, and times of day spans since midnight."""
    if pa.types.is_decimal(kind):
        return np.dtype(float)
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind) or pa.types.is_time(kind):
        return np.dtype(f"{'M' if pa.types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    if pa.types.is_date(kind):
        return np.dtype("M8[D]" if pa.types.is_date32(kind) else "M8[ms]")
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    return _number_type(kind) if pa.types.is_floating(kind) or pa.types.is_integer(kind) else None


def _number_type(kind: Any) -> np.dtype[Any]:
    """pyarrow's own `to_pandas_dtype` needs pandas in older releases."""
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}")


def as_numpy(values: Any) -> tuple[Array, Array | None]:
    """The values, which are arbitrary where they are null, and a mask of those places if there are any."""
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.float64())
    elif pa.types.is_boolean(values.type):
        values = values.cast(pa.uint8())
    elif pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    raw = _number_type(values.type)
    if not len(values):
        return np.empty(0, raw), None
    numbers = np.frombuffer(values.buffers()[1], raw, len(values), values.offset * raw.itemsize)
    return numbers, values.is_null().to_numpy(zero_copy_only=False) if values.null_count else None
