"""The attributes and names to which netCDF, MATLAB, pandas, PyTables and AnnData give a meaning."""

import re
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from tensorcheck.core.packing import ENCODING_ATTRIBUTES
from tensorcheck.core.tensor import Labels, Role

Attributes = dict[str, Any]

FILLS = ("_FillValue", "missing_value")
_MEANINGFUL = {
    *ENCODING_ATTRIBUTES,
    *("climatology", "grid_mapping", "grid_mapping_name", "cf_role", "geometry_type", "crs_wkt", "spatial_ref"),
    *("units", "calendar", "DIMENSION_LIST", "DIMENSION_LABELS"),
    *("CLASS", "NAME", "_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates", "coordinates", "bounds"),
    *("platform", "instrument", "featureType", "axis", "standard_name"),
    *("MATLAB_class", "MATLAB_empty", "MATLAB_sparse", "MATLAB_object_decode"),
    *("dtype", "encoding-type", "pandas_type", "PSEUDOATOM", "value_type", "shape"),
}


def attributes_of(identifier: Any, *, everything: bool = False) -> Attributes:
    """Returns the meaningful attributes of a dataset or group, or else all of them, with text as str."""
    if not h5py.h5a.get_num_attrs(identifier):
        return {}
    stored = (h5py.Dataset if isinstance(identifier, h5py.h5d.DatasetID) else h5py.Group)(identifier).attrs
    found = {}
    for name in stored:
        if name in _MEANINGFUL or (everything and isinstance(name, str)):
            with suppress(OSError, TypeError):  # h5py cannot read every type of attribute.
                found[name] = _decoded(stored[name])
    return found


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def text(attributes: Attributes, name: str) -> str:
    value = attributes.get(name)
    return value if isinstance(value, str) else ""


def is_netcdf(attributes: Attributes) -> bool:
    return not attributes.keys().isdisjoint(("_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates"))


def is_placeholder(attributes: Attributes, dataset: Any) -> bool:
    """Whether a dataset only looks like values: a bare netCDF dimension, or an empty MATLAB or pandas array."""
    is_dimension = text(attributes, "NAME").startswith("This is a netCDF dimension but not a netCDF variable")
    is_pandas = "value_type" in attributes and "shape" in attributes
    is_empty_pandas = is_pandas and dataset.get_space().get_simple_extent_npoints() <= 1
    return is_dimension or bool(np.any(attributes.get("MATLAB_empty", 0))) or is_empty_pandas


def non_numeric_content(name: str, attributes: Attributes) -> str | None:
    """Returns what a dataset of integers really holds, such as text, or None if it holds numbers."""
    if "/_i_" in f"/{name}" and "CLASS" in attributes:
        return "PyTables' search index"
    if text(attributes, "MATLAB_class") == "char":
        return "text"
    return "objects" if "PSEUDOATOM" in attributes or "MATLAB_object_decode" in attributes else None


def type_of_dates(attributes: Attributes) -> np.dtype[Any] | None:
    """Returns what the integers of a dataset from pandas stand for, if they are dates or time spans."""
    found = re.match(r"(datetime64|timedelta64)(?:\[([mun]?s))?", text(attributes, "value_type"))
    return np.dtype(f"{found[1]}[{found[2] or 'ns'}]") if found else None


def axis_labels(attributes: Attributes) -> tuple[str, ...]:
    labels = attributes.get("DIMENSION_LABELS")
    return () if labels is None else tuple(str(_decoded(each)) for each in np.ravel(labels).tolist())


def declared_role(name: str, attributes: Attributes, group: Attributes) -> Role | None:
    """Returns the role that the attributes of a dataset or its `group` give it, or None."""
    last = name.rpartition("/")[2]
    if text(attributes, "CLASS") == "DIMENSION_SCALE":
        return "coordinate"
    is_structure = (
        (text(group, "encoding-type") in ("csr_matrix", "csc_matrix") and last != "data")
        or (text(group, "encoding-type") in ("categorical", "nullable-integer") and last != "values")
        or ("MATLAB_sparse" in group and last != "data")
        or ("pandas_type" in group and "values" not in last and not last.startswith("table"))
        or ("pandas_type" in group and last == "table.index")
    )
    return "index" if is_structure else None


def dimension_addresses(dataset: Any, attributes: Attributes) -> list[int]:
    """Returns the addresses of a dataset's dimension scales, or [] unless every axis has one.

    A scale counts as its own dimension.
    """
    if text(attributes, "CLASS") == "DIMENSION_SCALE" and dataset.rank == 1:
        return [h5py.h5o.get_info(dataset).addr]
    try:
        scales = [h5py.h5r.dereference(listed[0], dataset) for listed in attributes.get("DIMENSION_LIST", ())]
        return [h5py.h5o.get_info(scale).addr for scale in scales]
    except (IndexError, KeyError, TypeError, ValueError, OSError):
        return []


def labels_of(identifier: Any, dimensions: tuple[str, ...]) -> Labels:
    """Returns the units, dimensions and attributes of a dataset or group, without netCDF's own bookkeeping.

    `dimensions` has the names of its dimension scales. Without any, the labels of its axes are used.
    """
    attributes = attributes_of(identifier, everything=True)
    numbers = {
        name: np.ravel(value)
        for name, value in attributes.items()
        if np.asarray(value).dtype.kind in "biufc" and not name.startswith(("_Netcdf4", "_nc3"))
    }
    texts = {
        name: value
        for name, value in attributes.items()
        if isinstance(value, str) and name not in ("CLASS", "NAME", "_NCProperties")
    }
    return Labels(
        texts.get("units") or None, dimensions or axis_labels(attributes), numbers, texts.get("calendar") or None, texts
    )
