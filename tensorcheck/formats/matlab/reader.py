"""Reads a MATLAB file through SciPy, which loads it whole. Names are MATLAB's own, such as `run.trials{2}`."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import extras, limits
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import ReadError, UnknownFormat
from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.formats import memory
from tensorcheck.formats.common.roles import role_of
from tensorcheck.frameworks.sparse import is_sparse
from tensorcheck.storage.stores import Region


class _Name(NamedTuple):
    dotted: str
    slashed: str  # Globs match this too, as they do in version 7.3.

    def cell(self, at: str) -> "_Name":
        return _Name(f"{self.dotted}{{{at}}}", f"{self.slashed}{{{at}}}")

    def field(self, key: str, at: str) -> "_Name":
        return _Name(f"{self.dotted}{at}.{key}", f"{self.slashed}/{key}{at}")


def read(file: TensorFile, region: Region, options: ReadOptions) -> None:
    values, dropped_imaginary = _load(region, as_declared=True)
    if dropped_imaginary:  # SciPy gives a matrix its declared class only at that price.
        stored, _ = _load(region, as_declared=False)
        values |= {name: value for name, value in stored.items() if np.iscomplexobj(value)}
    for name, value in values.items():
        _add(file, name, value)


def _load(region: Region, *, as_declared: bool) -> tuple[dict[_Name, Any], bool]:
    """MATLAB stores a matrix of whole doubles in the smallest type that holds them."""
    scipy_io = extras.require("scipy.io", "matlab", "a MATLAB file before version 7.3", UnknownFormat)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            sizes = [math.prod(shape) for _, shape, kind in _listed(scipy_io, region) if kind != "sparse"]
            limits.check("the number of values", sum(sizes), limits.MATLAB_VALUES)
            variables = scipy_io.loadmat(region.stream(eager=True), mat_dtype=as_declared)
        except ReadError:
            raise
        except MemoryError:
            raise ReadError("it does not fit in memory. Save it again with -v7.3, which is streamed") from None
        except Exception as error:  # SciPy has many, for damaged files.
            raise ReadError(f"truncated or corrupt: SciPy cannot read it ({error})") from error
    if any("Duplicate variable name" in str(each.message) and '"None"' not in str(each.message) for each in caught):
        raise ReadError("two variables have the same name, and only the last would load")
    found: dict[_Name, Any] = {}
    for key, value in variables.items():
        for name, leaf in _leaves(_Name(key, key), value, 0) if not key.startswith("__") else ():
            found[name] = leaf
            limits.check("the number of cells", len(found), limits.TENSORS)
    return found, any(issubclass(each.category, np.exceptions.ComplexWarning) for each in caught)


def _listed(scipy_io: Any, region: Region) -> list[Any]:
    try:
        return list(scipy_io.whosmat(region.stream()))
    except TypeError:  # An object has no shape.
        return []


def _leaves(name: _Name, value: Any, depth: int) -> Iterator[tuple[_Name, Any]]:
    limits.check("the depth of nesting", depth, limits.NESTING)
    is_plain = type(value).__name__ in ("ndarray", "MatlabObject")
    if is_plain and value.dtype.names:
        for at, item in _items(value):
            for key in value.dtype.names:
                yield from _leaves(name.field(key, f"({at})" if value.size > 1 else ""), item[key], depth + 1)
    elif is_plain and value.dtype.kind == "O":
        for at, item in _items(value):
            yield from _leaves(name.cell(at), item, depth + 1)
    elif value is not None:
        yield name, value


def _items(array: Array) -> Iterator[tuple[str, Any]]:
    """With their indices, from 1 and column by column. A vector has one index."""
    is_vector = array.size == max(array.shape, default=1)
    for position, backwards in enumerate(np.ndindex(array.shape[::-1]), 1):
        index = backwards[::-1]
        yield str(position) if is_vector else ",".join(str(at + 1) for at in index), array[index]


def _add(file: TensorFile, name: _Name, value: Any) -> None:
    kind = type(value).__name__
    if isinstance(value, str):  # SciPy puts its complaint in the place of a variable.
        file.fail(name.dotted, f"corrupt: SciPy cannot read it ({value})")
    elif kind == "MatlabFunction":
        file.skip(name.dotted, "a function handle")
    elif kind == "MatlabOpaque":
        file.pass_over(name.dotted, "an object such as a table, which is not looked into. Save its values as matrices")
    elif is_sparse(value):
        file.tensors += memory.sparse_tensors(name.dotted, value)
    elif value.dtype.kind in "SU" or not value.size:
        file.skip(name.dotted, "text" if value.size else "")
    else:
        tensor = memory.tensor_of(name.dotted, value)
        tensor.role, tensor.aliases = role_of(tensor.name, tensor.shape), tuple({name.slashed} - {name.dotted})
        file.tensors.append(tensor)
