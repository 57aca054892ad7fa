"""`tensorcheck.check_numerics`, which raises if a value is NaN or Inf."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorcheck.arrays.frameworks.arrays import as_array, is_torch
from tensorcheck.arrays.frameworks.containers import Leaf, leaves, take_apart
from tensorcheck.arrays.frameworks.sparse import is_sparse
from tensorcheck.arrays.numerics.stats import measure
from tensorcheck.core import words
from tensorcheck.core.boxes import BLOCK_VALUES
from tensorcheck.core.dtypes import DTYPES
from tensorcheck.core.errors import NumericsError, UsageError
from tensorcheck.files.formats import memory
from tensorcheck.files.formats.common.rules import NONFINITE
from tensorcheck.inspection import scan
from tensorcheck.inspection.inputs import Inputs
from tensorcheck.policy import Policy
from tensorcheck.runtime import Runtime

_NUMPY_DTYPES = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.in_numpy}


def check_numerics(x: Any, message: str = "") -> Any:
    """Returns `x` itself. A NaN or Inf raises NumericsError with `message` and its index.

    An iterator is returned as a list. Under `jax.jit` and `torch.compile`, the check runs with the compiled code.
    """
    if (torch := sys.modules.get("torch")) and (
        torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    ):
        from tensorcheck.api.compiled_check import check_when_run

        return check_when_run(x, message)
    return check_now(x, message)


def check_now(x: Any, message: str) -> Any:
    if _is_small_and_clean(x):
        return x
    x = list(x) if isinstance(x, Iterator) else x
    found = leaves(take_apart(x, by_columns=lambda path: True, scope="everything"))
    if abstract := [
        leaf for leaf in found if "jax" in sys.modules and isinstance(leaf.value, sys.modules["jax"].core.Tracer)
    ]:
        blanks = [replace(leaf, value=None, owner=None) for leaf in abstract]  # The callback must not keep a tracer.
        sys.modules["jax"].debug.callback(partial(_check_values, blanks, message), [leaf.value for leaf in abstract])
        found = [leaf for leaf in found if leaf not in abstract]
    if found or not abstract:
        _check_leaves(found, message)
    return x


def _check_values(blanks: Sequence[Leaf], message: str, values: Sequence[Any]) -> None:
    arrays = list(map(np.asarray, values))
    if not all(map(_is_small_and_clean, arrays)):
        _check_leaves([replace(leaf, value=each) for leaf, each in zip(blanks, arrays, strict=True)], message)


def _check_leaves(found: Sequence[Leaf], message: str) -> None:
    with Runtime() as runtime:
        file = memory.read_leaves(found, with_coordinates=True)
        report, totals, *_ = scan(Inputs.of(file), Policy(), runtime.engine)
    if report.failures:
        first = report.failures[0]
        if first.rule is not NONFINITE:
            raise NumericsError(": ".join(filter(None, (message, first.tensor, first.message))))
        kinds = words.kinds(inf=totals.posinf or totals.neginf, nan=totals.nan)
        subject = "the tensor" if first.tensor == "array" and not found[0].path else first.tensor
        raise NumericsError(f"{message + ': ' if message else ''}{subject} holds {kinds}: {first.message}")
    if unchecked := report.errors:
        raise UsageError(f"x must hold numbers that can be read: {unchecked[0].message}")


def _is_small_and_clean(x: Any) -> bool:
    """The fast path for one small, finite array, where building a report would cost far more than the check."""
    if is_torch(x) and type(x).__module__.startswith("torch") and x.device.type == "cpu" and not is_sparse(x):
        with suppress(UsageError, RuntimeError):
            x = as_array(x)
    if type(x) is not np.ndarray or x.size > BLOCK_VALUES or x.dtype not in _NUMPY_DTYPES:
        return False
    return not measure(x, _NUMPY_DTYPES[x.dtype]).nonfinite
