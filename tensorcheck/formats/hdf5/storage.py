"""Which parts of a dataset really exist. HDF5 reads the rest as a fill value, without a word."""

import math
import os
from typing import Any

import h5py
import numpy as np

from tensorcheck.core import boxes, limits
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Source
from tensorcheck.formats.common.strided import Strided
from tensorcheck.formats.hdf5 import handles
from tensorcheck.formats.hdf5.walk import Place, Walk
from tensorcheck.storage.stores import Joined, LocalFile, Region, truncated


def written_boxes(walk: Walk, place: Place, dataset: Any, creation: Any, depth: int = 0) -> list[Box] | None:
    """The written parts, in C order of their corners, or None if all is written."""
    layout, shape = creation.get_layout(), dataset.shape
    if not math.prod(shape):
        return None
    if layout == h5py.h5d.VIRTUAL:
        return _mapped(walk, place, shape, creation, depth)
    if layout == h5py.h5d.CHUNKED:
        return _chunks(dataset, shape, creation.get_chunk())
    return None if creation.get_external_count() or dataset.get_storage_size() else []


def _chunks(dataset: Any, shape: Shape, chunk: Shape) -> list[Box] | None:
    if dataset.get_num_chunks() >= math.prod(-(-length // step) for length, step in zip(shape, chunk, strict=True)):
        return None
    corners: list[Shape] = []
    dataset.chunk_iter(lambda stored: corners.append(stored.chunk_offset))
    cells = (tuple(slice(at, at + n) for at, n in zip(corner, chunk, strict=True)) for corner in sorted(corners))
    return [part for cell in cells if (part := boxes.overlap(cell, boxes.whole(shape)))]


def external(walk: Walk, place: Place, dataset: Any, creation: Any, raw: np.dtype[Any]) -> Source:
    """Raw bytes in other files. HDF5 would look for them in the working directory, and pad a short one with zeros."""
    if raw.hasobject or raw.itemsize != dataset.get_type().get_size():
        raise ReadError("external storage of this type is not read")
    parts, remaining = [], math.prod(dataset.shape) * raw.itemsize
    for position in range(creation.get_external_count()):
        name, offset, size = creation.get_external(position)
        store, used = LocalFile(walk.referenced(place.region, os.fsdecode(name))), min(size, remaining)
        if store.size < offset + used:
            raise truncated(os.fsdecode(name), offset + used, store.size)
        parts.append(Region(store, offset, used))
        remaining -= used
    return Strided(Joined(parts), 0, dataset.shape, raw)


def _bounds(space: Any) -> Box:
    if not space.shape:
        return ()
    return tuple(slice(first, last + 1) for first, last in zip(*space.get_select_bounds(), strict=True))


def _mapped(walk: Walk, place: Place, shape: Shape, creation: Any, depth: int) -> list[Box] | None:
    limits.check("the depth of virtual datasets", depth, 8)
    parts, mapped = [], 0
    for position in range(creation.get_virtual_count()):
        file_name, path = creation.get_virtual_filename(position), creation.get_virtual_dsetname(position)
        source = walk.resolve_in(place.region, file_name, path.encode())
        dataset = handles.open_dataset(*source).id
        if dataset.get_create_plist().get_external_count():
            raise ReadError(f"its source {path} has external storage. Scan {file_name} instead")
        target, wanted = creation.get_virtual_vspace(position), creation.get_virtual_srcspace(position)
        if _is_unlimited(target):
            return None  # Its extent follows its sources'.
        if wanted.get_select_type() == h5py.h5s.SEL_ALL:
            short = math.prod(dataset.shape) < target.get_select_npoints()
        else:
            short = any(side.stop > length for side, length in zip(_bounds(wanted), dataset.shape, strict=True))
        if short or written_boxes(walk, source, dataset, dataset.get_create_plist(), depth + 1) is not None:
            raise ReadError(f"its source {path} in {file_name} is only partly written. Scan that file instead")
        parts.append(_bounds(target))
        mapped += target.get_select_npoints()
    parts.sort(key=boxes.origin)
    if mapped != boxes.size_of(parts) or not boxes.are_disjoint(parts):
        if mapped < math.prod(shape):
            raise ReadError("its sources interleave and leave gaps. Scan the source files instead")
        return None
    return None if mapped == math.prod(shape) else parts


def _is_unlimited(space: Any) -> bool:
    regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return regular and any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())
