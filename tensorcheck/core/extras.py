"""Imports what only some users need, or says how to get it."""

from importlib import import_module
from typing import Any

from tensorcheck.core.errors import ReadError


def require(module: str, extra: str, purpose: str, refusal: type[ReadError] = ReadError) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise refusal(str(missing(extra, purpose, error))) from error


def missing(extra: str, purpose: str, error: ImportError) -> ReadError:
    return ReadError(f"{purpose} needs the extra '{extra}' ({error}). In tensorcheck's clone: pip install '.[{extra}]'")
