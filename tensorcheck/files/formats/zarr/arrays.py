"""Describes one Zarr array as tensors: which of its chunks are stored, its fill value, and its attributes."""

import base64
import math
import posixpath
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from tensorcheck.arrays.numerics.decode import decode
from tensorcheck.core import boxes, limits
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import DTYPES
from tensorcheck.core.errors import ReadError
from tensorcheck.core.locations import Url
from tensorcheck.core.tensor import Gaps, Labels, ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import check_fits, records
from tensorcheck.files.formats.common.chunked import chunk_boxes, note_absent_chunks, unwritten_values
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.common.strided import to_native
from tensorcheck.files.formats.zarr.chunks import TYPE_ATTRIBUTE, Chunks
from tensorcheck.files.formats.zarr.roots import Zipped, region_of
from tensorcheck.files.storage.folders import Stamp

_MAX_WEB_CHUNKS = 100_000_000  # Each chunk on a web server costs a request, to learn whether it exists.
_INDEX_ENTRY_BYTES = 16  # In a shard's index, an offset and a length for each inner chunk.

Keys = Mapping[str, Stamp]  # Files, by their paths within an array or a group.


def is_chunk_of(node: Any, key: str) -> bool:
    """Whether `node` is an array, and `key` is spelled exactly as Zarr's readers ask for one of its chunks."""
    if not hasattr(node, "shape"):
        return False
    position = _position(key) if node.shape else ()
    return len(position) == len(node.shape) and key == node.metadata.encode_chunk_key(position)


def _position(key: str) -> Shape:
    """Returns a chunk's position in the grid of chunks."""
    return tuple(map(int, re.findall(r"\d+", key)))


def add_array(file: TensorFile, name: str, whole: Chunks, array: Any, keys: Keys, options: ReadOptions) -> None:
    """Adds a tensor for an array, or one for each numeric field of its records. `keys` has its chunks' files."""
    limits.check("the size of a chunk", math.prod(array.chunks) * array.dtype.itemsize, limits.CHUNK_BYTES)
    if all(whole.shape):
        keys = _checked_keys(file, whole, array, keys)
        whole.written = _stored_boxes(keys, whole.shape, array.shards or array.chunks)
    dimensions = _dimensions_of(array)
    # With no fill value, absent chunks are undefined. But xarray gives integers none, and zarr 3 omits their zeros.
    absent_are_values = array.fill_value is not None or (dimensions is not None and array.dtype.kind in "iub")
    for full_name, leaf, dtype in records.numeric_leaves(file, name, array.dtype, options):
        declared = DTYPES.get(str(array.attrs.get(TYPE_ATTRIBUTE)))
        dtype = declared if declared and declared.storage == dtype.storage else dtype
        source = records.Field(whole, leaf, dtype)
        tensor = Tensor(full_name, dtype, source, role_of(full_name, source.shape, dtype))
        apply_conventions(tensor, name, array, is_field=bool(leaf.path))
        record = np.zeros((), array.dtype) if array.fill_value is None else np.asarray(array.fill_value, array.dtype)
        fill = to_native(records.field_of(record, leaf.path).reshape(-1)[:1].reshape(())).view(dtype.storage)
        tensor.nan_is_fill = bool(np.isnan(decode(fill, dtype)))
        if whole.written is not None:
            count, first = unwritten_values(whole.written, whole.shape, leaf.shape)
            tensor.gaps = Gaps(count, fill, first, are_values=absent_are_values, may_be_values=True)
        file.tensors.append(records.with_dates(tensor, leaf.raw))
    if absent_are_values and all(whole.shape) and (whole.written is not None or array.shards):
        total = math.prod(boxes.cells_per_axis(whole.shape, array.chunks))
        stored = sum(_chunks_in_shard(whole, array, key) for key in keys) if array.shards else len(whole.written or ())
        note_absent_chunks(file, name, stored, total, f"its fill value {array.fill_value or 0}")


def _checked_keys(file: TensorFile, whole: Chunks, array: Any, keys: Keys) -> Keys:
    """Returns the files of an array's chunks, none of which may be empty."""
    if isinstance(whole.root, Url) and whole.root.is_web:
        keys = _ask_web_server(whole.root.child(whole.path), array)
    elif isinstance(whole.root, Zipped) and array.shards:  # A shard is read in parts, which would not verify its CRC.
        paths = (posixpath.join(whole.path, key) for key in keys)
        file.checksums |= {path: found for path in paths if (found := region_of(whole.root, path).checksum)}
    for key, stamp in keys.items():
        if stamp.size == 0:
            raise ReadError(f"the chunk {key} is empty: its writer was killed, or the disk was full")
    return keys


def _ask_web_server(folder: Url, array: Any) -> Keys:
    """Asks for every chunk's size. An index page gives no sizes, and does not prove that a chunk is absent."""
    from tensorcheck.files.storage.remote.http import sizes_of

    counts = boxes.cells_per_axis(array.shape, array.shards or array.chunks)
    limits.check("the number of chunks to ask a web server for", math.prod(counts), _MAX_WEB_CHUNKS)
    keys = [array.metadata.encode_chunk_key(position) for position in product(*map(range, counts))]
    sizes = sizes_of([folder.child(key) for key in keys])
    return {key: Stamp(size) for key, size in zip(keys, sizes, strict=True) if size is not None}


def _stored_boxes(keys: Keys, shape: Shape, file_shape: Shape) -> list[Box] | None:
    """Returns the boxes that have a file, or None if the whole array has. One file holds a box of `file_shape`."""
    corners = (tuple(at * length for at, length in zip(_position(key), file_shape, strict=False)) for key in keys)
    parts = chunk_boxes(corners, file_shape, shape)
    return None if boxes.size_of(parts) == math.prod(shape) else parts


def _chunks_in_shard(whole: Chunks, array: Any, key: str) -> int:
    """Counts the inner chunks that a shard stores. In its index, an absent chunk has a length of all ones."""
    codec = next(codec for codec in array.metadata.codecs if hasattr(codec, "index_codecs"))
    sharding = codec.to_dict()["configuration"]
    size = _INDEX_ENTRY_BYTES * math.prod(boxes.cells_per_axis(array.shards, array.chunks))
    crc_bytes = 4 if any(codec["name"] == "crc32c" for codec in sharding["index_codecs"]) else 0
    shard = region_of(whole.root, posixpath.join(whole.path, key))
    check_fits(f"the index of the shard {key}", size + crc_bytes, shard.size)
    start = 0 if sharding["index_location"] == "start" else shard.size - size - crc_bytes
    return int(np.count_nonzero(np.frombuffer(shard.read(start, size), np.int64)[1::2] != -1))


def _dimensions_of(node: Any) -> Any:
    """Returns the names of the axes, from xarray's attribute or from Zarr 3's metadata, or None."""
    return node.attrs.get("_ARRAY_DIMENSIONS") or getattr(node.metadata, "dimension_names", None)


def apply_conventions(tensor: Tensor, name: str, array: Any, *, is_field: bool) -> None:
    """Gives a tensor of the array `name` the role, dimensions and attributes that xarray would see."""
    group, _, last = name.rpartition("/")
    dimensions = _dimensions_of(array)
    if list(dimensions or ()) == [last]:
        tensor.role = "coordinate"
    if is_field:
        return
    tensor.dimensions = tuple(posixpath.join(group, axis or "") for axis in dimensions or ())
    attributes = dict(array.attrs)
    # xarray keeps `_FillValue` as the array's own fill in Zarr 2. In Zarr 3 it writes a float one in base64.
    if array.metadata.zarr_format == 2 and dimensions is not None and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)
    if isinstance(attributes.get("_FillValue"), str):
        with suppress(ValueError, struct.error):
            (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(attributes["_FillValue"]))
    tensor.attributes = {
        key: each for key, each in attributes.items() if not isinstance(each, list) or _is_numeric(each)
    }


def _is_numeric(value: Any) -> bool:
    return all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))


def labels_of(node: Any) -> Labels:
    attributes = dict(node.attrs)
    numbers = {
        key: np.array(value, float).reshape(-1)
        for key, value in attributes.items()
        if _is_numeric(value) and key != "_ARRAY_DIMENSIONS"
    }
    units, calendar = (None if attributes.get(key) is None else str(attributes[key]) for key in ("units", "calendar"))
    texts = {key: value for key, value in attributes.items() if isinstance(value, str) and key != TYPE_ATTRIBUTE}
    return Labels(units, tuple(axis or "" for axis in _dimensions_of(node) or ()), numbers, calendar, texts)
