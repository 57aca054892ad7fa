"""Compares the numbers that both sides hold under one key: in config.json, in metadata, or in a checkpoint."""

import math
import re
from collections.abc import Iterator

import numpy as np

from tensorcheck.core.findings import Item
from tensorcheck.core.tensor import TensorFile
from tensorcheck.features.diff.rules import DifferentSetting
from tensorcheck.inspection.inputs import Inputs
from tensorcheck.policy import Tolerances

# These only describe the quantization or the file.
_LEFT_OUT = re.compile(
    r"(^|\.)((quantization|compression)(_config)?|_metadata)\.|(^|[._])(version|timestamp|saved_at|created_at)$"
)
_LEFT_OUT_OF_GGUF = ("general.", "split.", "quantize.", "imatrix.")


def different_settings(a: Inputs, b: Inputs, other_side: str, tolerances: Tolerances) -> list[DifferentSetting]:
    """A checkpoint's floats may be results, such as a loss, so --atol and --rtol apply to them."""
    found: dict[tuple[str, float, float], DifferentSetting] = {}
    for own, theirs in _files_to_compare(a, b):
        limits = Tolerances() if own.format in ("gguf", "json") else tolerances
        for key, value in own.settings.items():
            is_left_out = _LEFT_OUT.search(key) or (own.format == "gguf" and key.startswith(_LEFT_OUT_OF_GGUF))
            is_compared = key in theirs.settings and not is_left_out and a.selection.selects(key)
            if is_compared and not _are_equal(value, theirs.settings[key], limits):
                differing = DifferentSetting(own.path, key, value, theirs.settings[key], other_side)
                found.setdefault((key, value, differing.b), differing)
    return list(found.values())


def unreadable_settings(a: Inputs, b: Inputs) -> list[Item]:
    """They matter only if both sides have a configuration."""
    return [item for file in (*a.configs, *b.configs) for item in file.problems] if a.configs and b.configs else []


def _files_to_compare(a: Inputs, b: Inputs) -> Iterator[tuple[TensorFile, TensorFile]]:
    """Files at the same place in their folders, or else the only ones of their kind."""
    for sides in (a.files, b.files), (a.configs, b.configs):
        in_a, in_b = ({each.relative: file for file, each in side.items() if file.settings} for side in sides)
        if len(in_a) == len(in_b) == 1:
            yield from zip(in_a.values(), in_b.values(), strict=True)
        else:
            yield from ((file, in_b[name]) for name, file in in_a.items() if name in in_b)


def _are_equal(a: float, b: float, limits: Tolerances) -> bool:
    if a == b or (a != a and b != b):
        return True
    are_floats = isinstance(a, float) and isinstance(b, float) and math.isfinite(b)
    with np.errstate(over="ignore"):
        is_rounded = are_floats and (float(np.float32(a)) == b or float(np.float32(b)) == a)
    return is_rounded or (are_floats and abs(a - b) <= (limits.atol or 0) + (limits.rtol or 0) * abs(b))
