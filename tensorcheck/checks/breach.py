"""What a rule's function yields. The table adds the rule's name and the data."""

from typing import NamedTuple

from tensorcheck.core.report import Severity
from tensorcheck.core.selection import Selected


class Breach(NamedTuple):
    severity: Severity
    message: str
    file: str | None = None
    tensor: str | None = None
    line: int | None = None


def error(each: Selected, message: str) -> Breach:
    return Breach("error", message, each.file.path, each.tensor.name)


def warning(each: Selected | None, message: str) -> Breach:
    return Breach("warning", message, each.file.path, each.tensor.name) if each else Breach("warning", message)
