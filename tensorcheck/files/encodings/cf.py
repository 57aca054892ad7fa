"""The CF conventions, as netCDF4 and xarray read them: fills, valid ranges, packing and coordinates."""

import math
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorcheck.core.clock import NOT_A_TIME, Clock
from tensorcheck.core.dtypes import DTYPES, Array
from tensorcheck.core.packing import Packing
from tensorcheck.core.tensor import Encoded, Gaps, Tensor, TensorFile
from tensorcheck.files.encodings.time_axes import TIME_LIKE_NAME, TimeAxes
from tensorcheck.files.formats.common import rules
from tensorcheck.files.formats.common.views import Mapped

_FLOAT_FILL = 9.969209968386869e36  # netCDF's default fill value for floats.
_NETCDF_DEFAULT_FILL = {
    "float32": _FLOAT_FILL,
    "float64": _FLOAT_FILL,
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
}
_ATTRIBUTES_THAT_NAME_COORDINATES = ("coordinates", "bounds", "climatology", "grid_mapping", "platform", "instrument")
# A scalar variable with one of these exists only to hold attributes.
_ATTRIBUTES_OF_CONTAINERS = ("grid_mapping_name", "cf_role", "geometry_type", "crs_wkt", "spatial_ref")


def decode(file: TensorFile, *, as_stored: bool) -> None:
    """Applies the conventions to each variable of a file, and reports attributes that readers cannot use."""
    by_name = {tensor.name: tensor for tensor in file.tensors}
    time_axes = TimeAxes(file)
    bounded = {str(each.attributes.get("bounds")): each.attributes for each in file.tensors if each.attributes}
    for tensor in file.tensors:
        for name in _coordinates_named_by(tensor, by_name):
            by_name[name].role = "coordinate"
    for position, tensor in enumerate(file.tensors):
        attributes = tensor.attributes
        if attributes is None or tensor.clock or not tensor.dtype.in_numpy or tensor.dtype.kind in ("bool", "complex"):
            continue
        time_axes.mark(tensor, [by_name[name] for name in _coordinates_named_by(tensor, by_name)])
        if not tensor.shape and (tensor.role == "coordinate" or attributes.keys() & _ATTRIBUTES_OF_CONTAINERS):
            tensor.role = "coordinate"  # Its one value need never be written.
            if tensor.gaps and np.isfinite(tensor.gaps.fill):
                tensor.gaps = tensor.gaps._replace(are_values=True)
        _mark_fills(tensor, attributes, netcdf=file.is_netcdf)
        _mark_dates(tensor, {**bounded.get(posixpath.basename(tensor.name), {}), **attributes})
        tensor.valid_range = _declared_range(tensor, attributes)
        factors = _scale_and_offset(attributes)
        _judge_attributes(file, tensor, attributes, factors)
        if not as_stored:
            file.tensors[position] = _decoded(tensor, attributes, factors)
        elif factors:
            tensor.encoding, tensor.clock = _describe_packing(factors), None
    _find_short_variables(file)


def _coordinates_named_by(tensor: Tensor, known: Mapping[str, Tensor]) -> Iterator[str]:
    """The variables that a tensor's attributes name as its coordinates, bounds or grid mapping.

    A name without a slash is looked up in the tensor's group, and then in each group above it.
    """
    listed = (tensor.attributes or {}).items()
    text = " ".join(
        value for key, value in listed if key in _ATTRIBUTES_THAT_NAME_COORDINATES and isinstance(value, str)
    )
    for word in text.replace(":", " ").split():
        groups = [posixpath.dirname(f"/{tensor.name}")]
        while "/" not in word and groups[-1] != "/":
            groups.append(posixpath.dirname(groups[-1]))
        paths = (posixpath.normpath(posixpath.join(group, word)).lstrip("/") for group in groups)
        if found := next((path for path in paths if path in known), None):
            yield found


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    """An attribute's numbers as a flat array, which is empty if the attribute is absent or is text."""
    values = np.asarray(attributes.get(name, ())).reshape(-1)
    return values if values.dtype.kind in "iuf" else np.empty(0)


def _number(attributes: Mapping[str, Any], name: str) -> Any:
    """An attribute as a NumPy scalar, or None unless it is exactly one number."""
    values = _numbers(attributes, name)
    return values[0] if values.size == 1 else None


def _scale_and_offset(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `scale_factor` and `add_offset` that are given as one number."""
    return {name: value for name in ("scale_factor", "add_offset") if (value := _number(attributes, name)) is not None}


def _declared_limits(attributes: Mapping[str, Any]) -> Any:
    """The lower and upper limit from `valid_range`, or else from `valid_min` and `valid_max`. Either may be None."""
    both = _numbers(attributes, "valid_range")
    return both if both.size == 2 else (_number(attributes, "valid_min"), _number(attributes, "valid_max"))


def _mark_fills(tensor: Tensor, attributes: Mapping[str, Any], *, netcdf: bool) -> None:
    """Sets the values that mean "missing" in a tensor: its declared fills, and netCDF's default where that applies."""
    dtype, default = tensor.dtype, _NETCDF_DEFAULT_FILL.get(tensor.dtype.name)
    declared = [value.item() for name in ("_FillValue", "missing_value") for value in _numbers(attributes, name)]
    tensor.declares_fill = bool(declared)
    tensor.nan_is_fill |= any(math.isnan(value) for value in declared)
    if _codes_type(tensor, attributes) != dtype.storage:  # With `_Unsigned`, a fill may be given as signed or unsigned.
        declared = [
            np.array(int(value) % (1 << dtype.bits), np.uint64).astype(dtype.storage).item()
            for value in declared
            if math.isfinite(value)
        ]
    elif netcdf and "_FillValue" not in attributes and default not in (None, *declared):
        tensor.default_fill = default
        declared.append(default)
    held = [
        value for value in declared if dtype.lowest <= value <= dtype.largest and (dtype.inexact or value == int(value))
    ]
    held += [] if tensor.missing is None else tensor.missing.tolist()
    tensor.missing = np.array(list(dict.fromkeys(held)), dtype.storage) if held else None


def _mark_dates(tensor: Tensor, attributes: Mapping[str, Any]) -> None:
    """Gives a variable of times its clock. xarray writes NaT as the lowest int64, or as NaN among floats."""
    units = str(attributes.get("units"))
    if " since " not in units and not str(attributes.get("dtype")).startswith("timedelta64"):
        return
    tensor.clock = Clock.of_cf(units, str(attributes.get("calendar", "standard")))
    is_axis = tensor.dimensions == (tensor.name,)
    is_data = tensor.dtype.inexact and tensor.role != "coordinate" and not TIME_LIKE_NAME.search(tensor.name)
    if tensor.dtype.name == "int64" or ((tensor.nan_is_fill or is_data) and not is_axis):
        marker = np.array([np.nan if tensor.dtype.inexact else NOT_A_TIME], tensor.dtype.storage)
        tensor.missing = marker if tensor.missing is None else np.append(tensor.missing, marker)


def _codes_type(tensor: Tensor, attributes: Mapping[str, Any]) -> np.dtype[Any]:
    """The type of the stored codes, once `_Unsigned` is applied."""
    stored = tensor.dtype.storage
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    return np.dtype(f"{kind}{stored.itemsize}") if kind and stored.kind in "iu" else stored


def _limit_as_code(limit: Any, tensor: Tensor, codes: np.dtype[Any], is_packed: bool) -> Any:
    """A limit of the valid range as a stored code, or None if it is to be ignored.

    netCDF4 ignores a limit that is not exactly a code. We also ignore a float limit on packed integers: it is usually
    a physical value, and would mask the data.
    """
    if limit is None or (is_packed and codes.kind != "f" and limit.dtype.kind == "f"):
        return None
    with np.errstate(all="ignore"):
        stored = limit.astype(tensor.dtype.storage)
    return stored.view(codes) if np.isfinite(limit) and limit in (stored, stored.view(codes)) else None


def _declared_range(tensor: Tensor, attributes: Mapping[str, Any]) -> tuple[float, float] | None:
    """A float variable's valid range, even if netCDF4 would ignore it.

    None for integers, whose outliers may be flags.
    """
    low, high = _declared_limits(attributes)
    if tensor.dtype.kind != "float" or (low is None and high is None):
        return None
    with np.errstate(over="ignore"):
        limits = np.array([-np.inf if low is None else low, np.inf if high is None else high], tensor.dtype.storage)
    return (float(limits[0]), float(limits[1])) if limits[0] <= limits[1] and np.isfinite(limits).any() else None


def _describe_packing(factors: Mapping[str, Any]) -> str:
    return "packed, with " + " and ".join(f"{name} {float(value):.9g}" for name, value in factors.items())


def _judge_attributes(
    file: TensorFile, tensor: Tensor, attributes: Mapping[str, Any], factors: Mapping[str, Any]
) -> None:
    """Reports the attributes that readers reject, or understand differently from how they were meant."""
    if not all(map(math.isfinite, factors.values())):
        file.report(rules.NONFINITE, tensor.name, f"it is {_describe_packing(factors)}, so readers get NaN or Inf")
    if not (tensor.dimensions or file.is_netcdf):  # In a plain HDF5 file, these attributes may mean anything.
        return
    for name in ("scale_factor", "add_offset"):
        if name in attributes and name not in factors:
            file.report(rules.ATTRIBUTES, tensor.name, f"its {name} is not one number, so readers cannot unpack it")
    limits = _numbers(attributes, "valid_range")
    if limits.dtype == tensor.dtype.storage:
        limits = limits.view(_codes_type(tensor, attributes))
    if limits.size == 2 and limits[0] > limits[1]:
        file.report(rules.OTHER_ATTRIBUTES, tensor.name, "its valid_range is reversed, so netCDF4 masks every value")
    with np.errstate(all="ignore"):
        markers = _numbers(attributes, "missing_value")
        is_rounded = not np.array_equal(markers.astype(tensor.dtype.storage), markers, equal_nan=True)
    if is_rounded and tensor.dtype.inexact and "_FillValue" not in attributes:
        file.notes.append(
            f"{file.path}: the missing_value of {tensor.name} is not exactly a {tensor.dtype}. tensorcheck counts the "
            "nearest value as missing, but netCDF4 and xarray read it as data"
        )


def _decoded_gaps(gaps: Gaps, packing: Packing) -> Gaps:
    """The gaps with their fill unpacked.

    Zarr's default fill is code 0, which unpacks to `add_offset`. A whole chunk of that value is hardly a measurement,
    so such gaps may be unwritten.
    """
    fill = packing.unpack(gaps.fill)
    if gaps.are_values and packing.offset and fill == packing.offset:
        return gaps._replace(fill=fill, are_values=False, may_be_values=True)
    return gaps._replace(fill=fill)


def _decoded(tensor: Tensor, attributes: Mapping[str, Any], factors: Mapping[str, Any]) -> Tensor:
    """The tensor as netCDF4 reads it: unpacked, and with the values outside its valid range missing."""
    codes, scale, offset = _codes_type(tensor, attributes), factors.get("scale_factor", 1), factors.get("add_offset", 0)
    is_packed = bool(factors) and not (codes.kind == "f" and (scale, offset) == (1, 0))
    low, high = (_limit_as_code(limit, tensor, codes, is_packed) for limit in _declared_limits(attributes))
    if low is not None and high is not None and low > high:
        low = high = None
    if not is_packed and codes == tensor.dtype.storage and low is None and high is None:
        return tensor
    fills = np.empty(0, codes) if tensor.missing is None else tensor.missing.view(codes)
    if is_packed:
        physical = _unpacked_type(codes, factors)
        gap = np.array([_FLOAT_FILL], physical)
        packing = Packing(codes, fills, low, high, physical.type(scale), physical.type(offset), gap)
        return _unpacked(tensor, packing, _describe_packing(factors))
    dtype = DTYPES[codes.name]
    invalid_code = dtype.lowest if low is not None and low > dtype.lowest else dtype.largest
    gap = fills[:1] if fills.size else np.array([invalid_code], codes)
    label = "with a valid range" if codes == tensor.dtype.storage else f"{tensor.dtype} that stands for {dtype}"
    return _unpacked(tensor, Packing(codes, fills, low, high, None, None, gap), label)


def _unpacked_type(codes: np.dtype[Any], factors: Mapping[str, Any]) -> np.dtype[Any]:
    """The narrowest float type, from float32 up, that holds the codes, the scale and the offset."""
    as_floats = (value if value.dtype.kind == "f" else np.float64(value) for value in factors.values())
    return np.result_type(codes, np.float32, *as_floats)


def _unpacked(tensor: Tensor, packing: Packing, label: str) -> Tensor:
    codes, low, high = DTYPES[packing.codes.name], packing.low, packing.high
    has_invalid_codes = (low is not None and low > codes.lowest) or (high is not None and high < codes.largest)
    return replace(
        tensor,
        dtype=DTYPES[packing.gap.dtype.name],
        source=Mapped(tensor.source, packing.unpack),
        missing=packing.gap if packing.fills.size or has_invalid_codes else None,
        gaps=tensor.gaps and _decoded_gaps(tensor.gaps, packing),
        encoded=Encoded(tensor, tensor.name, label, packing=packing),
    )


def _find_short_variables(file: TensorFile) -> None:
    """Reports variables that are shorter than their time dimension, as a writer that died leaves them."""
    if file.format == "hdf5" and not file.is_netcdf:  # In plain HDF5, a dimension scale may have any length.
        return
    axes = [
        (tensor, tensor.dimensions[tensor.time_axis], tensor.shape[tensor.time_axis])
        for tensor in file.tensors
        if tensor.time_axis is not None and len(tensor.dimensions) == len(tensor.shape)
    ]
    lengths: dict[str, int] = {}
    for _, dimension, steps in axes:
        lengths[dimension] = max(lengths.get(dimension, 0), steps)
    for tensor, dimension, steps in axes:
        if steps < lengths[dimension]:
            whole = f"{lengths[dimension]:,} steps of {posixpath.basename(dimension)}"
            rule = rules.STOPS_EARLY if tensor.has_true_time_axis or not tensor.declares_fill else rules.MISSING_TAIL
            file.report(rule, tensor.name, f"it stops after {steps:,} of the {whole}")
