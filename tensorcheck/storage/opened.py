"""Remembers every file that a command opens as an input, so that no output can replace one under any name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorcheck.core.errors import UsageError

_records: list[dict[tuple[int, int], str]] = []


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


def note(path: str) -> None:
    """A folder stands for all that is in it."""
    if _records:
        with suppress(OSError, ValueError):
            _records[-1].setdefault(_identity(path), path)


def protect(output: str, hint: str = "") -> None:
    """Raises UsageError if writing there would replace an input, or a part of one."""
    from pathlib import PurePath

    real = os.path.realpath(output)
    for path in (real, *map(str, PurePath(real).parents)) if _records else ():
        with suppress(OSError):
            if (held := _records[-1].get(_identity(path))) is not None:
                how = "one of the inputs" if path == real else f"inside the input {held}"
                raise UsageError(f"{output} is {how}{hint}")
