"""Finds the files that paths stand for: files, folders and shard indexes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorcheck.core import globs, limits, locations, words
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.inventory import Item, failed
from tensorcheck.formats.accidents import UNREAD_EXTENSIONS
from tensorcheck.formats.common.format import Format
from tensorcheck.formats.table import EXTENSIONS, folder_format
from tensorcheck.storage import folders
from tensorcheck.storage.stores import open_store

_INDEX_SUFFIXES = tuple(f"{extension}.index.json" for extension in (".safetensors", ".bin", ".pt", ".pth"))
_NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)$")


class Located(NamedTuple):
    path: str
    relative: str  # To the folder that was named: where it goes in an output folder.
    whole_folder: Format | None = None  # If it is a folder that is one tensor file.


class ShardIndex(NamedTuple):
    located: Located
    content: dict[str, Any]
    shards: dict[str, list[str]]  # The tensor names that each path must hold.


@dataclass
class Found:
    files: list[Located] = field(default_factory=list)
    indexes: list[ShardIndex] = field(default_factory=list)
    repeats: list[tuple[Located, Located]] = field(default_factory=list)  # Second names of files, with the first.
    others: list[Located] = field(default_factory=list)  # Whatever else the folders hold.
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def natural_key(text: str) -> list[tuple[int, str]]:
    """Sorts step_200 before step_1000."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", text)]


def discover(paths: Sequence[str], exclude_files: Sequence[str] = ()) -> Found:
    search = _Search(exclude_files)
    for path in map(locations.location, paths):
        try:
            if folders.is_folder(path):
                search.add_folder(path, os.path.basename(os.path.abspath(path)) if len(paths) > 1 else "")
            else:
                search.add_file(Located(path, os.path.basename(path)))
        except ReadError as error:
            search.inputs.items.append(failed(path, None, str(error)))
    return search.finish()


class _Search:
    def __init__(self, exclude_files: Sequence[str]) -> None:
        self.inputs, self.exclude_files = Found(), exclude_files
        self.seen: dict[str, Located] = {}
        self.excluded: set[str] = set()
        self.found = 0

    def finish(self) -> Found:
        if self.excluded:
            self.inputs.notes.append(f"Left out by --exclude-file: {words.listing(sorted(self.excluded))}")
        return self.inputs

    def leaves_out(self, located: Located) -> bool:
        if not any(globs.matches_path(located.path, pattern) for pattern in self.exclude_files):
            return False
        if located.path not in self.excluded:
            self.excluded.add(located.path)
            self.inputs.others.append(located)
        return True

    def add_file(self, located: Located) -> None:
        if self.leaves_out(located):
            return
        self.found += 1
        first = self.seen.setdefault(locations.identity(located.path), located)
        if first is not located:
            if os.path.abspath(first.path) != os.path.abspath(located.path):
                self.inputs.repeats.append((located, first))
                self.inputs.notes.append(f"{located.path} is the same file as {first.path}")
        elif located.path.lower().endswith(".index.json"):
            self.add_index(located)
        else:
            self.inputs.files.append(located)

    def add_index(self, located: Located) -> None:
        try:
            content = _read_index(located.path)
        except (ReadError, OSError) as error:
            self.inputs.items.append(failed(located.path, None, cause_of(error)))
            return
        index = ShardIndex(located, content, {})
        names: dict[str, list[str]] = {}
        for name, shard in content["weight_map"].items():
            names.setdefault(shard, []).append(name)
        for shard in sorted(names, key=natural_key):
            member = Located(beside(located.path, shard), beside(located.relative, shard))
            index.shards[member.path] = names[shard]
            if folders.exists(member.path):
                self.add_file(member)
            elif not self.leaves_out(member):
                message = f"the shard {shard} is missing. Finish the download or the copy"
                self.inputs.items.append(failed(located.path, None, message))
        self.inputs.indexes.append(index)

    def add_folder(self, root: str, prefix: str) -> None:
        found_before = self.found
        names = self.take_whole_folders(root, prefix)
        everything = [Located(inside(root, name), os.path.join(prefix, name)) for name in names]
        everything.sort(key=lambda located: (os.path.islink(located.path), natural_key(located.path)))
        paths = [located.path for located in everything]
        unread = []
        for located in everything:
            name = os.path.basename(located.path).lower()
            if name.startswith(".") or not name.endswith(EXTENSIONS + _INDEX_SUFFIXES):
                self.inputs.others.append(located)
                if os.path.splitext(name)[1] in UNREAD_EXTENSIONS:
                    unread.append(located.relative)
            elif _is_leftover_index(located.path, paths):
                self.inputs.notes.append(
                    f"{located.path} is left out: the folder has safetensors and none of its shards"
                )
            else:
                self.add_file(located)
        if unread:
            self.inputs.notes.append(f"Not checked in {root}, as their formats are not read: {words.listing(unread)}")
        self.check_numbering(paths)
        if self.found == found_before:
            self.inputs.items.append(failed(root, None, "nothing to check: the folder holds no tensor files"))

    def take_whole_folders(self, root: str, prefix: str) -> list[str]:
        """Adds the folders that are one tensor file each. Returns the other files' names."""
        if root.lower().startswith("http") and root.rstrip("/").endswith(".zarr"):
            listing = ["zarr.json"]  # A web server need not list it.
        else:
            listing = list(
                folders.files_under(
                    root, stop_at=lambda names: (format := folder_format(names)) is not None and format.owns_subfolders
                )
            )
        held: dict[str, list[str]] = {}
        for name in listing:
            held.setdefault(os.path.dirname(name), []).append(os.path.basename(name))
        stores: list[str] = []
        for inner in sorted(held, key=natural_key):
            if not f"{inner}/".startswith(tuple(stores)) and (format := folder_format(held[inner])):
                if format.owns_subfolders:
                    stores.append(f"{inner}/".lstrip("/"))
                located = Located(inside(root, inner), os.path.join(prefix, inner), format)
                self.add_file(located)
        return [name for name in listing if not name.startswith(tuple(stores))]

    def check_numbering(self, paths: list[str]) -> None:
        """Shards say in their names how many there are, which shows a missing one even without an index."""
        known = {*paths, *(shard for index in self.inputs.indexes for shard in index.shards)}
        shards = (_NUMBERED_SHARD.match(path) for path in paths if path.lower().endswith(EXTENSIONS))
        for stem, tail, total in sorted({(found[1], found[3], int(found[4])) for found in shards if found}):
            first = 0 if f"{stem}00000{tail}" in known and f"{stem}{total:05}{tail}" not in known else 1
            names = (f"{stem}{number:05}{tail}" for number in range(first, first + total))
            gone = [name for name in names if name not in known and not self.leaves_out(Located(name, name))]
            if gone:
                message = f"missing, with {len(gone) - 1:,} more shards" if gone[1:] else "the shard is missing"
                self.inputs.items.append(failed(gone[0], None, f"{message}. Finish the download or the copy"))


def beside(path: str, name: str) -> str:
    return locations.join(locations.parent(path), name)


def inside(root: str, name: str) -> str:
    path = locations.join(root, name) if name else root
    return path[2:] if path.startswith("./") and path[2:] else path


def _is_leftover_index(path: str, paths: list[str]) -> bool:
    """Downloading a model's safetensors and all its JSON brings the index of its .bin shards too."""
    if not path.endswith(".bin.index.json"):
        return False
    stem, folder = path.removesuffix(".bin.index.json"), os.path.dirname(path)
    beside = [other for other in paths if os.path.dirname(other) == folder]
    has_shards = any(other.startswith(stem) and other.endswith(".bin") for other in beside)
    return not has_shards and any(other.endswith(".safetensors") for other in beside)


def _read_index(path: str) -> dict[str, Any]:
    from tensorcheck.formats.safetensors.reader import parse_json

    store = open_store(path)
    limits.check("the size of the index", store.size, limits.JSON_HEADER_BYTES)
    content = parse_json(store.read(0, store.size), "the shard index")
    shards = content.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise ReadError("not a shard index: it has no weight_map from tensor names to files")
    for shard in set(shards.values()):
        if os.path.isabs(shard) or ".." in shard.split("/") or "\0" in shard or shard.endswith(".json"):
            raise ReadError(f"the index names {shard}, which is not a shard in its own folder")
    return content
