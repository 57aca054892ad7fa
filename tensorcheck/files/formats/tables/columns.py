"""Describes a table's numeric columns as tensors, and reads them a part at a time.

Lists of one length make a matrix, in which a null list is a missing row. Ragged lists make one long vector.
"""

import math
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorcheck.core import boxes
from tensorcheck.core.boxes import BLOCK_BYTES, Box, Shape
from tensorcheck.core.dtypes import DTYPES, Array, DType
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import isolate_failure, records
from tensorcheck.files.formats.common.in_memory import rare_value
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.tables import nesting
from tensorcheck.files.formats.tables.nesting import Flattened, Path
from tensorcheck.files.formats.tables.parts import Leaf, Table

_PIECES_PER_PART = 4  # A part with more than this many is read by one thread, since it can only be read from its start.
_PIECE_BYTES = 2 * BLOCK_BYTES
_SAMPLED_ROWS = 256
_TRUSTED_VALUES = 1 << 22  # With more, lists are taken to be of one length if the sample and the metadata agree.
_WIDER = {"bool": "uint8", "float16": "float32"}


def add_columns(file: TensorFile, table: Table, options: ReadOptions) -> None:
    paths = [(column, path) for column, each in enumerate(table.schema) for path in nesting.paths_in(each.type)]
    names = {tensor.name for tensor in file.tensors}
    for number, (column, path) in enumerate(paths):
        name = ".".join([table.schema[column].name, *filter(None, path.steps)])
        name = f"{name}.{number}" if name in names else name
        names.add(name)
        raw = nesting.numpy_type(path.type)
        if pa.types.is_union(path.type):
            file.not_read(name, "Arrow's unions are not read")
        elif raw is None or not (dtype := records.number_type(raw, options)):
            file.skip(name, "dates" if raw else "text" if "string" in str(path.type) else "objects")
        else:
            with isolate_failure(file, name, Exception):
                file.tensors.append(_tensor(name, _Leaf(table, Leaf(column, number), path), raw, dtype))


class _Leaf(NamedTuple):
    table: Table
    leaf: Leaf
    path: Path

    def batches(self, part: int, rows: int) -> Iterator[Flattened]:
        return (nesting.flattened(each, self.path.steps) for each in self.table.batches(self.leaf, part, rows))


class _Piece(NamedTuple):
    """What is decoded at once."""

    part: int
    number: int  # Within the part.
    rows: int
    values: int = 0  # If the lists are ragged.


@dataclass
class _Survey:
    """What must be known of a column before it can be described."""

    rows_per_piece: int
    lengths: list[set[int]]  # At each level of lists. Two are enough to show that they are ragged.
    pieces: list[_Piece] = field(default_factory=list)
    has_null_values: bool = False
    has_null_lists: bool = False
    extremes: set[float] = field(default_factory=set)
    digests: dict[int, int] = field(default_factory=dict)  # Of all lengths, for each level.

    @property
    def row_shape(self) -> Shape | None:
        is_uniform = all(len(each) == 1 and 0 not in each for each in self.lengths)
        return tuple(min(each) for each in self.lengths) if is_uniform else None

    def add(self, batch: Flattened) -> None:
        for level, lengths in enumerate(batch.lengths):
            if (present := lengths[lengths >= 0]).size and len(self.lengths[level]) < 2:
                self.lengths[level] |= {int(present.min()), int(present.max())}
            self.has_null_lists |= present.size < lengths.size
            self.digests[level] = zlib.crc32(lengths.astype(np.int64).data, self.digests.get(level, 0))
        values, nulls = nesting.as_numpy(batch.values)
        self.has_null_values |= nulls is not None
        if values.itemsize < 8 and (values := values if nulls is None else values[~nulls]).size:
            extremes = (*self.extremes, np.fmin.reduce(values).item(), np.fmax.reduce(values).item())
            self.extremes = {np.nanmin([*extremes, math.inf]), np.nanmax([*extremes, -math.inf])}


def _nulls_by_metadata(column: _Leaf, parts: list[int], values_per_row: int) -> bool | None:
    """Whether there are any. None if the metadata does not say, or if the rows do not have that many values each."""
    has_nulls = False
    for part in parts:
        counts = column.table.counts(column.leaf, part)
        if not counts or counts.values != column.table.rows[part] * values_per_row:
            return None
        has_nulls |= counts.has_nulls
    return has_nulls


def _survey(column: _Leaf, itemsize: int) -> _Survey:
    """The whole column is read only if its metadata leaves something open."""
    table, levels = column.table, column.path.steps.count(None)
    parts = [part for part, rows in enumerate(table.rows) if rows]
    sample, values_per_row = _Survey(0, [set() for _ in range(levels)]), 1
    if levels and parts:
        sample.add(first := next(column.batches(parts[0], _SAMPLED_ROWS)))
        values_per_row = max(1, len(first.values) // len(first.lengths[0]))
    rows_per_piece = max(1, _PIECE_BYTES // (values_per_row * itemsize))
    survey = _Survey(rows_per_piece, sample.lengths)
    has_nulls = _nulls_by_metadata(column, parts, values_per_row)
    if levels:
        is_large = sum(table.rows) * values_per_row > _TRUSTED_VALUES
        is_trusted = has_nulls is False and is_large and bool(sample.row_shape)
    else:  # Narrower types need their extremes, to find a marker for the nulls.
        is_trusted = has_nulls is False or bool(has_nulls and itemsize == 8)
    survey.has_null_values = is_trusted and bool(has_nulls)
    for part in parts:
        starts = range(0, table.rows[part], rows_per_piece)
        batches = [None] * len(starts) if is_trusted else column.batches(part, rows_per_piece)
        for number, (start, batch) in enumerate(zip(starts, batches, strict=True)):
            rows = min(rows_per_piece, table.rows[part] - start)
            survey.pieces.append(_Piece(part, number, rows, len(batch.values) if batch else 0))
            if batch:
                survey.add(batch)
    return survey


def _tensor(name: str, column: _Leaf, raw: np.dtype[Any], dtype: DType) -> Tensor:
    survey, marker = _survey(column, raw.itemsize), None
    if survey.has_null_values or (survey.has_null_lists and survey.row_shape):
        dtype, marker = _with_marker(dtype, survey.extremes, are_dates=raw.kind in "Mm")
    source = Column(column, survey, dtype.storage, marker)
    role = "index" if name.startswith("__index_level_") else role_of(name, source.shape, dtype)
    tensor = Tensor(name, dtype, source, role, missing=marker)
    if survey.row_shape is None:
        tensor.row_lengths = hash(tuple(survey.digests.values()))
    return records.with_dates(tensor, raw)


def _with_marker(dtype: DType, extremes: set[float], *, are_dates: bool) -> tuple[DType, Array]:
    """A value that stands for a null, and a wider type if the column's own has none to spare."""
    if are_dates:
        return dtype, np.array([dtype.lowest])
    if dtype.bits == 64 or dtype.name == "float32":
        return dtype, rare_value(dtype)
    unused = [
        each
        for each in (dtype.lowest, dtype.largest)
        if not min(extremes, default=1) <= each <= max(extremes, default=0)
    ]
    if unused and dtype.name != "bool":
        return dtype, np.array(unused[:1], dtype.storage)
    return _with_marker(DTYPES[_WIDER.get(dtype.name, "int64")], extremes, are_dates=False)


class Column(Source):
    def __init__(self, column: _Leaf, survey: _Survey, raw: np.dtype[Any], marker: Array | None) -> None:
        self._column, self._pieces, self._raw, self._marker = column, survey.pieces, raw, marker
        self._rows_per_piece, self._row_shape = survey.rows_per_piece, survey.row_shape
        lengths = [piece.values if self._row_shape is None else piece.rows for piece in self._pieces]
        self._starts, self._longest = [0, *accumulate(lengths)], max(lengths, default=1)
        declared = column.path.declared_shape
        is_declared = declared and self._row_shape == (math.prod(declared),)
        self.shape = (self._starts[-1], *((declared if is_declared else self._row_shape) or ()))

    @property
    def tile(self) -> Shape:
        return max(1, self._longest), *self.shape[1:]

    @property
    def sequential(self) -> bool:
        return any(piece.number >= _PIECES_PER_PART for piece in self._pieces)

    def blocks(self) -> Iterable[Box]:
        spans = (
            slice(start, stop) for start, stop in zip(self._starts, self._starts[1:], strict=False) if start < stop
        )
        return ((span, *boxes.whole(self.shape[1:])) for span in spans)

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        first, last = (bisect_right(self._starts, at) - 1 for at in (box[0].start, box[0].stop - 1))
        found = []
        for position in range(first, last + 1):
            start = self._starts[position]
            own = slice(max(box[0].start - start, 0), box[0].stop - start)
            found.append(self._values_of(self._batch(position, fetcher))[(own, *box[1:])])
        return found[0] if len(found) == 1 else np.concatenate(found)

    def row_of(self, index: Shape) -> int:
        if self._row_shape is not None:
            return index[0]
        position = bisect_right(self._starts, index[0]) - 1
        at = index[0] - self._starts[position]
        for lengths in reversed(self._batch(position, Fetcher()).lengths):
            at = int(np.searchsorted(np.maximum(lengths, 0).cumsum(), at, "right"))
        return sum(piece.rows for piece in self._pieces[:position]) + at

    def _batch(self, position: int, fetcher: Fetcher) -> Flattened:
        """A thread goes on from where it has got to in a part."""
        piece = self._pieces[position]
        part, number, batch, rest = fetcher.cursors.pop(self, (None, 0, None, iter(())))
        if part != piece.part or number > piece.number:
            number, rest = -1, self._column.batches(piece.part, self._rows_per_piece)
        for _ in range(number, piece.number):
            batch = next(rest)
        fetcher.cursors = {self: (piece.part, piece.number, batch, rest)}
        assert isinstance(batch, Flattened)
        return batch

    def _values_of(self, batch: Flattened) -> Array:
        values, nulls = nesting.as_numpy(batch.values)
        values = values.view(bool) if self._raw.kind == "b" else values.astype(self._raw, copy=False)
        if nulls is not None:
            values = np.where(nulls, self._null, values)
        if self._row_shape is None:
            return values
        for lengths, length in reversed(list(zip(batch.lengths, self._row_shape, strict=True))):
            is_present = lengths >= 0
            if (lengths[is_present] != length).any():
                raise ReadError("its lists have several lengths, though its first rows and its metadata suggest one")
            values = values.reshape(-1, length, *values.shape[1:])
            if not is_present.all():
                present, values = values, np.full((len(lengths), *values.shape[1:]), self._null)
                values[is_present] = present
        return values.reshape(-1, *self.shape[1:])

    @property
    def _null(self) -> Any:
        if self._marker is None:
            raise ReadError("corrupt: it has nulls, though its metadata says that it has none")
        return self._marker[0]
