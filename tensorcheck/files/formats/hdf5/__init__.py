"""HDF5, and the formats that are built on it: Keras, netCDF-4, MATLAB 7.3, pandas and AnnData.

This module describes a file's datasets as tensors.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import h5py
import numpy as np

from tensorcheck.core import limits
from tensorcheck.core.dtypes import DTYPES, DType
from tensorcheck.core.errors import ReadError
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.tensor import Gaps, Labels, ReadOptions, Tensor, TensorFile
from tensorcheck.files.formats.common import isolate_failure, records
from tensorcheck.files.formats.common.chunked import box_at, unwritten_values
from tensorcheck.files.formats.common.roles import role_of
from tensorcheck.files.formats.hdf5 import conventions, handles, matlab, storage
from tensorcheck.files.formats.hdf5.conventions import Attributes
from tensorcheck.files.formats.hdf5.sources import Ragged
from tensorcheck.files.formats.hdf5.walk import FoundDataset, Identity, Place, Walk
from tensorcheck.files.storage import Region

# HDF5 2's small floats, by their bits of exponent and mantissa. h5py would convert or refuse them.
_SMALL_FLOATS = {(8, 7): DTYPES["bfloat16"], (4, 3): DTYPES["float8_e4m3fn"], (5, 2): DTYPES["float8_e5m2"]}


class Origin(NamedTuple):
    """What the writer needs to know about a tensor."""

    place: Place
    leaf: records.Leaf
    is_indirect: bool  # Whether the values are stored in another file or dataset.
    lacks_h5py_type: bool


class FileOrigin(NamedTuple):
    """What the writer needs to know about a file."""

    region: Region
    is_netcdf: bool
    referenced: dict[str, str]  # The path of each file that this one refers to, by the name in the reference.


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    reader = _Reader(file, region, options)
    file.origin = FileOrigin(region, reader.root_is_netcdf, reader.walk.referenced_files)
    for found in reader.walk.datasets():
        with isolate_failure(file, found.name, Exception):
            reader.add(found)
        limits.check("the number of tensors", len(file.tensors), limits.TENSORS)
    for tensor, scales in reader.dimension_scales.items():
        tensor.dimensions = tuple(reader.names.get(scale, "") for scale in scales)
    dimensions = {tensor.name: tensor.dimensions for tensor in reader.dimension_scales}
    file.labels = partial(_labels, reader.places | reader.walk.groups, dimensions)


def _labels(places: Mapping[str, Place], dimensions: Mapping[str, tuple[str, ...]]) -> dict[str, Labels]:
    return {
        name: conventions.labels_of(h5py.h5o.open(place.root, place.path), dimensions.get(name, ()))
        for name, place in places.items()
    }


class _Reader:
    def __init__(self, file: TensorFile, region: Region, options: ReadOptions) -> None:
        self.file, self.options, self.walk = file, options, Walk(file, region, options)
        root = handles.open_file(region)
        attributes = conventions.attributes_of(root["/"].id)
        file.is_netcdf = self.root_is_netcdf = conventions.is_netcdf(attributes)
        file.feature_type = str(attributes.get("featureType", ""))
        self.matlab_names = matlab.names_by_address(root) if region.read(0, 6) == b"MATLAB" else {}
        self.names: dict[Identity, str] = {}  # Each dataset's first name.
        self.places: dict[str, Place] = {}
        self.dimension_scales: dict[Tensor, list[Identity]] = {}

    def add(self, found: FoundDataset) -> None:
        """Adds a dataset's tensors to the file, or records why it has none."""
        region, address = found.identity
        matlab_name = self.matlab_names.get(address) if region == self.walk.region else None
        if matlab_name and matlab_name.dotted != found.name:
            found = found._replace(name=matlab_name.dotted, aliases=(found.name, matlab_name.slashed))
        self.names.setdefault(found.identity, found.name)
        self.places[found.name] = found.place
        dataset = h5py.h5d.open(found.place.root, found.place.path)
        attributes, creation = conventions.attributes_of(dataset), dataset.get_create_plist()
        # Asking for a virtual dataset's shape would make HDF5 open all its sources.
        is_virtual = creation.get_layout() == h5py.h5d.VIRTUAL
        has_space = is_virtual or dataset.shape is not None
        if not is_virtual and conventions.is_placeholder(attributes, dataset):
            self.file.skip(found.name)
        elif reason := conventions.non_numeric_content(found.name, attributes) if has_space else "no dataspace":
            self.file.skip(found.name, reason)
        elif conventions.type_of_dates(attributes) and not self.options.reads_dates:
            self.file.skip(found.name, "dates")
        else:
            self.file.is_netcdf |= conventions.is_netcdf(attributes)
            self._add_tensors(found, dataset, creation, attributes)

    def _add_tensors(self, found: FoundDataset, dataset: Any, creation: Any, attributes: Attributes) -> None:
        raw, non_numpy_dtype, lacks_h5py_type = _element_type(dataset, attributes, self.options)
        leaves = self._numeric_leaves(found.name, raw, non_numpy_dtype)
        if not leaves:
            return
        whole, written = storage.locate(self.walk, found.place, raw, verbatim=bool(non_numpy_dtype or lacks_h5py_type))
        is_virtual = creation.get_layout() == h5py.h5d.VIRTUAL
        is_indirect = is_virtual or creation.get_external_count() > 0 or found.place.region != self.walk.region
        for name, leaf, row_leaf, dtype in leaves:
            source: Source = whole
            if row_leaf:
                source = Ragged(whole, leaf, row_leaf, dtype)
            elif raw.names or raw.subdtype or raw.kind in "Mm":
                source = records.Field(whole, leaf, dtype)
            tensor = Tensor(name, dtype, source, tie=(found.identity, leaf.path, row_leaf and row_leaf.path))
            tensor.origin, tensor.aliases = Origin(found.place, leaf, is_indirect, lacks_h5py_type), found.aliases
            self._apply_conventions(tensor, found, attributes, is_field=source is not whole)
            self._record_dimensions(tensor, dataset, attributes, is_virtual=is_virtual)
            if isinstance(source, Ragged):
                tensor.row_lengths = source.row_lengths
            if written is not None and not row_leaf and tensor.size:
                count, first = unwritten_values(written, whole.shape, leaf.shape)
                tensor.gaps = Gaps(count, source.read(box_at(first, (1,) * len(first)), Fetcher()).reshape(()), first)
            elif raw.kind == "f" and not (self.file.is_netcdf or attributes.keys() & conventions.FILLS):
                tensor.initial_fill = _initial_fill(creation, raw)
            self.file.tensors.append(records.with_dates(tensor, conventions.type_of_dates(attributes) or leaf.raw))

    def _apply_conventions(
        self, tensor: Tensor, found: FoundDataset, attributes: Attributes, *, is_field: bool
    ) -> None:
        """Sets a tensor's role, and gives it the attributes that say how to decode it."""
        is_enum = tensor.dtype.kind != "bool" and h5py.check_enum_dtype(tensor.origin.leaf.raw)
        declared = "index" if is_enum else conventions.declared_role(tensor.name, attributes, found.group_attributes)
        tensor.role = declared or role_of(tensor.name, tensor.shape, tensor.dtype)
        if attributes or self.root_is_netcdf:
            # netCDF's readers do not unpack a record's fields. References could not be sent to a cluster's worker.
            keys = attributes.keys() & conventions.FILLS if is_field else attributes.keys()
            tensor.attributes = {key: attributes[key] for key in keys if np.asarray(attributes[key]).dtype != object}

    def _record_dimensions(self, tensor: Tensor, dataset: Any, attributes: Attributes, *, is_virtual: bool) -> None:
        """Records a tensor's dimension scales, whose names are known only after the walk, and its unlimited axis."""
        if addresses := conventions.dimension_addresses(dataset, attributes):
            self.dimension_scales[tensor] = [(tensor.origin.place.region, address) for address in addresses]
            max_shape = () if is_virtual else dataset.get_space().get_simple_extent_dims(True)
            if h5py.h5s.UNLIMITED in max_shape:
                tensor.time_axis = max_shape.index(h5py.h5s.UNLIMITED)
        else:
            tensor.dimensions = conventions.axis_labels(attributes)

    def _numeric_leaves(
        self, name: str, raw: np.dtype[Any], non_numpy_dtype: DType | None
    ) -> list[tuple[str, records.Leaf, records.Leaf | None, DType]]:
        """Returns each numeric leaf's name, its place in a record and in a variable-length row, and its dtype."""
        numeric = []
        for leaf in records.leaves(raw, pairs=True):
            row = h5py.check_vlen_dtype(leaf.raw)
            for row_leaf in records.leaves(row) if isinstance(row, np.dtype) else [None]:
                full_name = ".".join((name, *leaf.path, *(row_leaf.path if row_leaf else ())))
                element = (row_leaf or leaf).raw
                if dtype := non_numpy_dtype or records.number_type(element, self.options):
                    numeric.append((full_name, leaf, row_leaf, dtype))
                elif isinstance(h5py.check_vlen_dtype(element), np.dtype):
                    self.file.fail(full_name, "variable-length rows of variable-length rows are not read")
                else:
                    self.file.skip(full_name, _describe_non_numeric(element))
        return numeric


def _describe_non_numeric(raw: np.dtype[Any]) -> str:
    if h5py.check_string_dtype(raw):
        return "text"
    if raw.metadata and "holds" in raw.metadata:
        return str(raw.metadata["holds"])
    return "references" if h5py.check_ref_dtype(raw) else records.describe_non_numeric(raw)


def _element_type(
    dataset: Any, attributes: conventions.Attributes, options: ReadOptions
) -> tuple[np.dtype[Any], DType | None, bool]:
    """Returns how to read a dataset's elements.

    That is the NumPy type to read, the real dtype if NumPy can only hold its bits, and whether h5py has no type for it.
    """
    stored = dataset.get_type()
    if stored.get_class() == h5py.h5t.FLOAT:
        _, _, exponent, _, mantissa = stored.get_fields()
        if (small := _SMALL_FLOATS.get((exponent, mantissa))) and small.storage.itemsize == stored.get_size():
            return small.storage.newbyteorder(">" if stored.get_order() == h5py.h5t.ORDER_BE else "<"), small, False
        if mantissa > np.finfo(np.longdouble).nmant + 1:
            raise ReadError("quadruple-precision floats cannot be read on this machine")
    try:
        raw = stored.dtype
    except TypeError:
        return _dtype_of_bytes(stored), None, True
    if raw.kind == "V" and not raw.names and not raw.subdtype:
        named = DTYPES.get(conventions.text(attributes, "dtype"))  # As Keras stores bfloat16.
        if dtype := records.number_type(raw, options._replace(assume_dtype=named or options.assume_dtype)):
            return dtype.storage, dtype, False
    return raw, None, False


def _dtype_of_bytes(stored: Any) -> np.dtype[Any]:
    """Returns a NumPy type with the layout of a type that h5py lacks: times or complex float16, even in a record."""
    kind = stored.get_class()
    if kind == h5py.h5t.TIME:
        return np.dtype(f"V{stored.get_size()}", metadata={"holds": "dates"})
    if kind == getattr(h5py.h5t, "COMPLEX", None):
        part = stored.get_super().dtype
        return np.dtype([("r", part), ("i", part)])
    if kind == h5py.h5t.COMPOUND:
        members = range(stored.get_nmembers())
        names = [stored.get_member_name(at).decode(errors="backslashreplace") for at in members]
        formats = [_dtype_of_bytes(stored.get_member_type(at)) for at in members]
        offsets = [stored.get_member_offset(at) for at in members]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": stored.get_size()})
    with suppress(TypeError):
        if not stored.dtype.hasobject:
            return cast("np.dtype[Any]", stored.dtype)
    raise ReadError("the dataset's type is not read: it has times or complex float16 inside arrays or rows")


def _initial_fill(creation: Any, raw: np.dtype[Any]) -> float | None:
    """Returns the dataset's own fill value, if finding it would show that a value was never written.

    That excludes 0 and 1, which are also ordinary values, and NaN, which fails anyway.
    """
    if creation.fill_value_defined() != h5py.h5d.FILL_VALUE_USER_DEFINED:
        return None
    fill = np.zeros(1, raw)
    creation.get_fill_value(fill)
    return float(fill[0]) if np.isfinite(fill[0]) and fill[0] not in (0, 1) else None
