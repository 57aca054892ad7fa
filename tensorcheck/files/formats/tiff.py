"""TIFF and GeoTIFF, through tifffile. Each series of images is a tensor."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any

import numpy as np

from tensorcheck.core import boxes, extras, limits
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, from_numpy
from tensorcheck.core.errors import ReadError, UnknownFormat
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import check_fits, checked_shape, isolate_failure
from tensorcheck.files.formats.common.chunked import COrderSource
from tensorcheck.files.formats.common.strided import Strided
from tensorcheck.files.formats.common.views import in_shape
from tensorcheck.files.storage import Region
from tensorcheck.files.storage.opened import kept_open

_GDAL_NODATA, _LERC = 42113, 34887
_SMALLEST_PAGE_BYTES = 6  # The count of its tags, and the offset of the next page.


class _Complaints(logging.Handler):
    """tifffile only logs a broken chain of pages, and goes on with those that it has found."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.errors, self._thread = list[str](), threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.ERROR or "offset" in record.getMessage()
        if is_error and record.thread == self._thread:
            self.errors.append(record.getMessage().rpartition("> ")[2])


@contextmanager
def _raising_what_is_logged() -> Iterator[None]:
    logger, complaints = logging.getLogger("tifffile"), _Complaints()
    logger.addHandler(complaints)
    try:
        yield
    finally:
        logger.removeHandler(complaints)
    if complaints.errors:
        raise ReadError(f"truncated or corrupt TIFF file: {complaints.errors[0]}")


@kept_open
def _all_series(region: Region) -> list[Any]:
    tifffile = extras.require("tifffile", "tiff", "TIFF", UnknownFormat)
    with _raising_what_is_logged():
        # An OME file may name other files. Each is checked on its own.
        tiff = tifffile.TiffFile(region.stream(), name="image.tif", size=region.size, _multifile=False)
        with suppress(IndexError):  # tifffile would follow a chain of pages that leads in a circle for ever.
            tiff.pages[min(region.size // _SMALLEST_PAGE_BYTES, limits.TENSORS)]
            raise ReadError(f"corrupt TIFF file: its pages lead in a circle, or are over {limits.TENSORS:,}")
        return list(tiff.series)


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    all_series = _all_series(region)
    if not all_series:
        raise ReadError("truncated or corrupt TIFF file: it has no image")
    file.is_picture = not any(each.dtype.kind in "fc" or each.keyframe.is_geotiff for each in all_series)
    for number, series in enumerate(all_series):
        name = f"{file.stem}.{number}" if number else file.stem
        with isolate_failure(file, name):
            if not (dtype := from_numpy(series.dtype)):
                raise ReadError(f"the type {series.dtype} is not supported")
            tensor = Tensor(name, dtype, _source_of(region, number))
            if (no_data := _no_data(series.keyframe)) is not None:
                tensor.attributes = {"_FillValue": no_data}
            file.tensors.append(tensor)


def _no_data(page: Any) -> float | None:
    """GDAL writes it as text, and some programs round the lowest float32 to a few digits."""
    with suppress(ValueError):
        value = float(str(page.tags.valueof(_GDAL_NODATA)).strip("\0 "))
        if page.dtype.kind == "f" and math.isclose(abs(value), float(np.finfo(page.dtype).max), rel_tol=1e-5):
            return math.copysign(float(np.finfo(page.dtype).max), value)
        return value
    return None


def _decoded(page: Any, data: bytes, index: int) -> Array:
    """One strip or tile. LERC stores NaN in a mask, which tifffile ignores, and so reads as zeros."""
    values: Array = page.decode(data, index, jpegtables=page.jpegtables)[0]
    if page.compression == _LERC and values.dtype.kind == "f":
        _, is_valid = extras.require("imagecodecs", "tiff", "LERC", UnknownFormat).lerc_decode(data, masks=True)
        if is_valid is not None:
            by_sample = is_valid.reshape(-1, *values.shape[:-1])
            values = np.where(np.moveaxis(by_sample, 0, -1), values, values.dtype.type(np.nan))
    return values


def _source_of(region: Region, number: int) -> Source:
    series = _all_series(region)[number]
    shape = checked_shape(tuple(map(int, series.shape)))
    if (offset := series.dataoffset) is not None:
        check_fits("the image", offset + series.nbytes, region.size)
        return Strided(region.store, region.start + offset, shape, series.dtype.newbyteorder(series.parent.byteorder))
    source = _Segments(region, number)
    if math.prod(source.shape) != math.prod(shape):
        raise ReadError("truncated or corrupt: its pages do not make up the shape that it declares")
    return in_shape(source, shape)


class _Segments(COrderSource):
    """Pages that are stored in strips or tiles, each of which is decoded on its own."""

    def __init__(self, region: Region, number: int) -> None:
        series = _all_series(region)[number]
        first, pages = series.keyframe, list(series.pages)
        if None in pages:
            raise ReadError("some of its pages are missing")
        self.region, self.number, self.raw = region, number, series.dtype
        self.places = [list(zip(page.dataoffsets, page.databytecounts, strict=True)) for page in pages]
        check_fits("the image", max((sum(place) for page in self.places for place in page), default=0), region.size)
        # Every page has these axes: separate samples, depth, rows, columns, and samples that lie side by side.
        self.full_shape = (len(pages), *first.shaped)
        tile = first.tiledepth, first.tilelength, first.tilewidth
        self.segment = (
            1,
            1,
            *(tile if first.is_tiled else (1, first.rowsperstrip, first.imagewidth)),
            first.shaped[-1],
        )
        limits.check("the size of a strip or tile", math.prod(self.segment) * self.raw.itemsize, limits.CHUNK_BYTES)
        self.axes = [axis for axis, length in enumerate(self.full_shape) if length > 1]
        self.shape, self.chunk = (tuple(each[axis] for axis in self.axes) for each in (self.full_shape, self.segment))

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        page = _all_series(self.region)[self.number].keyframe
        sides = dict(zip(self.axes, box, strict=True))
        full_box = tuple(sides.get(axis, slice(0, 1)) for axis in range(len(self.full_shape)))
        # A sparse file leaves out the tiles that have no data.
        out = np.full(boxes.shape_of(full_box), (self.raw.kind == "f" and _no_data(page)) or page.nodata, self.raw)
        counts = boxes.cells_per_axis(self.full_shape[1:], self.segment[1:])
        ranges = (
            range(side.start // step, -(-side.stop // step)) for side, step in zip(full_box, self.segment, strict=True)
        )
        for cell in product(*ranges):
            index = int(np.ravel_multi_index(cell[1:], counts))
            offset, size = self.places[cell[0]][index]
            if offset and size:
                values = _decoded(page, self.region.read(offset, size), index)[None, None]
                own = tuple(
                    slice(at * step, at * step + length)
                    for at, step, length in zip(cell, self.segment, values.shape, strict=True)
                )
                if shared := boxes.overlap(own, full_box):
                    out[boxes.within(shared, full_box)] = values[boxes.within(shared, own)]
        return out.reshape(boxes.shape_of(box))
