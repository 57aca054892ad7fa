"""What became of everything that a command met. The verdict and every output come from this."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple


class Fate(Enum):
    CHECKED = "checked"
    LEFT_OUT = "left_out"  # By the user, or for a reason that the report gives.
    NO_NUMBERS = "no_numbers"
    NOT_READ = "not_read"  # It may hold numbers, which is a warning.
    FAILED = "failed"  # It should have been checked, which is an error.


class Item(NamedTuple):
    """A file, or a member of one. With neither, it is the request as a whole."""

    fate: Fate
    file: str | None
    tensor: str | None
    message: str = ""


def having(fate: Fate, items: Iterable[Item]) -> list[Item]:
    return [item for item in items if item.fate is fate]


def failed(file: str | None, tensor: str | None, message: str) -> Item:
    return Item(Fate.FAILED, file, tensor, message)
