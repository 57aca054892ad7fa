"""Arithmetic on blocks. `kernels` has the hot loops: the C extension if it was built, and else twin.py's NumPy ones."""

import importlib
import os
from typing import TYPE_CHECKING

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

if TYPE_CHECKING:
    from tensorcheck.arrays.numerics import twin as kernels
else:
    _wanted = os.environ.get("TENSORCHECK_KERNEL")
    try:
        kernels = importlib.import_module(f"{__name__}.{'twin' if _wanted == 'numpy' else '_native'}")
    except ImportError:
        kernels = importlib.import_module(f"{__name__}.twin")
    if _wanted in INSTRUCTION_SETS:
        kernels.instruction_set(INSTRUCTION_SETS.index(_wanted))

__all__ = ["describe_kernels", "kernels"]


def describe_kernels() -> str:
    return f"native, {kernels.instruction_set()}" if kernels.instruction_set() else "numpy"
