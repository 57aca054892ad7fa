"""Where a scan's time goes: each kernel alone, on one core and on a block that is in the cache."""

import statistics
import timeit
from functools import partial

import numpy as np
from harness import heading, row

from tensorcheck.arrays import numerics
from tensorcheck.core.boxes import BLOCK_BYTES
from tensorcheck.core.dtypes import DTYPES


def billions_per_second(name, instruction_set):
    dtype = DTYPES[name]
    values = np.random.default_rng(0).standard_normal(BLOCK_BYTES * 8 // dtype.bits).astype(dtype.to_numpy())
    numerics.kernels.instruction_set(numerics.INSTRUCTION_SETS.index(instruction_set))
    scan = partial(numerics.kernels.scan, values.view(dtype.storage), dtype.layout)
    return values.size * 100 / statistics.median(timeit.repeat(scan, number=100, repeat=9)) / 1e9


available = numerics.INSTRUCTION_SETS[: numerics.INSTRUCTION_SETS.index(numerics.kernels.instruction_set()) + 1]
heading("billion values a second, on one core", *available)
for name in ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn"):
    row(name, *(f"{billions_per_second(name, each):.1f}" for each in available))
