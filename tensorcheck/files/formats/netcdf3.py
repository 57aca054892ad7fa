"""netCDF-3: the classic form, the form with 64-bit offsets, and CDF-5.

Variables that have the unlimited dimension are interleaved: a record holds one step of each.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import boxes, limits, words
from tensorcheck.core.boxes import Shape
from tensorcheck.core.dtypes import DTYPES
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Source
from tensorcheck.core.tensor import Labels, ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import check_fits, checked_shape
from tensorcheck.files.formats.common.cursor import Cursor
from tensorcheck.files.formats.common.records import Field, Leaf
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.common.strided import Strided
from tensorcheck.files.storage import Region, truncated

_TYPES = dict(enumerate(map(np.dtype, ["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"]), 1))
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12  # The tags of the header's lists.
_SHORT_RECORD_BYTES = 1 << 15  # Records of up to this size are read whole, once for all their variables.


class _Dimension(NamedTuple):
    name: str
    length: int  # 0 for the unlimited one.


class _Variable(NamedTuple):
    name: str
    dimensions: Sequence[_Dimension]
    attributes: dict[str, Any]
    raw: np.dtype[Any]
    start: int

    @property
    def is_record(self) -> bool:
        return bool(self.dimensions) and not self.dimensions[0].length

    @property
    def fixed_shape(self) -> Shape:
        """The shape without the unlimited dimension."""
        return checked_shape([each.length for each in self.dimensions[1 if self.is_record else 0 :]])

    @property
    def nbytes(self) -> int:
        return math.prod(self.fixed_shape) * self.raw.itemsize


class _Header(Cursor):
    def __init__(self, region: Region) -> None:
        super().__init__(region)
        version = self.take(4)[3]
        self.count_code, self.offset_code = ">Q" if version == 5 else ">I", ">I" if version == 1 else ">Q"
        self.records: int | None = self.count()
        if self.records == 256 ** (self.position - 4) - 1:  # All ones: the file was streamed, with no count.
            self.records = None
        self.dimensions = [_Dimension(self.key(), self.count()) for _ in self.entries(_DIMENSIONS)]
        self.attributes = self.read_attributes()
        self.variables = [self.variable() for _ in self.entries(_VARIABLES)]

    def count(self) -> int:
        return int(self.number(self.count_code))

    def key(self) -> str:
        """Reads a name, which is padded to 4 bytes."""
        name = self.name(size := self.count())
        self.skip(-size % 4)
        return name

    def entries(self, tag: int) -> range:
        """Reads the start of a list, and returns a range of its length."""
        found, count = self.number(">I"), self.count()
        if found != tag and (found or count):
            raise ReadError("corrupt: a list in the header is not of the expected kind")
        limits.check("the length of a list in the header", count, limits.TENSORS)
        self.count_entries(count)
        return range(count)

    def type(self) -> np.dtype[Any]:
        if (code := self.number(">I")) not in _TYPES:
            raise ReadError(f"corrupt: the header has the unknown type {code}")
        return _TYPES[code]

    def read_attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for _ in self.entries(_ATTRIBUTES):
            name, raw = self.key(), self.type()
            data = self.take(size := self.count() * raw.itemsize)
            self.skip(-size % 4)
            limits.check("the size of the header", self.position, limits.JSON_HEADER_BYTES)
            if raw.kind == "S":
                attributes[name] = data.rstrip(b"\0").decode(errors="replace")
            else:
                attributes[name] = np.frombuffer(data, raw).astype(raw.newbyteorder("="))
        return attributes

    def variable(self) -> _Variable:
        name = self.key()
        limits.check("the number of axes", rank := self.count(), limits.AXES)
        numbers = [self.count() for _ in range(rank)]
        if any(number >= len(self.dimensions) for number in numbers):
            raise ReadError(f"corrupt: {name} has a dimension that the file lacks")
        attributes, raw = self.read_attributes(), self.type()
        self.count()  # The variable's size is ignored, since it overflows for a large one.
        return _Variable(name, [self.dimensions[at] for at in numbers], attributes, raw, self.number(self.offset_code))


class _RecordVariable(Strided):
    """One variable in long records. A block spans many records, and only this variable's part of each is read."""

    @property
    def tile(self) -> Shape:
        return boxes.tile_of(self.shape, self.raw.itemsize)


class _Records:
    """The part of the file that holds the records."""

    def __init__(self, region: Region, header: _Header) -> None:
        variables = [variable for variable in header.variables if variable.is_record]
        self.region, self.start = region, min((variable.start for variable in variables), default=region.size)
        padded_size = sum(each.nbytes + -each.nbytes % 4 for each in variables)
        self.size = variables[0].nbytes if len(variables) == 1 else padded_size  # A lone variable is not padded.
        used_bytes = max((each.start + each.nbytes - self.start for each in variables), default=0)
        if used_bytes > self.size:
            raise ReadError("corrupt: a variable lies outside its record")
        self.stored_count = max(region.size - self.start - used_bytes + self.size, 0) // self.size if self.size else 0
        self.count = self.stored_count if header.records is None else header.records
        if header.records is None and self.size and region.size > self.start + self.stored_count * self.size + 3:
            self.count += 1  # More than padding is left, so the last record is truncated.
        if self.size and self.count > self.stored_count:  # The netCDF library would read zeros.
            raise truncated("the last record", self.start + (self.count - 1) * self.size + used_bytes, region.size)
        self.whole = None
        fields = {each.name: ((each.raw, each.fixed_shape), each.start - self.start) for each in variables}
        if len(fields) == len(variables) > 1 and self.size <= _SHORT_RECORD_BYTES:
            self.whole = Strided(region.store, region.start + self.start, (self.count,), np.dtype(fields), (self.size,))  # type: ignore[call-overload]

    def uncounted_records(self) -> int:
        """Returns how many records follow those that the header counts, which is updated only at a sync.

        Records of only zeros are ignored, since they may be padding.
        """
        if self.stored_count <= self.count:
            return 0
        rest = self.region.part(self.start + self.count * self.size)
        return self.stored_count - self.count if any(chunk.strip(b"\0") for chunk in rest.chunks()) else 0

    def source(self, variable: _Variable) -> Source:
        shape, raw = variable.fixed_shape, variable.raw
        if self.whole:
            return Field(self.whole, Leaf((variable.name,), raw, shape), DTYPES[raw.name])
        strides, start = (self.size, *boxes.c_strides(shape, raw.itemsize)), self.region.start + variable.start
        return _RecordVariable(self.region.store, start, checked_shape((self.count, *shape)), raw, strides)


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    header = _Header(region)
    if any(not each.length for variable in header.variables for each in variable.dimensions[1:]):
        raise ReadError("corrupt: the unlimited dimension is not a variable's first")
    records, labels = _Records(region, header), {"": _labels(header.attributes, ())}
    file.is_netcdf, file.labels = True, labels.copy
    file.feature_type = str(header.attributes.get("featureType", ""))
    for variable in header.variables:
        name, dimensions = variable.name, tuple(each.name for each in variable.dimensions)
        if not variable.is_record:
            check_fits(name, variable.start + variable.nbytes, region.size)
        if variable.raw.kind == "S":
            file.skip(name, "text")
            continue
        if variable.is_record:
            source = records.source(variable)
        else:
            source = Strided(region.store, region.start + variable.start, variable.fixed_shape, variable.raw)
        role = "coordinate" if dimensions == (name,) else role_of(name, source.shape, DTYPES[variable.raw.name])
        tensor = Tensor(name, DTYPES[variable.raw.name], source, role, attributes=variable.attributes)
        tensor.dimensions, tensor.time_axis = dimensions, 0 if variable.is_record else None
        file.tensors.append(tensor)
        labels[name] = _labels(variable.attributes, dimensions)
    if uncounted_records := records.uncounted_records():
        why = f"the file has {words.count(uncounted_records, 'record')} more than it counts: its writer did not finish"
        file.not_read(None, why)


def _labels(attributes: dict[str, Any], dimensions: tuple[str, ...]) -> Labels:
    texts = {name: value for name, value in attributes.items() if isinstance(value, str)}
    numbers = {name: value for name, value in attributes.items() if name not in texts}
    return Labels(texts.get("units") or None, dimensions, numbers, texts.get("calendar") or None, texts)
