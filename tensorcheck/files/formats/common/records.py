"""Records (NumPy's structured and HDF5's compound types). Each numeric field is a tensor of its own."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import DTYPES, Array, DType, from_numpy
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Extent, Fetcher, Source
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import isolate_failure
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.common.strided import Strided, to_native
from tensorcheck.files.storage import Region

# NumPy writes e5m2 as "<f1" and then cannot read it.
E5M2_BYTES = np.dtype("u1", metadata={"dtype": "float8_e5m2"})


class Leaf(NamedTuple):
    """A field of a record that has no fields of its own. A plain type is a single leaf with an empty path."""

    path: tuple[str, ...]
    raw: np.dtype[Any]
    shape: Shape  # The axes that array-valued fields add.


def leaves(raw: np.dtype[Any], *, pairs: bool = False, path: tuple[str, ...] = (), shape: Shape = ()) -> Iterator[Leaf]:
    """Yields the leaves of a type. With `pairs`, a record of a real and an imaginary part is one leaf."""
    while subarray := raw.subdtype:
        raw, shape = subarray[0], shape + subarray[1]
    if raw.names is None or (pairs and _complex_dtype(raw)):
        yield Leaf(path, raw, shape)
        return
    for name in raw.names:
        yield from leaves(raw[name], pairs=pairs, path=(*path, name), shape=shape)


def _complex_dtype(raw: np.dtype[Any]) -> DType | None:
    """Returns the complex dtype of a record that is a real and an imaginary part, or None for any other."""
    if raw.names in (("r", "i"), ("real", "imag")) and raw[0] == raw[1] and raw[0].kind == "f":
        return DTYPES.get(f"complex{16 * raw[0].itemsize}")
    return None


def number_type(raw: np.dtype[Any], options: ReadOptions) -> DType | None:
    """Returns the dtype of a leaf, or None if it holds no numbers.

    Raises ReadError for raw bytes that may be numbers.
    """
    if raw.names:
        return _complex_dtype(raw)
    if raw.kind in "Mm":
        return DTYPES["int64"] if options.reads_dates else None
    if raw is E5M2_BYTES:
        return DTYPES["float8_e5m2"]
    if (known := from_numpy(raw)) or raw.kind != "V":
        return known
    if options.assume_dtype and options.assume_dtype.storage.itemsize == raw.itemsize:
        return options.assume_dtype
    if likely := {1: "float8_e4m3fn", 2: "bfloat16"}.get(raw.itemsize):
        raise ReadError(
            f"the file does not say what its {raw.itemsize}-byte values are, as happens when {likely} "
            f"is saved. Name the type, as in --assume-dtype {likely}"
        )
    return None


def numeric_leaves(
    file: TensorFile, name: str, raw: np.dtype[Any], options: ReadOptions
) -> Iterator[tuple[str, Leaf, DType]]:
    """Yields each leaf that holds numbers, with its name and dtype. The others are recorded as skipped or failed."""
    for leaf in leaves(raw):
        full_name = ".".join((name, *leaf.path))
        with isolate_failure(file, full_name):
            if dtype := number_type(leaf.raw, options):
                yield full_name, leaf, dtype
            else:
                file.skip(full_name, describe_non_numeric(leaf.raw))


def with_dates(tensor: Tensor, raw: np.dtype[Any]) -> Tensor:
    """The tensor, marked as dates or time spans if that is what the type `raw` holds."""
    if raw.kind in "Mm":
        from tensorcheck.core.clock import NOT_A_TIME, Clock

        tensor.clock, tensor.role, tensor.missing = Clock.of_numpy(raw), "date", np.array([NOT_A_TIME])
    return tensor


def describe_non_numeric(raw: np.dtype[Any]) -> str:
    names = {"S": "text", "U": "text", "T": "text", "M": "dates", "m": "time spans", "V": "raw bytes"}
    return names.get(raw.kind, "objects")


def field_of(records: Array, path: tuple[str, ...]) -> Array:
    for name in path:
        records = records[name]
    return records


class Field(Source):
    """One leaf of another source's records."""

    def __init__(self, parent: Source, leaf: Leaf, dtype: DType) -> None:
        self.parent, self.leaf, self.dtype = parent, leaf, dtype
        self.shape = parent.shape + leaf.shape

    @property
    def tile(self) -> Shape:
        return self.parent.tile + self.leaf.shape

    @property
    def chunk_shape(self) -> Shape | None:
        return self.parent.chunk_shape and self.parent.chunk_shape + self.leaf.shape

    @property
    def records(self) -> Source:
        return self.parent

    @property
    def sequential(self) -> bool:
        return self.parent.sequential

    def blocks(self) -> Iterable[Box]:
        inner = boxes.whole(self.leaf.shape)
        return (box + inner for box in self.parent.blocks()) if all(self.leaf.shape) else ()

    def extent(self, box: Box) -> Extent | None:
        return self.parent.extent(box[: len(self.parent.shape)])

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        outer, inner = box[: len(self.parent.shape)], box[len(self.parent.shape) :]
        if not fetcher.decoded or fetcher.decoded[:2] != (self.parent, outer):  # All fields share one read.
            fetcher.decoded = self.parent, outer, self.parent.read(outer, fetcher)
        values = boxes.part(field_of(fetcher.decoded[2], self.leaf.path), inner)
        if values.dtype.names:  # A real and an imaginary part.
            parts = np.stack([to_native(values[name]) for name in values.dtype.names], axis=-1)
            return np.ascontiguousarray(parts).view(self.dtype.storage)[..., 0]
        if values.dtype.kind in "Mm":
            from tensorcheck.core.clock import linear_type

            values = values.astype(linear_type(values.dtype))
        return to_native(values).view(self.dtype.storage)


class Header(NamedTuple):
    """The type, shape and memory order of a NumPy array, as an .npy file or a pickle declares them."""

    raw: np.dtype[Any]
    shape: Shape
    fortran: bool

    @property
    def strides(self) -> Shape:
        if self.fortran:
            return boxes.c_strides(self.shape[::-1], self.raw.itemsize)[::-1]
        return boxes.c_strides(self.shape, self.raw.itemsize)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.raw.itemsize


def tensors_of(
    file: TensorFile, name: str, header: Header, values: Region, options: ReadOptions, axes: Shape | None = None
) -> list[Tensor]:
    """Returns a tensor for the array, or one for each numeric field of its records. `axes` transposes the array."""
    shape, strides = header.shape, header.strides
    if axes:
        shape, strides = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    whole, tensors = Strided(values.store, values.start, shape, header.raw, strides, values.checksum), []
    for full_name, leaf, dtype in numeric_leaves(file, name, header.raw, options):
        if not leaf.path and leaf.raw.kind == "V":
            whole.raw = dtype.storage
        source = Field(whole, leaf, dtype) if leaf.path or leaf.raw.kind in "Mm" else whole
        tensors.append(with_dates(Tensor(full_name, dtype, source, role_of(full_name, source.shape, dtype)), leaf.raw))
    return tensors
