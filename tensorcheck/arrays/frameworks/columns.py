"""Converts the columns of pandas, Polars and Arrow that NumPy cannot hold to Arrow arrays."""

from typing import Any

import numpy as np

from tensorcheck.arrays.frameworks.arrays import as_array, comes_from
from tensorcheck.core import extras


def as_arrow(value: Any) -> Any:
    """A column that has nulls or nested values, or is Arrow's already, as an Arrow array. None for anything else."""
    if comes_from(value, "pyarrow"):
        return value if hasattr(value, "null_count") and hasattr(value, "type") else None
    if comes_from(value, "polars") and hasattr(value, "null_count") and hasattr(value, "dtype"):
        is_plain = not value.null_count() and (value.dtype.is_float() or value.dtype.is_integer() or value.dtype == str)
        if is_plain:
            return None
        extras.require("pyarrow", "tables", "a column of Polars")
        return value.to_arrow()
    if not (comes_from(value, "pandas") and getattr(value, "ndim", 0) == 1):
        return None
    is_nested = value.dtype == object and any(isinstance(cell, list | tuple | dict) or np.ndim(cell) for cell in value)
    if not (is_nested or hasattr(value.dtype, "pyarrow_dtype")):
        return None
    pyarrow = extras.require("pyarrow", "tables", "a column of arrays")
    return pyarrow.array(list(map(_arrow_cell, value)) if is_nested else value)


def _arrow_cell(cell: Any) -> Any:
    """In a column of arrays, pandas marks a missing row with None, NA or NaN."""
    if isinstance(cell, list | tuple | dict):
        return cell
    if not np.ndim(cell):
        return None if cell is None or type(cell).__name__ == "NAType" or cell != cell else [cell]
    array = as_array(cell)
    return array if array.ndim == 1 else list(map(_arrow_cell, array))
