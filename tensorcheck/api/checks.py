"""Checks that read and change nothing."""

import os
from typing import Any

from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import NumericsError
from tensorcheck.core.report import Report
from tensorcheck.core.tensor import TensorFile
from tensorcheck.engine.engine import Engine
from tensorcheck.formats import memory
from tensorcheck.jobs.inputs import Selection
from tensorcheck.jobs.scan import Checks, scan_files, scan_paths


def scan(source: Any) -> Report:
    """Finds NaN and Inf, and measures each tensor, in a path, an array or a mapping of arrays.

    A file that cannot be read raises nothing: it is among the report's errors, and `ok` is false.
    """
    several = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(item, str | os.PathLike) for item in several):
        return scan_paths([os.fspath(item) for item in several], Selection(), Checks(), Engine())
    return scan_files([memory.read_value(source)], Selection(), Checks(), Engine(), Report("scan"))


def check_numerics(x: Any, message: str = "") -> Array:
    """Returns `x` as an array. If it holds a NaN or Inf, raises NumericsError with `message` and where."""
    array = memory.as_array(x)
    file = TensorFile(memory.PATH, "memory", tensors=[memory.tensor_of("x", array)])
    report = scan_files([file], Selection(), Checks(), Engine(), Report("scan"))
    if not report.ok:
        totals = report.body["totals"]
        kinds = " and ".join(["Inf"] * bool(totals["posinf"] or totals["neginf"]) + ["NaN"] * bool(totals["nan"]))
        found = report.findings[0].message.partition(". ")[0]  # Without the advice on flags.
        raise NumericsError(f"{message + ': ' if message else ''}the tensor holds {kinds}: {found}")
    return array
