"""Matching names against the patterns that users type."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """A name always matches itself, even one with brackets. `*` crosses dots and slashes."""
    return name == pattern or fnmatchcase(name, pattern)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def matches_path(path: str, pattern: str) -> bool:
    """Whether the pattern matches the path, or any run of its parts: `old` leaves out `run/old/a.npy`."""
    parts = path.split("/")
    pattern = pattern.removeprefix("./").rstrip("/")
    runs = ("/".join(parts[i:j]) for i in range(len(parts)) for j in range(len(parts), i, -1))
    return any(matches(run, pattern) for run in runs)
