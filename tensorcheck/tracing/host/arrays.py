"""Finds the arrays of floats in what a program passes around, and screens them."""

import cmath
import math
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.arrays import numerics
from tensorcheck.core.dtypes import FLOAT16, FLOAT32, FLOAT64, Array
from tensorcheck.tracing.events import KINDS, Kind

SCALARS = (float, complex, np.inexact)

_DEEPEST = 6  # Containers are searched this deep,
_MOST_MEMBERS = 1000  # and for this many members, since a search may follow every call.
# The width of a type's real part, and its largest finite bit pattern.
_LIMITS = {each.storage: (each.bits // 8, each.layout.largest) for each in (FLOAT16, FLOAT32, FLOAT64)}
_LIMITS |= {np.dtype("c8"): _LIMITS[FLOAT32.storage], np.dtype("c16"): _LIMITS[FLOAT64.storage]}
_peak_of = numerics.kernels.peak_of


class Held(NamedTuple):
    """An array of floats, or a single float."""

    holder: Any  # What its labels belong to: a NumPy array, a JAX array or the number itself.
    column: Any = None  # Its name, in a table.
    hidden: Any = False  # The mask of a masked array.

    @property
    def values(self) -> Array:
        return np.asarray(self.holder)


def is_finite(array: Array) -> bool:
    """This runs after every operation. Anything but floats is finite."""
    if limit := _LIMITS.get(array.dtype):
        flags = array.flags
        if flags.c_contiguous or flags.f_contiguous:
            return bool(_peak_of(array if flags.c_contiguous else array.T, limit[0]) <= limit[1])
    return not has_floats(array.dtype) or bool(np.isfinite(array).all())


@cache
def has_floats(dtype: Any) -> bool:
    return "float" in dtype.name or "complex" in dtype.name


def kinds_in(values: Array) -> dict[Kind, Array]:
    """Where each kind is, for those that are there. A complex value is NaN before it is Inf."""
    bad = np.asarray(~np.isfinite(values))
    nan = np.asarray(np.isnan(values))
    if np.count_nonzero(nan) == np.count_nonzero(bad):
        return {"nan": nan} if nan.any() else {}
    negative = np.asarray(np.isneginf(values.real)) & ~nan
    found = zip(KINDS, (nan, bad & ~nan & ~negative, negative), strict=True)
    return {kind: np.asarray(where) for kind, where in found if where.any()}


def package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def is_integer(value: Any) -> bool:
    """Whether it is NumPy's."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu"


def is_pandas(value: Any) -> bool:
    """Whether it is a Series or a DataFrame."""
    return package_of(value) == "pandas" and hasattr(type(value), "iloc")


def is_jax_array(value: Any) -> bool:
    """One with values, and no tracer of a transformation."""
    return type(value).__name__ == "ArrayImpl"


def arrays_in(value: Any, depth: int = 0) -> Iterator[Held]:
    """Nothing is loaded or computed for it. Single floats count only if they are not finite."""
    if isinstance(value, SCALARS):
        if not cmath.isfinite(value):
            yield Held(value)
    elif isinstance(value, np.ndarray):
        if has_floats(value.dtype) and not isinstance(value, np.memmap):  # To screen that would read the whole file.
            yield Held(np.asarray(value), hidden=np.ma.getmask(value) if hasattr(value, "mask") else False)
    elif is_jax_array(value):
        if has_floats(value.dtype) and not value.is_deleted() and value.is_fully_addressable:
            yield Held(value)
    elif depth < _DEEPEST:
        for column, member in members_of(value):
            for held in arrays_in(member, depth + 1):
                yield held if column is None else held._replace(column=column)


def members_of(value: Any) -> Iterator[tuple[Any, Any]]:
    """A container's members. Those of a table come with their column's name."""
    members: Any = ()
    if isinstance(value, list | tuple):
        is_numbers = len(value) > _MOST_MEMBERS and isinstance(value[0], float)
        members = _not_finite(value) if is_numbers else value
    elif isinstance(value, dict):
        members = list(islice(dict.values(value), _MOST_MEMBERS))
    elif isinstance(value, SimpleNamespace) or hasattr(type(value), "__dataclass_fields__"):
        members = list(getattr(value, "__dict__", {}).values())
    elif reader := _LIBRARIES.get(package_of(value)):
        yield from reader(value)
    yield from ((None, member) for member in islice(members, _MOST_MEMBERS))


def _not_finite(numbers: Any) -> Iterator[Any]:
    return (number for number in numbers if isinstance(number, float) and not math.isfinite(number))


def table_behind(value: Any) -> Any:
    """`loc`, `groupby` and `rolling` give objects that stand for a pandas table."""
    return value if hasattr(type(value), "iloc") else getattr(value, "obj", value)


def _of_pandas(value: Any) -> Iterator[tuple[Any, Any]]:
    value = table_behind(value)
    for block in value._mgr.blocks if hasattr(type(value), "iloc") else ():
        if isinstance(block.values, np.ndarray) and has_floats(block.values.dtype):
            if block.ndim == 1:
                yield value.name, block.values
            else:
                yield from zip(value.columns[block.mgr_locs.indexer], block.values, strict=True)


def _of_xarray(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping) and hasattr(value, "data_vars"):
        yield from ((name, each.variable._data) for name, each in value.data_vars.items())
    elif hasattr(type(value), "variable"):
        yield value.name, value.variable._data


def _of_fitted_object(value: Any) -> Iterator[tuple[Any, Any]]:
    """A sparse matrix, a solver's or a test's result, or a fitted estimator. Their other attributes are settings."""
    is_result = "Result" in type(value).__name__
    for name, member in list(getattr(value, "__dict__", {}).items()):
        is_learned = name == "data" or (name.endswith("_") and not name.startswith("best"))
        if is_result or (is_learned and isinstance(member, np.ndarray)):
            yield None, member


def _of_pytree(value: Any) -> Iterator[tuple[Any, Any]]:
    import jax

    yield from ((None, leaf) for leaf in jax.tree.leaves(value) if leaf is not value)


_LIBRARIES = {
    "pandas": _of_pandas,
    "xarray": _of_xarray,
    "scipy": _of_fitted_object,
    "sklearn": _of_fitted_object,
    "flax": _of_pytree,
}
