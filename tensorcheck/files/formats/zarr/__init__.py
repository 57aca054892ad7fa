"""Zarr 2 and 3: a tree of folders with a file for each chunk, or a zip archive of such a tree.

This module finds a store's nodes, which are its arrays and groups, and gives a fate to every other file in it. Nodes
are found by their metadata files, since Zarr's own listing skips a damaged one with only a warning.
"""

import os
import posixpath
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

from tensorcheck.core import extras, limits, locations, words
from tensorcheck.core.errors import UNFINISHED, IsFolder, ReadError, UnknownFormat, why_unreadable
from tensorcheck.core.locations import Url
from tensorcheck.core.tensor import Labels, ReadOptions, TensorFile
from tensorcheck.files.formats.common.chunked import ZARR_CHUNK_KEY
from tensorcheck.files.formats.common.contents import NO_NUMBERS, identify
from tensorcheck.files.formats.common.members import classify_member
from tensorcheck.files.formats.signatures import HEAD_BYTES
from tensorcheck.files.formats.zarr.arrays import Keys, add_array, is_chunk_of, labels_of
from tensorcheck.files.formats.zarr.chunks import Chunks, Unsupported, open_node
from tensorcheck.files.formats.zarr.roots import Root, Zipped, region_of
from tensorcheck.files.storage import Region, archives
from tensorcheck.files.storage.folders import Stamp, Tree

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")

Nodes = dict[str, dict[str, Stamp]]  # For the path of each node, its files other than metadata.


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    """Reads a zipped store."""
    extras.require("zarr", "zarr", "zipped Zarr", UnknownFormat)
    members = {info.filename: info for info in archives.open_archive(region).infolist() if not info.is_dir()}
    metadata = [name for name in members if os.path.basename(name) in _METADATA]
    top = os.path.commonpath([os.path.dirname(name.lstrip("/")) for name in metadata]) if metadata else ""
    root = Zipped(region, f"{top}/".lstrip("/"))
    inside = {name: info for name, info in members.items() if name.startswith(root.prefix)}
    files = {name.removeprefix(root.prefix): Stamp(info.file_size) for name, info in inside.items()}
    for name in sorted(members.keys() - inside.keys()):
        classify_member(file, name, archives.member_region(region, members[name]))
    _StoreReader(file, root, files, options).read(os.path.basename(top) or file.stem)


def read_folder(file: TensorFile, options: ReadOptions) -> None:
    extras.require("zarr", "zarr", "Zarr")
    folder = file.path if isinstance(file.path, Url) else os.path.abspath(file.path)
    stem = os.path.basename(folder.rstrip("/") if isinstance(folder, Url) else os.path.realpath(folder))
    _StoreReader(file, folder, _list_files(file), options).read(stem)


class _StoreReader:
    def __init__(self, file: TensorFile, root: Root, files: Keys, options: ReadOptions) -> None:
        self.file, self.root, self.files, self.options = file, root, files, options
        self.web_root = root if isinstance(root, Url) and root.is_web else None
        self.nodes, self.labels = _nodes_of(files), dict[str, Labels]()
        if self.web_root and not self.nodes:
            self.nodes = {path: {} for path in self._unlisted_paths()}
        self._pending = sorted(self.nodes)  # Grows as more nodes are found.

    def read(self, stem: str) -> None:
        """Reads every node. An array at the root is named after `stem`, the name of the store's folder."""
        self.file.labels = self.labels.copy
        for path in self._pending:
            name = path or stem.removesuffix(".zarr")
            name = unquote(name) if self.web_root else name
            try:
                self._read_node(path, name)
            except Unsupported as error:
                self.file.not_read(name, str(error))
            except Exception as error:  # One damaged array must not hide the others.
                self.file.fail(name, why_unreadable(error))

    def _read_node(self, path: str, name: str) -> None:
        node = self._open(path)
        if self.web_root:
            self._add_nodes(self._follow_folder_links(self.web_root, path, node))
        keys, is_array = self.nodes[path], hasattr(node, "shape")
        self.labels[name if is_array or path else ""] = labels_of(node)
        self.file.feature_type += str(node.attrs.get("featureType", ""))
        chunks = {key: stamp for key, stamp in keys.items() if is_chunk_of(node, key)}
        if is_array:
            add_array(self.file, name, Chunks(self.root, path, node), node, chunks, self.options)
        else:
            self._add_nodes({listed: {} for listed in self._consolidated_paths(path) if listed not in self.nodes})
        if all(os.path.join(path, marker) in self.files for marker in ("zarr.json", ".zarray")):
            self.file.not_read(name, "the folder also holds an array of Zarr 2, and only that of Zarr 3 is read")
        misnamed = [key for key in keys if is_array and key not in chunks and ZARR_CHUNK_KEY.fullmatch(key)]
        if misnamed:
            self.file.not_read(name, f"the metadata has no place for the chunks {words.listing(misnamed, most=2)}")
        accounted_for = {*chunks, *misnamed}
        self._classify_other_files(path, [key for key in keys if key not in accounted_for])

    def _add_nodes(self, found: Nodes) -> None:
        self._pending += [path for path in found if path not in self.nodes]
        self.nodes |= found

    def _open(self, path: str) -> Any:
        try:
            return open_node(self.root, path)
        except FileNotFoundError:
            raise ReadError(f"the array or group is gone, or has lost its metadata. {UNFINISHED}") from None

    def _consolidated_paths(self, path: str) -> list[str]:
        """Returns the paths that a group's consolidated metadata lists, if it has any."""
        listed = open_node(self.root, path, consolidated=True).metadata.consolidated_metadata
        names = listed.flattened_metadata if listed else ()
        return [os.path.join(path, quote(name) if self.web_root else name) for name in names]

    def _unlisted_paths(self) -> list[str]:
        """Returns the paths of the nodes on a web server whose index shows no metadata."""
        if hasattr(self._open(""), "shape"):
            return [""]
        if not (paths := self._consolidated_paths("")):
            raise ReadError("the arrays cannot be found: there is no consolidated metadata, and the server lists none")
        self.file.notes.append(
            f"{self.file.path} is not listed by its server, so only the arrays in its consolidated metadata were found"
        )
        return paths

    def _follow_folder_links(self, root: Url, path: str, node: Any) -> Nodes:
        """Returns a node's real files, and the nodes in folders that an index page links to as if they were files."""
        nodes: Nodes = {path: {}}
        pending = list(self.nodes[path].items())
        for key, stamp in pending:
            child = posixpath.join(path, key).rstrip("/")
            if is_chunk_of(node, key) or not _is_folder(root, child):
                nodes[path][key] = stamp
                continue
            limits.check("the depth of the folders", child.count("/"), limits.NESTING)
            tree = Tree(root.child(f"{child}/"))
            self.file.parts.append(tree)
            within = {f"{child}/{name}": each for name, each in tree.files.items()}
            found = _nodes_of({posixpath.join(path, "zarr.json"): Stamp(None), **within})
            pending += found.pop(path).items()
            nodes |= found
        return nodes

    def _classify_other_files(self, path: str, keys: Iterable[str]) -> None:
        """Gives a fate to a node's files that are not its chunks. Some may be chunks of an array without metadata."""
        orphans = set()
        for key in keys:
            full_key = os.path.join(path, key)
            parts = full_key.split("/")
            depths = (depth for depth in range(len(parts)) if ZARR_CHUNK_KEY.fullmatch("/".join(parts[depth:])))
            array = next(("/".join(parts[:depth]) for depth in depths), None)
            if array not in orphans:
                region = region_of(self.root, full_key)
                if array is not None and identify(key, region, region.read(0, HEAD_BYTES)) != NO_NUMBERS:
                    orphans.add(array)
                else:
                    classify_member(self.file, full_key, region)
        for name in sorted(orphans):
            if self.web_root:  # An index page may hide the metadata, whose name begins with a dot.
                self.file.not_read(name, "the server lists chunks here, and no metadata for them")
            else:
                self.file.fail(name, "the array has chunks, but has lost its metadata")


def _is_folder(root: Url, key: str) -> bool:
    try:
        region_of(root, key)
    except ReadError as error:  # Any other error is reported when the file is classified.
        return isinstance(error, IsFolder)
    return False


def _list_files(file: TensorFile) -> Keys:
    try:
        tree = Tree(file.path)
    except ReadError:
        if locations.is_web(file.path):  # A web server may have no index pages.
            return {}
        raise
    file.parts.append(tree)
    return tree.files


def _nodes_of(files: Keys) -> Nodes:
    """Makes a node of each folder that has metadata, and gives every other file to the nearest node above it."""
    nodes: Nodes = {os.path.dirname(key): {} for key in files if os.path.basename(key) in _METADATA}
    for key, stamp in files.items():
        path = os.path.dirname(key)
        while path and path not in nodes:
            path = os.path.dirname(path)
        limits.check("the depth of the groups", path.count("/"), limits.NESTING)
        if path in nodes and os.path.basename(key) not in _METADATA:
            nodes[path][key[len(path) :].lstrip("/")] = stamp
    return nodes
