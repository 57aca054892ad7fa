"""Limits on what a file may declare. Each is far above real use, and is checked before memory is spent."""

from tensorcheck.core.errors import ReadError

NPY_HEADER_BYTES = 256 << 10
JSON_HEADER_BYTES = 100_000_000
TENSORS = 1_000_000
AXES = 32
NESTING = 100
PICKLE_BYTES = 256 << 20
PICKLE_OPCODES = 5_000_000
PICKLE_OBJECTS = 1_500_000
VIEW_VALUES, VIEW_REPEATS = 1 << 30, 64  # A view may have either: this many values, or this many times its storage.
CHUNK_BYTES = 2 << 30
NAME_BYTES = 1 << 16
HEADER_ENTRIES = 10_000_000  # The fields of a protobuf, the values of a msgpack, or the entries of a netCDF header.
MATLAB_VALUES = 1 << 31


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise ReadError(f"{what} is {found:,}, over the limit of {limit:,}")
