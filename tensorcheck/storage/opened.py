"""Remembers every file that a command opens as an input, so that no output can replace one under any name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tensorcheck.core.errors import UsageError


class _Input(NamedTuple):
    path: str
    only_seen: bool


_records: list[dict[tuple[int, int], _Input]] = []


@contextmanager
def recording() -> Iterator[None]:
    """It spans the whole command, since a report is written even when the job has raised."""
    _records.append({})
    try:
        yield
    finally:
        _records.pop()


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def note(path: str, *, only_seen: bool = False) -> None:
    """A folder stands for all that is in it. A file that is `only_seen` was looked into or copied, and not used."""
    if _records:
        with suppress(OSError, ValueError):
            if (identity := _identity(path)) not in _records[-1] or not only_seen:
                _records[-1][identity] = _Input(path, only_seen)


def protect(output: str, hint: str = "", *, is_ours: bool = False) -> None:
    """Raises UsageError if writing there would replace an input, or a part of one.

    What `is_ours`, such as an earlier report in a scanned folder, may go if it was only seen.
    """
    from pathlib import PurePath

    real = os.path.realpath(output)
    for path in (real, *map(str, PurePath(real).parents)) if _records else ():
        with suppress(OSError):
            if (held := _records[-1].get(_identity(path))) and not (is_ours and held.only_seen):
                how = "one of the inputs" if path == real else f"inside the input {held.path}"
                raise UsageError(f"{output} is {how}{hint}")
