"""Turns the paths that the user gave into a list of tensor files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorcheck.core import locations, words
from tensorcheck.core.errors import ReadError
from tensorcheck.core.findings import Fate, Item, failed
from tensorcheck.core.selection import matches_path
from tensorcheck.files.formats import EXTENSIONS, Format

_INDEX_SUFFIXES = tuple(f"{extension}.index.json" for extension in (".safetensors", ".bin", ".pt", ".pth"))


class Located(NamedTuple):
    """A file that the search found."""

    path: str
    relative: str  # Its path within the folder that the user named, and so within an output folder.
    folder_format: Format | None = None  # Its format, if it is a folder that is one checkpoint, such as a Zarr store.
    is_explicit: bool = True  # Whether the user or a shard index named it, as opposed to a folder merely holding it.

    @property
    def is_known_by_content_only(self) -> bool:
        """Whether only the file's content shows that it is a tensor file, and not its name or the user."""
        return not (self.is_explicit or self.folder_format or is_named_like_tensors(self.path))

    def beside(self, name: str) -> "Located":
        """Returns the file `name` in the same folder."""
        return Located(
            locations.join(locations.parent(self.path), name), os.path.join(os.path.dirname(self.relative), name)
        )


class ShardIndex(NamedTuple):
    located: Located
    content: dict[str, Any]
    shards: dict[str, list[str]]  # For each shard's path, the names of the tensors that it must hold.


@dataclass(eq=False, repr=False)
class SearchResult:
    """The result of a search."""

    files: list[Located] = field(default_factory=list)
    indexes: list[ShardIndex] = field(default_factory=list)
    # Each second path to a file, with its first path.
    repeats: list[tuple[Located, Located]] = field(default_factory=list)
    others: list[Located] = field(default_factory=list)  # The files that are not tensor files.
    items: list[Item] = field(default_factory=list)  # The fate of everything that is not in `files`.
    notes: list[str] = field(default_factory=list)

    def set_aside(self, located: Located, fate: Fate, why: str = "") -> None:
        """Records a file that will not be read."""
        self.others.append(located)
        self.items.append(Item(fate, located.path, None, why))


def natural_key(text: str) -> list[tuple[int, str]]:
    """Sorts step_200 before step_1000."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", text)]


def inside(root: str, name: str) -> str:
    """Joins a folder and a name, without a leading `./`."""
    path = locations.join(root, name) if name else root
    return path[2:] if path.startswith("./") and path[2:] else path


def discover(paths: Sequence[str], exclude_files: Sequence[str] = ()) -> SearchResult:
    search = Search(exclude_files)
    search.add_paths(paths)
    return search.finish()


class Search:
    """Collects tensor files, each only once, and applies --exclude-file."""

    def __init__(self, exclude_files: Sequence[str]) -> None:
        self.found, self._exclude_files = SearchResult(), exclude_files
        self._seen: dict[str, Located] = {}
        self._excluded: set[str] = set()
        self.file_count = 0

    def add_paths(self, paths: Sequence[str]) -> None:
        for path in map(locations.location, paths):
            try:
                if os.path.isfile(path):
                    self.add_file(Located(path, os.path.basename(path)))
                else:
                    from tensorcheck.files.formats.folder_search import FolderSearch

                    FolderSearch(self).add_path(path, is_one_of_several=len(paths) > 1)
            except ReadError as error:
                self.found.items.append(failed(path, None, str(error)))

    def add_staged(self, paths: Sequence[str]) -> None:
        """Adds the files that are staged for a commit.

        The user did not choose them, so one of a format without a reader is no error. A Zarr chunk stands for its whole
        store.
        """
        stores = {path: re.match(r".*?\.zarr(?=/)", path, re.IGNORECASE) for path in paths}
        for path in dict.fromkeys(store[0] if store else path for path, store in stores.items()):
            if os.path.isfile(path):
                self.add_file(Located(path, os.path.basename(path), is_explicit=False))
            else:
                self.add_paths([path])

    def finish(self) -> SearchResult:
        if self._excluded:
            self.found.notes.append(f"Left out by --exclude-file: {words.listing(sorted(self._excluded))}")
        return self.found

    def add_file(self, located: Located) -> None:
        if self.excludes(located):
            return
        self.file_count += 1
        first = self._seen.setdefault(locations.identity(located.path), located)
        if first is not located:
            if os.path.abspath(first.path) != os.path.abspath(located.path):
                self.found.repeats.append((located, first))
                self.found.items.append(Item(Fate.LEFT_OUT, located.path, None, f"the same file as {first.path}"))
                self.found.notes.append(f"{located.path} is the same file as {first.path}")
        elif located.path.lower().endswith(".index.json"):
            from tensorcheck.files.formats.folder_search import FolderSearch

            FolderSearch(self).add_index(located)
        else:
            self.found.files.append(located)

    def excludes(self, located: Located) -> bool:
        """Whether --exclude-file matches a file. If so, the file is recorded as left out."""
        if not any(matches_path(located.path, pattern) for pattern in self._exclude_files):
            return False
        if located.path not in self._excluded:
            self._excluded.add(located.path)
            self.found.set_aside(located, Fate.LEFT_OUT, "excluded")
        return True


def is_named_like_tensors(path: str) -> bool:
    """Whether the extension promises tensors. Hidden files, such as macOS's `._a.npy`, belong to tools."""
    name = os.path.basename(path).lower()
    return name.endswith(EXTENSIONS + _INDEX_SUFFIXES) and not name.startswith(".")
