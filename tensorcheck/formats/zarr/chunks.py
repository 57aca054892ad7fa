"""Opens Zarr arrays and reads their values, through the `zarr` package."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensorcheck.core import boxes, extras
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.locations import Url
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.formats.common.strided import checked_shape
from tensorcheck.storage.stores import kept_open


@kept_open
def open_node(folder: str, inner: str, *, consolidated: bool = False) -> Any:
    """A group or an array. Consolidated metadata may be stale, so it is used only if asked for."""
    zarr = extras.require("zarr", "zarr", "Zarr")
    address = folder.address if isinstance(folder, Url) else folder
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            node = None if consolidated else zarr.open_array(address, path=inner, mode="r")
        except (FileNotFoundError, zarr.errors.NodeTypeValidationError, zarr.errors.ContainsGroupError):
            node = None
        if node is None:
            return zarr.open_group(address, path=inner, mode="r", use_consolidated=None if consolidated else False)
        described = {key: value for key, value in node.metadata.to_dict().items() if key != "attributes"}
    if any(name.rpartition(".")[2] == "pickle" for name in _codec_names(described)):
        raise ReadError("its codec is pickle, which would run code from the file")
    return node


def _codec_names(metadata: Any) -> Iterator[str]:
    if isinstance(metadata, dict):
        yield from (str(metadata[key]) for key in ("id", "name") if key in metadata)
        metadata = list(metadata.values())
    for item in metadata if isinstance(metadata, list | tuple) else ():
        yield from _codec_names(item.get_config() if hasattr(item, "get_config") else item)


class Chunks(Source):
    def __init__(self, folder: str, inner: str, array: Any) -> None:
        self.folder, self.inner, self.shape = folder, inner, checked_shape(array.shape)
        self._chunk: Shape = tuple(array.chunks)
        self._tile = boxes.tile_of(self.shape, array.dtype.itemsize, array.chunks)
        self.stored: list[Box] | None = None  # Where only part of it is.

    @property
    def tile(self) -> Shape:
        return self._tile

    @property
    def grain(self) -> Shape:
        return self._chunk

    def blocks(self) -> Iterable[Box]:
        if self.stored is None:
            return super().blocks()
        return (box for part in self.stored for box in boxes.grid(part, self.tile))

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        def get() -> Array:
            return np.asarray(open_node(self.folder, self.inner)[box])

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
