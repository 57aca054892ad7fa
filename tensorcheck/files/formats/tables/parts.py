"""Tables as lists of parts that can be read on their own: Parquet's row groups, and Arrow's record batches."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tensorcheck.core.errors import ReadError
from tensorcheck.files.storage import Joined, LocalFile, Region
from tensorcheck.files.storage.opened import kept_open

_PAGE_BUFFER_BYTES = 1 << 20  # Without a buffer, pyarrow reads a row group's whole column at once.


class Leaf(NamedTuple):
    """Where in a table some plain values are."""

    column: int
    number: int  # Among all the table's leaves, which is how Parquet counts its columns.


class Counts(NamedTuple):
    """What a file's metadata says of a leaf in one part."""

    values: int  # With one for each null or empty list.
    has_nulls: bool


class Table(ABC):
    schema: Any
    rows: Sequence[int]  # Of each part.

    @abstractmethod
    def batches(self, leaf: Leaf, part: int, rows: int) -> Iterator[Any]:
        """A part of the column that holds a leaf, as arrays of `rows` rows."""

    def counts(self, leaf: Leaf, part: int) -> Counts | None:
        return None


def _sliced(array: Any, rows: int) -> Iterator[Any]:
    return (array.slice(start, rows) for start in range(0, len(array), rows))


def _source(region: Region) -> Any:
    """pyarrow's own file needs no copy, and not the GIL."""
    is_plain_file = isinstance(region.store, LocalFile) and region.size == region.store.size
    return pa.OSFile(region.store.path) if is_plain_file else pa.PythonFile(region.stream(eager=True), "r")


@kept_open
def _parquet_metadata(region: Region) -> Any:
    with _source(region) as source:
        return pq.read_metadata(source)


class _NoValues(io.RawIOBase):
    """A file that stops its reader at the first read."""

    class Asked(Exception):
        pass

    def __init__(self, size: int) -> None:
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        raise self.Asked


class Parquet(Table):
    def __init__(self, region: Region) -> None:
        metadata = _parquet_metadata(region)
        with _source(region) as source:
            self.region, self.schema = region, pq.ParquetFile(source, metadata=metadata).schema_arrow
        self.rows = [metadata.row_group(part).num_rows for part in range(metadata.num_row_groups)]

    def batches(self, leaf: Leaf, part: int, rows: int) -> Iterator[Any]:
        with _source(self.region) as source:
            yield from self._read(source, leaf, part, rows)

    def _read(self, source: Any, leaf: Leaf, part: int, rows: int) -> Iterator[Any]:
        file = pq.ParquetFile(
            source,
            metadata=_parquet_metadata(self.region),
            buffer_size=_PAGE_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        # By its number, since a path is ambiguous if names have dots. The text beside a nested leaf is not read.
        for batch in file.reader.iter_batches(rows, [part], [leaf.number], use_threads=False):
            yield batch.column(0)

    def counts(self, leaf: Leaf, part: int) -> Counts | None:
        # On corrupt metadata pyarrow's reader raises, but the calls below abort the process. So the reader goes first.
        with suppress(_NoValues.Asked):
            next(self._read(_NoValues(self.region.size), leaf, part, 1), None)
        metadata = _parquet_metadata(self.region)
        chunk = metadata.row_group(part).column(leaf.number)
        if chunk.physical_type != metadata.schema.column(leaf.number).physical_type:
            raise ReadError("corrupt: a row group gives the column another type than the schema does")
        statistics = chunk.statistics
        return Counts(chunk.num_values, statistics.null_count > 0) if statistics and statistics.has_null_count else None


class _ArrowFile(Table):
    """Also known as Feather."""

    def __init__(self, region: Region) -> None:
        self.region = region
        with _source(region) as source:
            self.schema = pa.ipc.open_file(source).schema
            narrowest = min(
                range(len(self.schema)), key=lambda at: not pa.types.is_primitive(self.schema[at].type), default=0
            )
            reader = pa.ipc.open_file(source, options=_only(narrowest) if self.schema else None)
            self.rows = [reader.get_batch(part).num_rows for part in range(reader.num_record_batches)]

    def batches(self, leaf: Leaf, part: int, rows: int) -> Iterator[Any]:
        with _source(self.region) as source:
            return _sliced(_validated(pa.ipc.open_file(source, options=_only(leaf.column)).get_batch(part)), rows)


class _ArrowStream(Table):
    """As Hugging Face's datasets are saved. Each part is read as a stream, after the schema and dictionaries."""

    def __init__(self, region: Region) -> None:
        self._messages, self.rows = list[list[Region]](), []
        with _source(region) as source:
            start, header = 0, list[Region]()
            for message in pa.ipc.MessageReader.open_stream(source):
                own, start = region.part(start, source.tell() - start), source.tell()
                if message.type == "record batch":
                    self._messages.append([*header, own])
                else:
                    header.append(own)
            if source.tell() == start:
                raise ReadError("truncated: the stream has no end marker, so its writer did not finish")
            source.seek(0)
            self.schema = pa.ipc.open_stream(source).schema
            source.seek(0)
            self.rows = [
                batch.num_rows for batch in pa.ipc.open_stream(source, options=_only(0) if self.schema else None)
            ]

    def batches(self, leaf: Leaf, part: int, rows: int) -> Iterator[Any]:
        joined = Joined(self._messages[part])
        joined.read_into(0, memoryview(data := pa.allocate_buffer(joined.size)).cast("B"))
        return _sliced(_validated(pa.ipc.open_stream(data, options=_only(leaf.column)).read_next_batch()), rows)


def _only(column: int) -> Any:
    return pa.ipc.IpcReadOptions(included_fields=[column], use_threads=False)


def _validated(batch: Any) -> Any:
    """pyarrow trusts the offsets in an Arrow file, and would read outside its buffers if they are corrupt."""
    batch.validate(full=True)
    return batch.column(0)


def open_arrow(region: Region) -> Table:
    return _ArrowFile(region) if region.read(0, 6) == b"ARROW1" else _ArrowStream(region)


class InMemory(Table):
    """One column."""

    def __init__(self, name: str, column: Any) -> None:
        self._chunks = getattr(column, "chunks", [column])
        self.schema, self.rows = pa.schema([(name, column.type)]), [len(chunk) for chunk in self._chunks]

    def batches(self, leaf: Leaf, part: int, rows: int) -> Iterator[Any]:
        return _sliced(self._chunks[part], rows)
