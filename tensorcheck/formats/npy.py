"""NumPy's .npy: a header and raw values, perhaps several times over."""

import ast
import math
import os
import re
import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import boxes, limits
from tensorcheck.core.boxes import Shape
from tensorcheck.core.dtypes import DTYPES
from tensorcheck.core.errors import ReadError
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.formats import records
from tensorcheck.formats.roles import role_of
from tensorcheck.formats.stores import Region, truncated
from tensorcheck.formats.strided import Strided, checked_shape

MAGIC = b"\x93NUMPY"
E5M2 = DTYPES["float8_e5m2"]
# NumPy writes e5m2 as "<f1" and then cannot read it.
_E5M2_BYTES = np.dtype("u1", metadata={"dtype": E5M2.name})


class Header(NamedTuple):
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


class StoredArray(NamedTuple):
    header: Header
    region: Region  # With its header.
    tensors: list[Tensor]


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    file.origin = read_arrays(file, stem_of(file), region, options)


def stem_of(file: TensorFile) -> str:
    return os.path.splitext(os.path.basename(file.path))[0]


def read_arrays(file: TensorFile, name: str, region: Region, options: ReadOptions) -> list[StoredArray]:
    """np.save can append to an open file. Later arrays are named `name.1`, `name.2` and so on."""
    arrays: list[StoredArray] = []
    while region.size or not arrays:
        try:
            arrays.append(_read_array(file, f"{name}.{len(arrays)}" if arrays else name, region, options))
        except ReadError as error:
            if not arrays:
                raise
            file.fail(f"{name}.{len(arrays)}", f"after the last whole array: {error}")
            break
        limits.check("the number of arrays", len(arrays), limits.TENSORS)
        region = region.part(arrays[-1].region.size)
    return arrays


def _read_array(file: TensorFile, name: str, region: Region, options: ReadOptions) -> StoredArray:
    header, start = read_header(region)
    if header.raw.hasobject:
        from tensorcheck.formats import pytorch
        from tensorcheck.formats.pickles import machine

        pickle = machine.load(region.part(start))
        # The keys of a dict that has a file to itself are names enough.
        tensors = pytorch.walk(
            file, options, "" if name == stem_of(file) and file.format == "npy" else name, pickle.root
        )
        if not tensors:
            file.skip(name, "objects")
        return StoredArray(header, region.part(0, start + pickle.size), tensors)
    if start + header.nbytes > region.size:
        raise truncated("the array", start + header.nbytes, region.size)
    file.tensors += (tensors := tensors_of(file, name, header, region.part(start), options))
    return StoredArray(header, region.part(0, start + header.nbytes), tensors)


def tensors_of(
    file: TensorFile, name: str, header: Header, values: Region, options: ReadOptions, axes: Shape | None = None
) -> list[Tensor]:
    """The array, or the numeric fields of its records. `axes` transposes it."""
    shape, strides = (tuple(each[axis] for axis in axes) if axes else each for each in (header.shape, header.strides))
    whole, tensors = Strided(values.store, values.start, shape, header.raw, strides), []
    for leaf in records.leaves(header.raw):
        full_name = ".".join((name, *leaf.path))
        try:
            dtype = E5M2 if leaf.raw.metadata else records.number_type(leaf.raw, options)
        except ReadError as error:
            file.fail(full_name, str(error))
            continue
        if dtype is None:
            file.skip(full_name, records.what_it_is(leaf.raw))
            continue
        if not leaf.path and leaf.raw.kind == "V":
            whole.raw = dtype.storage
        source = records.Field(whole, leaf, dtype) if leaf.path else whole
        tensors.append(Tensor(full_name, dtype, source, role_of(full_name, source.shape)))
    return tensors


def read_header(region: Region) -> tuple[Header, int]:
    """The header, and the offset of the values."""
    head = region.read(0, 128)
    if not MAGIC.startswith(head[:6]):
        raise ReadError("corrupt: there is no npy header")
    if len(head) < 12:
        raise truncated("the header", 12, len(head))
    if head[6] not in (1, 2, 3):
        raise ReadError(f"npy version {head[6]}.{head[7]} is not known")
    begin = 10 if head[6] == 1 else 12
    end = begin + int.from_bytes(head[8:begin], "little")
    limits.check("the size of the header", end, limits.NPY_HEADER_BYTES)
    if end > region.size:
        raise truncated("the header", end, region.size)
    if end > len(head):
        head += region.read(len(head), end - len(head))
    return _parse(head[begin:end], "utf-8" if head[6] == 3 else "latin-1"), end


@lru_cache(maxsize=64)
def _parse(text: bytes, encoding: str) -> Header:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fields = _literal(text.decode(encoding).strip())
            raw = _dtype_of(fields["descr"])
        shape, fortran = checked_shape(fields["shape"]), fields["fortran_order"]
    except ReadError:
        raise
    except Exception as error:  # Python's parser and NumPy's have many ways to refuse.
        raise ReadError("corrupt: the npy header cannot be parsed") from error
    if not isinstance(fortran, bool) or raw.subdtype or raw.itemsize < 0 or raw.kind == "T":
        raise ReadError("corrupt: the npy header describes no array")
    limits.check("the size of one element", raw.itemsize, limits.CHUNK_BYTES)
    return Header(raw, shape, fortran)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except SyntaxError:  # Python 2 wrote shapes such as (3L, 4L).
        return ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))


def _dtype_of(descr: Any) -> np.dtype[Any]:
    return _E5M2_BYTES if descr in ("<f1", "|f1") else np.lib.format.descr_to_dtype(descr)
