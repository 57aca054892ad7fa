"""Flax's msgpack files: nested maps, with arrays as msgpack extensions.

An array is named by the keys that lead to it.
"""

from typing import Any

from tensorcheck.core import limits
from tensorcheck.core.boxes import Shape
from tensorcheck.core.dtypes import DType
from tensorcheck.core.errors import ReadError
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import MAX_KEY_CHARS, checked_shape, dtype_named, isolate_failure
from tensorcheck.files.formats.common.cursor import Cursor
from tensorcheck.files.formats.common.members import classify_member
from tensorcheck.files.formats.common.numbers import HISTORY_SUFFIXES, PythonNumbers
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.common.strided import contiguous_source
from tensorcheck.files.formats.flax.msgpack import Extension, Map, load
from tensorcheck.files.storage import Joined, Region

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension codes.
_CHUNKED = "__msgpack_chunked_array__"
_EXTERNAL_ARRAY = "//GDAPlaceholder:"
_NON_NUMERIC_TYPES = ("str", "bytes", "datetime", "timedelta")


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    cursor = Cursor(region)
    root = load(cursor)
    if rest := region.size - cursor.position:
        file.not_read(None, f"{rest:,} bytes follow the file's first object")
    _Walk(file, cursor, options).visit("", root)


class _Walk:
    def __init__(self, file: TensorFile, cursor: Cursor, options: ReadOptions) -> None:
        self.file, self.cursor, self.numbers = file, cursor, PythonNumbers(file, options)

    def visit(self, path: str, value: Any, *, ends_history: bool = False) -> None:
        name = path or self.file.stem
        is_chunked = isinstance(value, Map) and (_CHUNKED, True) in value.pairs[:3]  # Such a map has three keys.
        if isinstance(value, Extension) or is_chunked:
            with isolate_failure(self.file, name):
                self._add(name, value)
            limits.check("the number of tensors", len(self.file.tensors), limits.TENSORS)
        elif isinstance(value, Map | list):
            pairs = value.pairs if isinstance(value, Map) else list(enumerate(value))
            for position, (key, child) in enumerate(pairs):
                label = str(key if type(key) in (str, int) else position)[:MAX_KEY_CHARS]
                is_last_of_history = label == str(len(pairs) - 1) and path.endswith(HISTORY_SUFFIXES)
                self.visit(f"{path}.{label}" if path else label, child, ends_history=is_last_of_history)
        elif isinstance(value, int | float):
            self.numbers.add(name, value, ends_history=ends_history)
        elif isinstance(value, Region):
            classify_member(self.file, name, value, "text or an image")
        elif isinstance(value, str) and value.startswith(_EXTERNAL_ARRAY):
            self.file.not_read(name, "the array is stored in a Zarr folder beside this file. Scan that too")

    def _add(self, name: str, value: Extension | Map) -> None:
        if isinstance(value, Extension) and value.code == _COMPLEX:
            match self._decoded(value):
                case [float(real), float(imaginary)]:
                    self.numbers.add(name, complex(real, imaginary))
                case _:
                    raise ReadError("corrupt: the value is marked as a complex number, but is not one")
        elif isinstance(value, Extension) and value.code not in (_ARRAY, _SCALAR):
            self.file.not_read(name, f"the msgpack extension {value.code} is not Flax's")
        else:
            shape, dtype, values = self._array(value) if isinstance(value, Extension) else self._chunked(value)
            if dtype:
                self.file.tensors.append(
                    Tensor(name, dtype, contiguous_source(values, shape, dtype), role_of(name, shape, dtype))
                )
            else:
                self.file.skip(name, "text or dates")

    def _decoded(self, extension: Extension) -> Any:
        """Returns the msgpack value inside an extension, or None if it does not fill the extension exactly."""
        start = extension.content.start - self.cursor.region.start
        self.cursor.seek(start)
        content = load(self.cursor)
        return content if self.cursor.position == start + extension.content.size else None

    def _array(self, extension: Any) -> tuple[Shape, DType | None, Region]:
        """Returns an array's shape, its dtype (None for text and dates) and its bytes."""
        match self._decoded(extension) if isinstance(extension, Extension) else None:
            case [list(shape), str(type_name), Region() as values]:
                dtype = None if type_name.startswith(_NON_NUMERIC_TYPES) else dtype_named(type_name)
                return checked_shape(shape), dtype, values
        raise ReadError("corrupt: the array does not consist of a shape, a dtype and values")

    def _chunked(self, chunked: Map) -> tuple[Shape, DType | None, Region]:
        """The same for an array of over 1 GiB, which Flax flattens and stores in chunks."""
        fields = {key: value for key, value in chunked.pairs if type(key) is str}
        chunks = [self._array(chunk) for chunk in _tuple_items(fields.get("chunks"))]
        if len({dtype for _, dtype, _ in chunks}) != 1:
            raise ReadError("corrupt: the array's chunks do not all have the same dtype")
        joined = Region.of(Joined([values for _, _, values in chunks]))
        return checked_shape(_tuple_items(fields.get("shape"))), chunks[0][1], joined


def _tuple_items(numbered: Any) -> list[Any]:
    """Returns the items of a tuple, which Flax stores as a map with the keys "0", "1" and so on."""
    items = {key: item for key, item in numbered.pairs if type(key) is str} if isinstance(numbered, Map) else None
    if items is None or items.keys() != set(map(str, range(len(items)))):
        raise ReadError("corrupt: the array's shape or chunks are not numbered consecutively")
    return [items[str(position)] for position in range(len(items))]
