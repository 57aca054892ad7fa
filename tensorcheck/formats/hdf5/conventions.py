"""What the libraries that write HDF5 mean by their attributes and names."""

from typing import Any

import h5py
import numpy as np

from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.tensor import Role

Attributes = dict[str, Any]

FILL_ATTRIBUTES = ("_FillValue", "missing_value")
_TELLING = {
    *FILL_ATTRIBUTES,
    *("scale_factor", "add_offset"),
    *("CLASS", "NAME", "_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates", "coordinates", "bounds"),
    *("MATLAB_class", "MATLAB_empty", "MATLAB_sparse", "MATLAB_object_decode"),
    *("dtype", "encoding-type", "pandas_type", "PSEUDOATOM", "value_type", "shape"),
}
_NETCDF_DEFAULT_FILL = {
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
}


def attributes_of(identifier: Any) -> Attributes:
    """The attributes that matter here, with text as str."""
    if not h5py.h5a.get_num_attrs(identifier):
        return {}
    stored = (h5py.Dataset if isinstance(identifier, h5py.h5d.DatasetID) else h5py.Group)(identifier).attrs
    found = {}
    for name in _TELLING.intersection(stored):
        try:
            value = stored[name]
        except (OSError, TypeError):
            continue
        found[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found


def text(attributes: Attributes, name: str) -> str:
    value = attributes.get(name)
    return value if isinstance(value, str) else ""


def is_netcdf(attributes: Attributes) -> bool:
    return not attributes.keys().isdisjoint(("_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates"))


def is_placeholder(attributes: Attributes, dataset: Any) -> bool:
    """Whether a dataset only looks like values: a bare netCDF dimension, or an empty MATLAB or pandas array."""
    return (
        text(attributes, "NAME").startswith("This is a netCDF dimension but not a netCDF variable")
        or bool(np.any(attributes.get("MATLAB_empty", 0)))
        or (
            "value_type" in attributes
            and "shape" in attributes
            and dataset.get_space().get_simple_extent_npoints() <= 1
        )
    )


def disguised_as(name: str, attributes: Attributes) -> str | None:
    """What a dataset of integers holds, if that is not numbers."""
    if "/_i_" in f"/{name}" and "CLASS" in attributes:
        return "PyTables' search index"
    if text(attributes, "MATLAB_class") == "char":
        return "text"
    if "PSEUDOATOM" in attributes or "MATLAB_object_decode" in attributes:
        return "objects"
    return "dates" if text(attributes, "value_type").startswith(("datetime", "timedelta")) else None


def declared_role(name: str, attributes: Attributes, group: Attributes) -> Role | None:
    last = name.rpartition("/")[2]
    if text(attributes, "CLASS") == "DIMENSION_SCALE":
        return "coordinate"
    structure = (
        (text(group, "encoding-type") in ("csr_matrix", "csc_matrix") and last != "data")
        or (text(group, "encoding-type") in ("categorical", "nullable-integer") and last != "values")
        or ("MATLAB_sparse" in group and last != "data")
        or ("pandas_type" in group and "values" not in last and not last.startswith("table"))
        or ("pandas_type" in group and last == "table.index")
    )
    return "index" if structure else None


def named_coordinates(name: str, attributes: Attributes) -> list[str]:
    """The auxiliary coordinates and cell bounds that a netCDF variable names."""
    folder = name.rpartition("/")[0]
    listed = f"{text(attributes, 'coordinates')} {text(attributes, 'bounds')}".split()
    return [f"{folder}/{other}".lstrip("/") for other in listed]


def fill_values(attributes: Attributes, dtype: DType, *, netcdf: bool) -> tuple[Array | None, bool]:
    """The finite values that mean "missing", and whether NaN is declared to mean that too."""
    declared = [np.asarray(attributes[name]).ravel() for name in FILL_ATTRIBUTES if name in attributes]
    values = [value.item() for array in declared if array.dtype.kind in "iuf" for value in array]
    if netcdf and "_FillValue" not in attributes and dtype.name in _NETCDF_DEFAULT_FILL:
        values.append(_NETCDF_DEFAULT_FILL[dtype.name])
    if not values or not dtype.in_numpy:
        return None, False
    held = [v for v in values if dtype.lowest <= v <= dtype.largest and (dtype.inexact or v == int(v))]
    return np.array(held, dtype.storage) if held else None, any(value != value for value in values)


def packing(attributes: Attributes) -> dict[str, float]:
    """The numbers with which netCDF's readers unpack the stored values."""
    found = {name: np.asarray(attributes[name]) for name in ("scale_factor", "add_offset") if name in attributes}
    return {name: float(value.item()) for name, value in found.items() if value.size == 1 and value.dtype.kind in "iuf"}
