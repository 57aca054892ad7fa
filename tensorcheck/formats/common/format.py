"""What a format says of itself, in its folder's `__init__`. That is all that is imported until a file needs more."""

import os
from collections.abc import Callable, Collection
from importlib import import_module
from typing import Any, NamedTuple

from tensorcheck.core.source import Store
from tensorcheck.formats.common.contents import HEAD_BYTES
from tensorcheck.storage.stores import Region


class Sample(NamedTuple):
    """A file, as far as it takes to recognise it."""

    store: Store
    head: bytes

    @staticmethod
    def of(store: Store) -> "Sample":
        return Sample(store, store.read(0, HEAD_BYTES))

    @property
    def name(self) -> str:
        """For the formats that have no signature."""
        return os.path.basename(self.store.path).lower()

    def has_member(self, suffix: str) -> bool:
        """Whether it is a zip archive with such a member."""
        if not self.head.startswith(b"PK\3\4"):
            return False
        from tensorcheck.storage.archives import open_archive

        return any(name.endswith(suffix) for name in open_archive(Region.of(self.store)).namelist())


class Format(NamedTuple):
    name: str
    package: str  # Its `reader` has read(file, region, options), or read_folder(file, options).
    extensions: tuple[str, ...] = ()
    is_file: Callable[[Sample], bool] | None = None
    is_folder: Callable[[Collection[str]], bool] | None = None  # From the names of the folder's files.
    owns_subfolders: bool = False
    owns: Callable[[str], bool] = lambda name: True  # Which of its folder's files are its own.
    writable: bool = False  # Whether its package has a `writer`, with a class Writer.
    converts_to: tuple[str, ...] = ()  # The extensions for which it is written from any other format.
    lost_in_conversion: str = ""

    def module(self, name: str) -> Any:
        return import_module(f"{self.package}.{name}")
