"""Zarr 2 and 3, through the `zarr` package. A chunk that is not stored stands for the fill value."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorcheck.core import boxes, extras, limits, locations
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.locations import Url
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Gaps, ReadOptions, Tensor, TensorFile
from tensorcheck.formats.common import records
from tensorcheck.formats.common.roles import role_of
from tensorcheck.formats.common.strided import checked_shape, to_native
from tensorcheck.storage import folders
from tensorcheck.storage.stores import kept_open

_METADATA = ("zarr.json", ".zarray")


@kept_open
def _open(folder: str, inner: str) -> Any:
    zarr = extras.require("zarr", "zarr", "Zarr")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return zarr.open(folder.address if isinstance(folder, Url) else folder, path=inner, mode="r")


class Chunks(Source):
    def __init__(self, folder: str, inner: str, array: Any) -> None:
        self.folder, self.inner, self.shape = folder, inner, checked_shape(array.shape)
        self._tile = boxes.tile_of(self.shape, array.dtype.itemsize, array.chunks)
        self.stored: list[Box] | None = None  # Where only part of it is.

    @property
    def tile(self) -> Shape:
        return self._tile

    def blocks(self) -> Iterable[Box]:
        return (
            super().blocks()
            if self.stored is None
            else (box for part in self.stored for box in boxes.grid(part, self.tile))
        )

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        def get() -> Array:
            return np.asarray(_open(self.folder, self.inner)[box])

        if isinstance(self.folder, Url):
            from tensorcheck.storage.remote.objects import attempt
            from tensorcheck.storage.remote.store import with_retries

            return with_retries(lambda: attempt(get))
        try:
            return get()
        except Exception as error:  # Each codec has errors of its own.
            raise ReadError(
                f"corrupt: a chunk at {list(boxes.origin(box))} cannot be read ({cause_of(error)})"
            ) from error


def read(file: TensorFile, options: ReadOptions) -> None:
    """Arrays are found by their metadata files: Zarr's own listing passes over a damaged one with only a warning."""
    extras.require("zarr", "zarr", "Zarr")
    folder = file.path if isinstance(file.path, Url) else os.path.abspath(file.path)
    on_web = folder.startswith("http")  # A web server's listing, if it has one, is no proof that a chunk is absent.
    keys = [] if on_web else list(folders.files_under(folder))
    homes = {os.path.dirname(key): list[str]() for key in keys if os.path.basename(key) in (*_METADATA, ".zattrs")}
    if on_web:
        root = _open(folder, "")
        homes = {name: [] for name, _ in root.members(max_depth=None)} if hasattr(root, "members") else {"": []}
    for key in keys:
        home = os.path.dirname(key)
        while home and home not in homes:
            home = os.path.dirname(home)
        homes.get(home, []).append(key[len(home) :].lstrip("/"))
    for inner in sorted(homes):
        name = inner or os.path.basename(locations.identity(folder).partition("?")[0].rstrip("/")).removesuffix(".zarr")
        try:
            if hasattr(array := _open(folder, inner), "shape"):
                _add(file, name, Chunks(folder, inner, array), array, None if on_web else homes[inner], options)
        except Exception as error:  # One damaged array must not hide the others.
            file.fail(name, cause_of(error))


def _add(
    file: TensorFile, name: str, whole: Chunks, array: Any, keys: Sequence[str] | None, options: ReadOptions
) -> None:
    limits.check("the size of a chunk", math.prod(array.chunks) * array.dtype.itemsize, limits.CHUNK_BYTES)
    if keys is not None and all(whole.shape):
        whole.stored = _stored(keys, whole.shape, array.shards or array.chunks)
    dimensions = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    for leaf in records.leaves(array.dtype):
        full_name = ".".join((name, *leaf.path))
        if (dtype := records.number_type(leaf.raw, options)) is None:
            file.skip(full_name, records.what_it_is(leaf.raw))
            continue
        source = records.Field(whole, leaf, dtype)
        is_coordinate = list(dimensions or ()) == [name.rpartition("/")[2]]
        tensor = Tensor(full_name, dtype, source, "coordinate" if is_coordinate else role_of(full_name, source.shape))
        fill = np.zeros((), array.dtype) if array.fill_value is None else np.asarray(array.fill_value, array.dtype)
        fill = to_native(records.field_of(fill, leaf.path).reshape(-1)[:1].reshape(())).view(dtype.storage)
        tensor.nan_is_fill = bool(fill != fill)
        if whole.stored is not None:
            absent = (math.prod(whole.shape) - boxes.size_of(whole.stored)) * math.prod(leaf.shape)
            first = boxes.first_outside(whole.stored, whole.shape) + (0,) * len(leaf.shape)
            tensor.gaps = Gaps(absent, fill, first, are_values=True)
        file.tensors.append(tensor)


def _stored(keys: Sequence[str], shape: Shape, unit: Shape) -> list[Box] | None:
    """The boxes that have a file, or None if all do."""
    numbered = (re.findall(r"\d+", key) for key in keys if re.fullmatch(r"c|(c[./])?\d+([./]\d+)*", key))
    cells = sorted(
        {tuple(map(int, numbers))[: len(shape)] for numbers in numbered if len(numbers) == len(shape) or not shape}
    )
    whole = [tuple(slice(at * n, (at + 1) * n) for at, n in zip(cell, unit, strict=True)) for cell in cells]
    parts = [part for box in whole if (part := boxes.overlap(box, boxes.whole(shape))) is not None]
    return None if boxes.size_of(parts) == math.prod(shape) else parts
