"""GGUF.

The `gguf` package is used only to decode the rarer types, as its reader maps the file and builds every token.
"""

import math
import os
import struct
from typing import Any

import numpy as np

from tensorcheck.arrays import numerics
from tensorcheck.core import boxes, extras, limits
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import DTYPES, FLOAT32, Array
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Extent, Fetcher, Source
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import check_fits, checked_shape
from tensorcheck.files.formats.common.cursor import Cursor
from tensorcheck.files.formats.common.numbers import PythonNumbers
from tensorcheck.files.formats.common.strided import Strided
from tensorcheck.files.storage import Region

_PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
# The types that our own kernel decodes: the name, the values in a block, and the bytes of a block.
_KERNEL_TYPES = {
    2: ("Q4_0", 32, 18),
    8: ("Q8_0", 32, 34),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
}
# The gguf package does not decode these. A block has one scale and its codes. The sums only speed up dot products.
_SCALED_BLOCKS = {
    "Q8_1": np.dtype([("scale", "<f2"), ("sum", "<f2"), ("codes", "i1", 32)]),
    "Q8_K": np.dtype([("scale", "<f4"), ("codes", "i1", 256), ("sums", "<i2", 16)]),
    "Q1_0": np.dtype([("scale", "<f2"), ("codes", "u1", 16)]),
}
_SCALED_TYPES = {9: ("Q8_1", 32, 36), 15: ("Q8_K", 256, 292), 41: ("Q1_0", 128, 18)}
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_TEXT, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32  # The specification's, in bytes.
_MAX_LIST_LENGTH = 4_000_000  # Of a list of texts in the metadata. The largest vocabularies are far shorter.
_MAX_SETTING_LENGTH = 1024  # A setting may have a number for each layer. A longer list is the tokenizer's.
_MAX_SPLITS = 65_535  # The number of splits is stored in 16 bits.


class _Header(Cursor):
    def __init__(self, region: Region) -> None:
        super().__init__(region, eager=True)
        self.order = "<" if region.read(4, 2) != b"\0\0" else ">"
        self.seek(4)

    def scalar(self, code: str) -> Any:
        return self.number(self.order + code)

    def key(self) -> str:
        return self.name(self.scalar("Q"))

    def value(self, kind: int, depth: int = 0) -> Any:
        """Reads one metadata value. Text and long arrays are skipped, and give None."""
        limits.check("the depth of nesting", depth, limits.NESTING)
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _TEXT:
            self.skip(self.scalar("Q"))
        elif kind == _ARRAY:
            inner, count = self.scalar("I"), self.scalar("Q")
            if inner in _SCALARS and count <= _MAX_SETTING_LENGTH:
                return [self.scalar(_SCALARS[inner]) for _ in range(count)]
            self._skip_array(inner, count, depth)
        else:
            raise ReadError(f"corrupt: the metadata has a value of the unknown type {kind}")
        return None

    def _skip_array(self, kind: int, count: int, depth: int) -> None:
        if kind in _SCALARS:
            self.skip(count * struct.calcsize(_SCALARS[kind]))
        else:
            limits.check("the length of a list in the metadata", count, _MAX_LIST_LENGTH)
            for _ in range(count):
                self.value(kind, depth + 1)


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    header = _Header(region)
    if (version := header.scalar("I")) not in (2, 3):
        raise ReadError(f"GGUF version {version} is not read; versions 2 and 3 are")
    count, entries = header.scalar("Q"), header.scalar("Q")
    limits.check("the number of tensors", count, limits.TENSORS)
    limits.check("the number of metadata entries", entries, limits.TENSORS)
    metadata = {header.key(): header.value(header.scalar("I")) for _ in range(entries)}
    file.siblings = _other_splits(file.path, metadata)
    _add_settings(PythonNumbers(file, options), metadata)
    descriptions = []
    for _ in range(count):
        name = header.key()
        limits.check("the number of axes", rank := header.scalar("I"), limits.AXES)
        shape = checked_shape([header.scalar("Q") for _ in range(rank)][::-1])
        descriptions.append((name, shape, header.scalar("I"), header.scalar("Q")))
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise ReadError("corrupt: the alignment is not a positive number")
    start = -(-header.position // alignment) * alignment
    offsets = [*(offset for *_, offset in descriptions), region.size - start]
    for name, shape, code, offset in descriptions:
        try:
            tensor = _tensor(name, shape, code, region.part(start + offset), header.order)
        except ReadError as error:
            file.fail(name, str(error))
            continue
        check_fits(name, start + offset + tensor.stored_bytes, region.size)
        if tensor.stored_as == "Q8_1" and _has_old_q8_1_blocks(tensor, offset, offsets, alignment):
            file.fail(name, "the tensor's Q8_1 blocks are longer than the 36 bytes that ggml reads")
        else:
            file.tensors.append(tensor)


def _add_settings(numbers: PythonNumbers, metadata: dict[str, Any]) -> None:
    for key, value in metadata.items():
        if isinstance(value, list):
            for position, each in enumerate(value):
                numbers.add(f"{key}.{position}", each)
        elif value is not None:
            numbers.add(key, value)


def _has_old_q8_1_blocks(tensor: Tensor, offset: int, offsets: list[int], alignment: int) -> bool:
    """Whether a Q8_1 tensor has the old blocks of 40 bytes, which the gguf package still declares.

    Only the distance to the next tensor shows this.
    """
    room = min((other for other in offsets if other > offset), default=offset) - offset
    return room >= tensor.stored_bytes + alignment


def _other_splits(path: str, metadata: dict[str, Any]) -> list[str]:
    """Returns the file names of a split model's other parts, which are found by their names alone."""
    count, number = metadata.get("split.count"), metadata.get("split.no", 0)
    if type(count) is not int or count < 2 or type(number) is not int:
        return []
    limits.check("the number of splits", count, _MAX_SPLITS)
    tail = f"-{number + 1:05}-of-{count:05}.gguf"
    if not (name := os.path.basename(path)).endswith(tail):
        raise ReadError(f"this is part {number + 1} of {count}. The others are found only if its name ends in {tail}")
    return [f"{name.removesuffix(tail)}-{other + 1:05}-of-{count:05}.gguf" for other in range(count) if other != number]


def _tensor(name: str, shape: Shape, code: int, data: Region, order: Any) -> Tensor:
    if code in _PLAIN_TYPES:
        dtype = DTYPES[_PLAIN_TYPES[code]]
        return Tensor(name, dtype, Strided(data.store, data.start, shape, dtype.storage.newbyteorder(order)))
    if order == ">":
        raise ReadError("big-endian quantized tensors are not read")
    kind, group, size = _KERNEL_TYPES.get(code) or _SCALED_TYPES.get(code) or _type_from_package(code)
    if not shape or shape[-1] % group:
        raise ReadError(f"corrupt: the length of the tensor's rows is not a multiple of {group}")
    stored = Strided(data.store, data.start, (*shape[:-1], shape[-1] // group), np.dtype(f"V{size}"))
    source = Dequantized(stored, code, group)
    return Tensor(name, FLOAT32, source, stored_as=kind, quantized_bytes=math.prod(stored.shape) * size)


def _type_from_package(code: int) -> tuple[str, int, int]:
    gguf = extras.require("gguf", "gguf", f"the quantization type {code}")
    if code not in gguf.GGML_QUANT_SIZES:
        raise ReadError(f"the quantization type {code} is not known to the gguf package")
    return gguf.GGMLQuantizationType(code).name, *gguf.GGML_QUANT_SIZES[code]


class Dequantized(Source):
    """A quantized tensor, read as float32."""

    def __init__(self, stored: Strided, code: int, group: int) -> None:
        """Each element of `stored` is one block of bytes, which decodes to `group` values."""
        self.stored, self.code, self.group = stored, code, group
        self.shape = (*stored.shape[:-1], stored.shape[-1] * group)

    @property
    def tile(self) -> Shape:
        return boxes.tile_of(self.shape, 4, (*[1] * (len(self.shape) - 1), self.group))

    def _groups(self, box: Box) -> Box:
        return (*box[:-1], slice(box[-1].start // self.group, -(-box[-1].stop // self.group)))

    def extent(self, box: Box) -> Extent:
        return self.stored.extent(self._groups(box))

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        stored = np.ascontiguousarray(self.stored.read(self._groups(box), fetcher))
        values, first = self._decoded(stored).reshape(*stored.shape[:-1], -1), box[-1].start % self.group
        return values[..., first : first + box[-1].stop - box[-1].start]

    @np.errstate(all="ignore")
    def _decoded(self, stored: Array) -> Array:
        if self.code in _KERNEL_TYPES:
            values = np.empty(stored.size * self.group, np.float32)
            numerics.kernels.ggml(stored.view(np.uint8), values, stored.itemsize)
            return values
        if self.code in _SCALED_TYPES:
            return _scaled_codes(stored, _SCALED_TYPES[self.code][0])
        import gguf

        try:
            values = gguf.quants.dequantize(stored.view(np.uint8).reshape(1, -1), gguf.GGMLQuantizationType(self.code))
        except NotImplementedError as error:
            raise ReadError(f"the gguf package cannot dequantize the tensor: {error}") from error
        return np.asarray(values, np.float32)


def _scaled_codes(stored: Array, kind: str) -> Array:
    blocks = stored.reshape(-1).view(_SCALED_BLOCKS[kind])
    codes = blocks["codes"]
    if kind == "Q1_0":  # One bit for each value, lowest first: 1 is plus, and 0 is minus.
        codes = 2 * np.unpackbits(codes, axis=-1, bitorder="little").view(np.int8) - 1
    return np.asarray(codes * blocks["scale"].astype(np.float32)[:, None])
