"""NumPy arrays and scalars inside a pickle."""

import math
import re
import zlib
from typing import Any

import numpy as np

from tensorcheck.core import boxes, limits
from tensorcheck.core.boxes import Shape
from tensorcheck.core.dtypes import DTYPES, DType
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import ReadOptions, Tensor
from tensorcheck.files.formats.common import checked_shape, contents
from tensorcheck.files.formats.common.in_memory import with_missing
from tensorcheck.files.formats.common.members import classify_member
from tensorcheck.files.formats.common.records import Header, tensors_of
from tensorcheck.files.formats.common.strided import Strided
from tensorcheck.files.formats.pickles.machine import Global, Object, region_of
from tensorcheck.files.formats.pickles.walk import Children, Node, Walk
from tensorcheck.files.formats.signatures import HEAD_BYTES
from tensorcheck.files.storage import Bytes, Region

IN_PICKLE = "in a pickle"  # The `origin` of such a tensor.

_ARROW_FLOATS = (("double",), ("float",), ("halffloat",))
_MIN_BLOB_BYTES = 4096  # Fewer bytes are taken for a hash or a key, unless they begin like a tensor file.
_MAX_RECORD_DEPTH = 8  # For record types inside record types.
_MAX_FIELDS = 10_000  # Of a record type. Each level of nesting gets an eighth, since a pickle can repeat a type.


def read(walk: Walk, node: Node) -> Children | None:
    """Reads a NumPy or JAX array, or a NumPy scalar. Returns None for any other node."""
    value = node.value
    if type(value) is not Object or not value.kind.startswith(("numpy.", "jax.")):
        return None
    axes = mask = None
    match value.kind.rpartition(".")[2]:
        case "_reconstruct":
            shape, dtype, fortran, data = value.state[1:5]
        case "_mareconstruct":
            shape, dtype, fortran, data, mask = value.state[1:6]
        case "_reconstruct_array":  # JAX's wrapper around the same.
            shape, dtype, fortran, data = value.arguments[2][1:5]
        case "_frombuffer":
            data, dtype, shape, order = value.arguments[:4]
            fortran = order == "F"
            if order == "K":  # The shape is in the order of memory, and a permutation of its axes follows.
                axes = value.arguments[4]
        case "scalar":
            return _scalar(walk, node, *value.arguments)
        case _:
            return None
    if type(data) is list:  # An array of objects, or of records with objects in them.
        if shape and _add_plain_numbers(walk, node, checked_shape(shape), data):
            return []
        if any(type(item) is str for item in data):  # Among text, NaN is how pandas marks a missing value.
            return [(at, item) for at, item in enumerate(data) if type(item) is not float]
        return list(enumerate(data)) if shape else [(None, data[0])]
    raw, non_numpy_dtype = _dtype(dtype, 0)
    header, region = Header(raw, checked_shape(shape), bool(fortran)), region_of(data)
    if header.nbytes != region.size:
        raise ReadError("corrupt: the array's bytes do not fit its shape and dtype")
    options = walk.options._replace(assume_dtype=non_numpy_dtype or walk.options.assume_dtype)
    _add(walk, node, header, region, options, axes, mask)
    return []


def read_bytes(walk: Walk, node: Node) -> Children | None:
    """Reads an array of the standard library, and classifies raw bytes, which may hold another library's."""
    value = node.value
    kind = value.kind if type(value) is Object else ""
    if kind == "array._array_reconstructor":
        _, code, machine_format, data = value.arguments
        if code in ("f", "d"):
            raw, region = np.dtype(code).newbyteorder(">" if machine_format % 2 else "<"), region_of(data)
            _add(walk, node, Header(raw, (region.size // raw.itemsize,), False), region, walk.options)
        return []
    if kind == "pyarrow.lib._restore_array" and value.arguments[0][0].arguments[:1] in _ARROW_FLOATS:
        walk.file.not_read(walk.name_of(node), "an Arrow array, which is not read")
        return []
    if type(value) not in (Region, bytes) and kind != "_codecs.encode":
        return None
    region = region_of(value)
    head = region.read(0, HEAD_BYTES)
    if region.size >= _MIN_BLOB_BYTES or re.match(contents.TENSOR_FILE, head, re.DOTALL):
        classify_member(walk.file, walk.name_of(node), region)
    return []


def _add(
    walk: Walk, node: Node, header: Header, region: Region, options: ReadOptions, axes: Any = None, mask: Any = None
) -> None:
    name = walk.name_of(node)
    for tensor in tensors_of(walk.file, name, header, region, options, axes):
        if mask is not None and not header.raw.names:
            tensor = _masked(tensor, header, region_of(mask))
        tensor.origin, tensor.tie = IN_PICKLE, (walk.identity, id(node.value), tensor.name.removeprefix(name))
        walk.add(node, tensor)


def _masked(tensor: Tensor, header: Header, stored_mask: Region) -> Tensor:
    """Returns a masked array's tensor with its masked values as missing.

    If there are any, the array is loaded whole.
    """
    mask = np.frombuffer(stored_mask.read(0, stored_mask.size), bool)
    if not mask.any():
        return tensor
    values = np.array(tensor.source.read(boxes.whole(tensor.shape), Fetcher())).view(tensor.dtype.to_numpy())
    return with_missing(tensor, values, mask.reshape(header.shape, order="F" if header.fortran else "C"))


def _add_plain_numbers(walk: Walk, node: Node, shape: Shape, items: list[Any]) -> bool:
    """Adds an array of objects as one tensor, if they are all Python numbers or lists of them.

    Returns whether it did. Lists are joined end to end.
    """
    rows = [item if type(item) is list else [item] for item in items]
    limits.check("the number of values", sum(map(len, rows)), limits.PICKLE_OPCODES)
    numbers = [number for row in rows for number in row]
    are_exact_floats = all(type(each) is float or (type(each) is int and abs(each) <= 2**53) for each in numbers)
    if not (numbers and are_exact_floats):
        return False
    is_ragged = len(items) != math.prod(shape) or any(type(item) is list for item in items)
    values = np.array(numbers)
    source = Strided(Bytes(values.tobytes()), 0, values.shape if is_ragged else shape, values.dtype)
    tensor = Tensor(walk.name_of(node), DTYPES[values.dtype.name], source, origin=IN_PICKLE)
    if is_ragged:
        tensor.encoding = "rows of varying length, joined"
        tensor.row_lengths = zlib.crc32(np.array(list(map(len, rows)), np.int64).tobytes())
    walk.add(node, tensor)
    return True


def _scalar(walk: Walk, node: Node, dtype: Any, data: Any) -> Children:
    if type(data) in (bytes, str) or getattr(data, "kind", "") == "_codecs.encode":
        raw, _ = _dtype(dtype, 0)
        if raw.kind in "fc":
            number = np.frombuffer(region_of(data).read(0, raw.itemsize), raw)[0]
            walk.add_number(node, complex(number))
        return []
    return [(None, data)]


def _dtype(value: Any, depth: int) -> tuple[np.dtype[Any], DType | None]:
    """Returns the NumPy type of a pickled dtype, and our dtype if it is one of those in ml_dtypes."""
    limits.check("the depth of a record type", depth, _MAX_RECORD_DEPTH)
    code, (_, order, subarray, names, fields, size, *rest) = value.arguments[0], value.state
    if type(code) is Global:
        non_numpy_dtype = DTYPES[code.name.rpartition(".")[2]]
        return np.dtype(f"V{non_numpy_dtype.storage.itemsize}"), non_numpy_dtype
    if names:
        limits.check("the number of fields", len(names), _MAX_FIELDS // 8**depth)
        described = dict(fields.pairs)
        formats = [_dtype(described[name][0], depth + 1)[0] for name in names]
        offsets = [described[name][1] for name in names]
        raw = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    elif subarray:
        raw = np.dtype((_dtype(subarray[0], depth + 1)[0], checked_shape(subarray[1])))
    elif code in ("M8", "m8"):
        unit, count, *_ = rest[2][1]
        unit = region_of(unit)
        raw = np.dtype(f"{code}[{count:d}{unit.read(0, unit.size).decode()}]").newbyteorder(order)
    elif type(code) is str and code[:1] in "biufcSUV" and code[1:].isdecimal():
        raw = np.dtype(code).newbyteorder(order if order in "<>" else "|")
    else:
        raise ReadError("the array's dtype is not supported")
    return raw, None
