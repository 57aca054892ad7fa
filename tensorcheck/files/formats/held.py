"""Arrays of open datasets and of Dask, which are read block by block and keep the attributes of their files."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tensorcheck.arrays.frameworks.arrays import comes_from, is_masked
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.packing import PACKING_ATTRIBUTES, RANGE_ATTRIBUTES
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import Labels, Tensor
from tensorcheck.files.formats.common.chunked import COrderSource
from tensorcheck.files.formats.common.in_memory import rare_value

_NETCDF_LOCK = threading.Lock()  # The C library may be used by one thread at a time.


def is_held(value: Any) -> bool:
    """Whether it is a variable of netCDF4, h5py, Zarr or xarray, or a Dask array, with a type of NumPy's own."""
    is_array = comes_from(value, "netCDF4", "h5py", "zarr", "xarray", "dask") and hasattr(value, "ndim")
    has_plain_type = is_array and isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind != "O"
    is_ragged = comes_from(value, "netCDF4") and type(getattr(value, "datatype", None)).__name__ == "VLType"
    return has_plain_type and not is_ragged and value.shape is not None and not hasattr(value, "divisions")


def has_masked_chunks(value: Any) -> bool:
    return comes_from(value, "dask") and is_masked(getattr(value, "_meta", None))


class Held(COrderSource):
    def __init__(self, value: Any, dtype: DType | None = None) -> None:
        """Masked values become `marker`. For those, `dtype` must be a float type of 32 bits or more."""
        if comes_from(value, "dask") and any(length != length for length in value.shape):
            value = value.copy().compute_chunk_sizes()
        self.value, self.shape, self.raw = getattr(value, "variable", value), tuple(value.shape), value.dtype
        self.chunk = _chunk_shape(value)
        self.marker = rare_value(dtype) if dtype and has_masked_chunks(value) else None

    def read(self, box: Box, fetcher: Fetcher) -> Array:
        values = _stored_values(self.value, box) if comes_from(self.value, "netCDF4") else self.value[box]
        if self.marker is not None:
            values = np.ma.filled(values.compute().astype(self.marker.dtype), self.marker[0])
        return np.asarray(values)


def _stored_values(variable: Any, box: Box) -> Any:
    with _NETCDF_LOCK:
        masks, scales = variable.mask, variable.scale
        variable.set_auto_maskandscale(False)
        try:
            return variable[box or ...]
        finally:
            variable.set_auto_mask(masks)
            variable.set_auto_scale(scales)


def _chunk_shape(value: Any) -> Shape | None:
    chunks = value.chunking() if comes_from(value, "netCDF4") else value.chunks
    if chunks is None and comes_from(value, "xarray"):
        chunks = value.encoding.get("chunksizes") or value.encoding.get("chunks")
    if not isinstance(chunks, list | tuple) or len(chunks) != value.ndim:
        return None
    return tuple(max(each, default=1) if isinstance(each, tuple) else each for each in chunks)


def attributes_of(value: Any) -> dict[str, Any]:
    """Of a variable or a group."""
    if comes_from(value, "netCDF4"):
        return {key: value.getncattr(key) for key in value.ncattrs()}
    if comes_from(value, "h5py"):
        from tensorcheck.files.formats.hdf5 import conventions

        return conventions.attributes_of(value["/"].id if hasattr(value, "filename") else value.id, everything=True)
    return dict(value.attrs) if comes_from(value, "zarr", "xarray") else {}


def dimensions_of(value: Any) -> tuple[str, ...]:
    if comes_from(value, "h5py"):
        scales = (each[0].name.rpartition("/")[2] if len(each) else each.label for each in value.dims)
        return (value.name.rpartition("/")[2],) if value.is_scale and value.ndim == 1 else tuple(scales)
    if comes_from(value, "zarr"):
        names = value.attrs.get("_ARRAY_DIMENSIONS") or getattr(value.metadata, "dimension_names", None)
        return tuple(name or "" for name in names or ())
    return tuple(map(str, getattr(value, "dimensions", getattr(value, "dims", ()))))


def is_netcdf(value: Any) -> bool:
    if comes_from(value, "h5py"):
        return "_NCProperties" in value.file.attrs
    return comes_from(value, "netCDF4")


def apply_conventions(tensor: Tensor, value: Any, group: str) -> None:
    """Gives a tensor the attributes and dimensions that it has in its file, or would have if it were saved."""
    if comes_from(value, "dask"):
        return
    if comes_from(value, "zarr"):
        from tensorcheck.files.formats.zarr import arrays

        arrays.apply_conventions(tensor, value.basename, value, is_field=False)
        with suppress(TypeError):
            tensor.nan_is_fill = bool(np.isnan(value.fill_value))
    else:
        tensor.attributes = _as_saved(value) if comes_from(value, "xarray") else attributes_of(value)
    names = dimensions_of(value)
    tensor.dimensions = tuple(f"{group}/{name}".lstrip("/") if name else "" for name in names) if any(names) else ()
    if tensor.dimensions == (tensor.name.replace(".", "/"),) and not tensor.clock:
        tensor.role = "coordinate"
    encoding = value.encoding if comes_from(value, "xarray") else {}
    fills = (encoding.get(key) for key in ("_FillValue", "missing_value"))
    if tensor.dtype.kind == "float" and any(fill is not None and np.all(fill == fill) for fill in fills):
        tensor.missing = np.array([np.nan], tensor.dtype.storage)  # xarray has put NaN in the place of a number.


def _as_saved(variable: Any) -> dict[str, Any]:
    """xarray declares NaN as the fill of floats. A range in packed units does not apply to unpacked values."""
    attributes, encoding = dict(variable.attrs), variable.encoding
    if encoding.keys() & PACKING_ATTRIBUTES:
        attributes = {key: each for key, each in attributes.items() if key not in RANGE_ATTRIBUTES}
    if variable.dtype.kind == "f" and encoding.get("_FillValue", np.nan) is not None:
        attributes.setdefault("_FillValue", np.nan)
    return attributes


def labels_of(value: Any) -> Labels:
    attributes: Mapping[str, Any] = attributes_of(value)
    texts = {key: each for key, each in attributes.items() if isinstance(each, str)}
    numbers = {key: np.ravel(each) for key, each in attributes.items() if isinstance(each, int | float | np.number)}
    return Labels(texts.get("units") or None, dimensions_of(value), numbers, texts.get("calendar") or None, texts)
