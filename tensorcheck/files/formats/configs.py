"""The numbers in a model's config.json."""

import json
from collections.abc import Iterator
from typing import Any

from tensorcheck.core import limits
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.files.formats.common.numbers import PythonNumbers
from tensorcheck.files.storage import open_store


def read_config(path: str, options: ReadOptions) -> TensorFile:
    """A file with no tensors. If it cannot be read, that is among its problems."""
    file = TensorFile(path, "json")
    try:
        numbers = PythonNumbers(file, options)
        for key, value in _numbers_in(json.loads(open_store(path).read(0, limits.JSON_HEADER_BYTES)), ""):
            numbers.add(key, value)
    except (ReadError, OSError, ValueError, RecursionError) as error:
        file.fail(None, f"its settings cannot be read: {cause_of(error)}")
    return file


def _numbers_in(value: Any, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict) and value.keys() == {"__float__"}:  # How transformers writes NaN and Inf.
        yield key, float(str(value["__float__"]))
    elif isinstance(value, dict | list):
        for name, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers_in(child, f"{key}.{name}" if key else str(name))
    elif isinstance(value, int | float):
        yield key, value
