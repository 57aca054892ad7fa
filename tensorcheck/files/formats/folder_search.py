"""Finds the tensor files in a folder or a shard index, and records the fate of every other file there."""

import os
import re
from collections.abc import Iterable, Sequence

from tensorcheck.core import limits, locations, words
from tensorcheck.core.errors import UNFINISHED, IsFolder, ReadError, cause_of
from tensorcheck.core.findings import Fate, Item, failed
from tensorcheck.core.locations import Url
from tensorcheck.core.threads import REMOTE_THREADS, map_on_threads
from tensorcheck.files.formats import EXTENSIONS, Format, file_format, folder_format, shards
from tensorcheck.files.formats.common import contents
from tensorcheck.files.formats.discover import Located, Search, ShardIndex, inside, is_named_like_tensors, natural_key
from tensorcheck.files.formats.signatures import FileHead, has_non_numeric_name
from tensorcheck.files.storage import Region, folders, open_to_identify, opened

_MAX_REMOTE_LOOKS = 256  # Each look into a remote file costs a request. Past this many, names like text are trusted.


class FolderSearch:
    """The part of a Search that handles folders and shard indexes. It is imported only when one is met."""

    def __init__(self, search: Search) -> None:
        self._search, self.found = search, search.found

    def add_path(self, path: str, *, is_one_of_several: bool) -> None:
        """Adds a path that is not a local file: a folder, a URL, or something that does not exist."""
        if folders.is_folder(path):
            self.add_folder(path, os.path.basename(os.path.abspath(path)) if is_one_of_several else "")
            return
        if not folders.exists(path) and folders.exists(f"{path}.index"):
            path += ".index"  # TensorFlow names a checkpoint by the prefix of its files.
        self._search.add_file(Located(path, os.path.basename(path)))

    def add_index(self, located: Located) -> None:
        try:
            index = ShardIndex(located, shards.read_index(located.path), {})
        except (ReadError, OSError) as error:
            self.found.items.append(failed(located.path, None, cause_of(error)))
            return
        names_by_shard: dict[str, list[str]] = {}
        for name, shard in index.content["weight_map"].items():
            names_by_shard.setdefault(shard, []).append(name)
        for shard in sorted(names_by_shard, key=natural_key):
            member = located.beside(shard)
            index.shards[member.path] = names_by_shard[shard]
            if folders.exists(member.path):
                self._search.add_file(member)
            elif not self._search.excludes(member):
                self.found.items.append(failed(located.path, None, f"the shard {shard} is missing. {UNFINISHED}"))
        self.found.indexes.append(index)
        self.found.items.append(Item(Fate.NO_NUMBERS, located.path, None))

    def add_folder(self, root: str, prefix: str) -> None:
        count_before = self._search.file_count
        if folders.is_also_file(root):
            self._add_unnamed_files([Located(root, os.path.basename(root), is_explicit=False)])
            # In a bucket, a file and a folder can share a name. The slash keeps their paths apart.
            root = locations.join(root, "")
        listing = _list(root)
        self._add_listing(root, prefix, listing)
        if self._search.file_count == count_before and not listing.unlisted:
            self.found.items.append(failed(root, None, "nothing to check: the folder holds no tensor files"))

    def _add_linked_folder(self, located: Located) -> None:
        """Adds a web folder that an index page linked to without a slash, so that it first looked like a file."""
        root = locations.join(located.path, "")
        try:
            limits.check("the depth of the folders", located.relative.count("/"), limits.NESTING)
            is_tool_folder = folders.is_tool_folder(os.path.basename(located.path))
            listing = folders.Listing([], [""], [], {}) if is_tool_folder else _list(root)
        except ReadError as error:
            self.found.items.append(_excludable_failure(root, str(error)))
        else:
            self._add_listing(root, located.relative, listing)

    def _add_listing(self, root: str, prefix: str, listing: folders.Listing) -> None:
        def locate(name: str) -> Located:
            relative = os.path.join(prefix, locations.unquoted(root, name)).rstrip("/")
            return Located(inside(root, name), relative, is_explicit=False)

        for name, why in listing.unlisted.items():
            if not self._search.excludes(locate(name)):
                self.found.items.append(failed(inside(root, name), None, why))
        for name in listing.covered:
            if not self._search.excludes(locate(name)):
                self.found.items.append(Item(Fate.NOT_READ, inside(root, name), None, folders.NO_INDEX))
        if tools := sorted(inside(root, name) for name in listing.tools):
            self.found.items += [Item(Fate.LEFT_OUT, path, None, "a tool's own folder") for path in tools]
            self.found.notes.append(f"Not searched, as these folders belong to tools: {words.listing(tools)}")
        checkpoints, loose = _checkpoint_folders(listing.files)
        for name, format in checkpoints.items():
            own_name = f"{name}/" if name in loose else name  # In a bucket, a file may have the folder's name.
            self._search.add_file(locate(own_name)._replace(folder_format=format, is_explicit=not name))
        self._add_unnamed_files(map(locate, loose))

    def _add_unnamed_files(self, files: Iterable[Located]) -> None:
        """Adds files that a folder holds, and reports any shard or other part that should be beside them."""
        files_to_check = [located for located in files if not self._search.excludes(located)]
        paths = [located.path for located in files_to_check]
        tensors = self._tensor_files_among(files_to_check)
        for located in sorted(tensors, key=lambda each: (os.path.islink(each.path), natural_key(each.path))):
            if shards.is_leftover_index(located.path, paths):
                why = "the folder has safetensors files, and none of this index's shards"
                self.found.items.append(Item(Fate.LEFT_OUT, located.path, None, why))
                self.found.notes.append(f"{located.path} is left out: {why}")
            else:
                self._search.add_file(located)
        self._check_numbering([each.path for each in tensors], paths)
        for path in (path for path in paths if not isinstance(path, Url)):
            for absent in shards.files_listed_in(path):
                if not os.path.exists(absent) and not self._search.excludes(Located(absent, absent)):
                    why = f"the file is missing, though {os.path.basename(path)} refers to it"
                    self.found.items.append(_excludable_failure(absent, why))

    def _tensor_files_among(self, files_to_check: Sequence[Located]) -> list[Located]:
        """Returns the tensor files. A file that is named like one must be one, and any other is looked into."""
        tensors = [each for each in files_to_check if is_named_like_tensors(each.path)]
        unknown = [each for each in files_to_check if not is_named_like_tensors(each.path)]
        looks: Iterable[Item | IsFolder | None] = map(_identify, unknown)
        if unknown and isinstance(unknown[0].path, Url):
            unknown = self._limit_requests(unknown)
            looks = list(map_on_threads(_identify, unknown, REMOTE_THREADS))
        for located, item in zip(unknown, looks, strict=True):
            if item is None:
                tensors.append(located)
            elif isinstance(item, IsFolder):
                self._add_linked_folder(located)
            else:
                self.found.set_aside(located, item.fate, item.message)
        return tensors

    def _limit_requests(self, unknown: Sequence[Located]) -> list[Located]:
        """Returns the remote files to look into. The rest are taken for text or images by their names."""
        trusted = dict.fromkeys([each for each in unknown if has_non_numeric_name(each.path)][_MAX_REMOTE_LOOKS:])
        for located in trusted:
            self.found.set_aside(located, Fate.LEFT_OUT, "named like text or an image")
        if trusted:
            self.found.notes.append(
                f"{words.count(len(trusted), 'remote file')} taken for text or images by name alone"
            )
        return [each for each in unknown if each not in trusted]

    def _check_numbering(self, tensors: Sequence[str], paths: Sequence[str]) -> None:
        """Reports the shards that are missing from a series such as `model-00001-of-00003`."""
        known = {*paths, *(shard for index in self.found.indexes for shard in index.shards)}
        for absent in shards.gaps_in_numbering(tensors, known):
            if gone := [path for path in absent if not self._search.excludes(Located(path, path))]:
                message = f"missing, with {len(gone) - 1:,} more shards" if gone[1:] else "the shard is missing"
                self.found.items.append(failed(gone[0], None, f"{message}. {UNFINISHED}"))


def may_hold_numbers(path: str) -> bool:
    """Whether a path is named like a tensor file, or is an existing file whose content may be numbers."""
    if path.lower().endswith(EXTENSIONS):
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with opened.OpenFiles().in_use():  # A scope of its own, so that the file is not recorded as an input.
        item = _identify(Located(path, path))
    return not isinstance(item, Item) or item.fate in (Fate.NOT_READ, Fate.UNKNOWN)


def _identify(located: Located) -> Item | IsFolder | None:
    """Returns None for a tensor file, the IsFolder error for a folder, and otherwise the file's fate."""
    path = located.path
    if path.endswith(folders.PARTIAL):
        return Item(Fate.LEFT_OUT, path, None, "an unfinished write")
    if os.path.basename(path) in ("_metadata", "_common_metadata"):  # They describe a Parquet dataset's other files.
        return Item(Fate.NO_NUMBERS, path, None)
    try:
        sample = FileHead.of(open_to_identify(path))
    except IsFolder as error:
        return error
    except (ReadError, OSError) as error:
        if has_non_numeric_name(path):
            return Item(Fate.NO_NUMBERS, path, None)
        if isinstance(path, Url) or os.path.isfile(path):
            return _excludable_failure(path, f"the file cannot be opened: {cause_of(error)}")
        if os.path.islink(path) and not os.path.exists(path) and not has_non_numeric_name(os.readlink(path)):
            return _excludable_failure(path, f"a link to {os.readlink(path)}, which is not there")
        return Item(Fate.NO_NUMBERS, path, None)  # A pipe, a device, or a file that was deleted meanwhile.
    try:
        if file_format(sample):
            return None
    except ReadError:  # A truncated zip archive. Its first member shows whether it was a tensor file.
        if re.search(rb"data\.pkl|\.npy|keras_version|zarr\.json|\.z(array|group|attrs)", sample.head):
            return None
    fate, description = contents.identify(path, Region.of(sample.store), sample.head)
    return _excludable_failure(path, description) if fate is Fate.FAILED else Item(fate, path, None, description)


def _excludable_failure(path: str, why: str) -> Item:
    """Returns a failure that says how to exclude the file, since the user did not name it and may not care about it."""
    item = failed(path, None, why)
    return item._replace(message=f"{why}. To leave it out: {item.flag_to_leave_out}")


def _list(root: str) -> folders.Listing:
    if locations.is_web(root) and root.rstrip("/").endswith(".zarr"):
        return folders.Listing(["zarr.json"], [], [], {})  # A web server may have no index pages.
    return folders.list_folder(root, lambda names: bool((format := folder_format(names)) and format.owns_subfolders))


def _checkpoint_folders(names: Sequence[str]) -> tuple[dict[str, Format], list[str]]:
    """Returns the folders that are each one checkpoint, with their formats, and the files outside them."""
    files_by_folder: dict[str, list[str]] = {}
    for name in names:
        folder, _, file = name.rpartition("/")
        files_by_folder.setdefault(folder, []).append(file)
    checkpoints: dict[str, Format] = {}
    claimed_prefixes: tuple[str, ...] = ()
    claimed_files = set()
    for folder in sorted(files_by_folder, key=natural_key):
        if not f"{folder}/".startswith(claimed_prefixes) and (format := folder_format(files_by_folder[folder])):
            checkpoints[folder] = format
            claimed_files |= {os.path.join(folder, file) for file in files_by_folder[folder] if format.owns_file(file)}
            if format.owns_subfolders:
                claimed_prefixes += (f"{folder}/".lstrip("/"),)
    return checkpoints, [name for name in names if not name.startswith(claimed_prefixes) and name not in claimed_files]
