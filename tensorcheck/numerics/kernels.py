"""The hot loops: the C extension where it was built, else its NumPy twin."""

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorcheck.numerics import twin as active
else:
    try:
        forced = os.environ.get("TENSORCHECK_KERNEL") == "numpy"
        active = importlib.import_module(f"{__package__}.{'twin' if forced else '_native'}")
    except ImportError:
        active = importlib.import_module(f"{__package__}.twin")

__all__ = ["active", "describe"]


def describe() -> str:
    return f"native, {active.instruction_set()}" if active.instruction_set() else "numpy"
