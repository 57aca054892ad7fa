"""Checks that read and change nothing."""

import math
import os
from typing import Any

from tensorcheck.api.report import Report, public
from tensorcheck.checks.policy import Policy
from tensorcheck.core import words
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import NumericsError, UsageError
from tensorcheck.core.selection import Selection
from tensorcheck.core.tensor import TensorFile
from tensorcheck.formats import memory
from tensorcheck.jobs import scan as scanning
from tensorcheck.jobs.inputs import Inputs
from tensorcheck.measure.engine import Engine
from tensorcheck.storage.stores import open_handles


def scan(source: Any) -> Report:
    """Finds NaN and Inf, and measures each tensor, in a path, an array or a mapping of arrays.

    A file that cannot be read raises nothing: it is among the report's errors, and `ok` is false.
    """
    several = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(item, str | os.PathLike) for item in several):
        return public(scanning.scan_paths([os.fspath(item) for item in several], Selection(), Policy(), Engine()))
    return public(scanning.scan(Inputs.of(memory.read_value(source)), Policy(), Engine()).report)


def check_numerics(x: Any, message: str = "") -> Array:
    """Returns `x` as an array. If it holds a NaN or Inf, raises NumericsError with `message` and where."""
    array = memory.as_array(x)
    file = TensorFile(memory.PATH, "memory", tensors=[memory.tensor_of("x", array)])
    report = scanning.scan(Inputs.of(file), Policy(), Engine()).report
    if not report.ok:
        totals = report.body.totals
        kinds = words.kinds(inf=totals.posinf or totals.neginf, nan=totals.nan)
        raise NumericsError(
            f"{message + ': ' if message else ''}the tensor holds {kinds}: {report.failures[0].message}"
        )
    return array


def diff(a: Any, b: Any, *, rtol: float | None = None, atol: float | None = None) -> Report:
    """Compares `a` with the reference `b`, each a path, an array or a mapping of arrays.

    Values pass if |a - b| <= atol + rtol·|b|. With neither given, they must be equal, or one rounding apart
    if their float types differ.
    """
    from tensorcheck.jobs.diff import job as comparison
    from tensorcheck.jobs.diff.names import Side

    if not all(value is None or 0 <= value < math.inf for value in (rtol, atol)):
        raise UsageError("rtol and atol must be finite, and 0 or more")
    engine = Engine()
    with open_handles():
        first, second = (
            comparison.open_side(os.fspath(side), Selection(), engine)
            if isinstance(side, str | os.PathLike)
            else Side(label, Inputs.of(memory.read_value(side)))
            for label, side in (("a", a), ("b", b))
        )
        return public(comparison.diff_sides(first, second, comparison.Settings(rtol, atol), engine))
