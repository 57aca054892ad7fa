"""Reads a distributed checkpoint, with each tensor's pieces merged."""

import math
import os
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import boxes, limits, locations
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import DTYPES, Array, DType
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.formats.common.roles import role_of
from tensorcheck.formats.common.strided import checked_shape
from tensorcheck.formats.pickles import machine
from tensorcheck.formats.pytorch import reader as pytorch
from tensorcheck.storage.folders import list_folder
from tensorcheck.storage.stores import Region, kept_open, open_store, truncated


class Piece(NamedTuple):
    box: Box
    region: Region


@kept_open
def _source_of(region: Region, shape: Shape, dtype: DType) -> Source:
    """Opened only when it is read, which may be on a worker."""
    file = TensorFile(region.store.path, "pytorch")
    pytorch.read(file, region, ReadOptions())
    if file.problems or [(tensor.shape, tensor.dtype) for tensor in file.tensors] != [(shape, dtype)]:
        raise ReadError(f"corrupt: a piece in {region.store.path} is not what the metadata says")
    return file.tensors[0].source


class Pieces(Source):
    def __init__(self, shape: Shape, dtype: DType, pieces: list[Piece]) -> None:
        self.shape, self.dtype, self.pieces = shape, dtype, pieces

    @property
    def tile(self) -> Shape:
        return boxes.tile_of(self.shape, self.dtype.storage.itemsize)

    def blocks(self) -> Iterable[Box]:
        for piece in self.pieces:
            shape = boxes.shape_of(piece.box)
            for box in boxes.grid(boxes.whole(shape), boxes.tile_of(shape, self.dtype.storage.itemsize)):
                yield tuple(
                    slice(at.start + side.start, at.start + side.stop) for side, at in zip(box, piece.box, strict=True)
                )

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        out = np.empty(boxes.shape_of(box), self.dtype.storage)
        for piece in self.pieces:
            if (shared := boxes.overlap(box, piece.box)) is not None:
                source = _source_of(piece.region, boxes.shape_of(piece.box), self.dtype)
                fetcher.reach(source.extent(boxes.whole(source.shape)) if piece.region.store.remote else None)
                values: Array = source.read(boxes.within(shared, piece.box), fetcher)
                if shared == box:
                    return values
                out[boxes.within(shared, box)] = values
        return out


def read(file: TensorFile, options: ReadOptions) -> None:
    @cache
    def part(name: str) -> Region:
        if name.startswith("/") or ".." in name.split("/"):
            raise ReadError(f"the metadata names {name}, which is outside its folder")
        try:
            store = open_store(locations.join(file.path, name))
        except FileNotFoundError:
            raise ReadError(f"{name} is missing: the save or the copy did not finish") from None
        file.parts.append(store)
        return Region.of(store)

    def stored(info: Any) -> Region:
        name, offset, length = (info.state.get(key) for key in ("relative_path", "offset", "length"))
        if info.state.get("transform_descriptors"):
            raise ReadError("its pieces are compressed by an extension, which is not read")
        if offset + length > part(name).size:
            raise truncated(name, offset + length, part(name).size)
        return part(name).part(offset, length)

    limits.check("the size of the metadata", part(".metadata").size, limits.PICKLE_BYTES)
    try:
        metadata = machine.load(part(".metadata")).root.state
        places: dict[str, dict[Shape | None, Any]] = {}
        for index, info in metadata.get("storage_data").pairs:
            corner = index.state.get("offset")
            places.setdefault(index.state.get("fqn"), {})[corner and _size(corner)] = info
        entries = metadata.get("state_dict_metadata").pairs
    except (AttributeError, TypeError, LookupError) as error:
        raise ReadError("corrupt: .metadata does not describe a distributed checkpoint") from error
    for name, entry in entries:
        try:
            if entry.kind.endswith("BytesStorageMetadata"):
                pytorch.read(file, stored(places[name][None]), options, name)
            else:
                file.tensors.append(
                    _tensor(name, entry.state, {at: stored(info) for at, info in places.get(name, {}).items()})
                )
        except (ReadError, OSError) as error:
            file.fail(str(name), cause_of(error))
        except (AttributeError, TypeError, LookupError, ValueError):
            file.fail(str(name), "corrupt: its entry in .metadata is malformed")
    used = {os.path.basename(store.path) for store in file.parts}
    for name in list_folder(file.path, stop_at=lambda names: True).files:
        if (
            name.endswith(".distcp")
            and "/" not in name
            and name not in used
            and not file.problems
            and open_store(locations.join(file.path, name)).size
        ):
            file.pass_over(name, ".metadata does not list it, so it is left from another save")


def _size(value: Any) -> Shape:
    return checked_shape(value.arguments[0])


def _tensor(name: str, state: Any, regions: dict[Shape | None, Region]) -> Tensor:
    properties = state.get("properties").state
    named = (properties[0] if type(properties) is tuple else properties.get("dtype")).name.removeprefix("torch.")
    if named not in DTYPES:
        raise ReadError(f"the dtype {named} is not supported")
    shape, pieces = _size(state.get("size")), {}
    for chunk in state.get("chunks"):
        corner, sizes = _size(chunk.state.get("offsets")), _size(chunk.state.get("sizes"))
        if all(sizes):
            pieces[corner] = Piece(
                tuple(slice(at, at + n) for at, n in zip(corner, sizes, strict=True)), regions[corner]
            )
    parts = [pieces[corner].box for corner in sorted(pieces)]
    inside = all(boxes.overlap(box, boxes.whole(shape)) == box for box in parts)
    if not inside or boxes.size_of(parts) != math.prod(shape) or not boxes.are_disjoint(parts):
        raise ReadError("its pieces do not cover it exactly: a rank's part is missing")
    return Tensor(
        name, DTYPES[named], Pieces(shape, DTYPES[named], [pieces[c] for c in sorted(pieces)]), role_of(name, shape)
    )
