"""The step that clamps each value."""

from functools import partial
from typing import Any

import numpy as np

from tensorcheck.core import words
from tensorcheck.core.boxes import Box, Shape
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Entry
from tensorcheck.jobs.pipeline.flow import Flow
from tensorcheck.jobs.pipeline.run import Run, Step
from tensorcheck.numerics.clip import clamp, stored_bounds, window


def as_bound(value: Any) -> Array:
    try:
        if np.iscomplexobj(value):
            raise TypeError
        bound = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"a bound must be a real number or an array of them, not {value!r}") from None
    if np.isnan(bound).any():
        raise UsageError("a bound must not be NaN")
    return bound


def check_broadcasts(bound: Array, shape: Shape) -> None:
    if bound.ndim > len(shape) or any(n not in (1, m) for n, m in zip(bound.shape[::-1], shape[::-1], strict=False)):
        raise UsageError(f"a bound of shape {bound.shape} does not broadcast to the tensor's shape {shape}")


def shown(bound: Array) -> str:
    return words.number(bound.item(), 9) if bound.size == 1 else "an array"


def _clamp(dtype: DType, low: Array, high: Array, block: Array, box: Box) -> tuple[Array, list[Array]]:
    clamped, outside = clamp(block, dtype, window(low, box), window(high, box))
    return clamped, [outside]


class ClipValue(Step):
    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = as_bound(low), as_bound(high)
        self.title = f"clip values to [{shown(self.low)}, {shown(self.high)}]"
        if self.low.size == self.high.size == 1 and self.low.item() > self.high.item():
            raise UsageError(f"the lower bound {shown(self.low)} is above the upper bound {shown(self.high)}")

    def plan(self, run: Run, entry: Entry) -> None:
        watched, bounds = [], {}
        for flow in run.changeable(self, casting=False):
            if flow.dtype.kind == "complex":
                raise UsageError(f"{flow.name} is complex, and so has no order: clip it by norm, or --exclude it")
            for bound in (self.low, self.high):
                check_broadcasts(bound, flow.tensor.shape)
            if flow.dtype not in bounds:
                bounds[flow.dtype] = stored_bounds(self.low, self.high, flow.dtype)
            before, marks = flow.measured(), flow.change(self, partial(_clamp, flow.dtype, *bounds[flow.dtype]))
            watched.append((flow, before, marks, flow.measured()))
            run.at_end.append(partial(self._watch_later_cast, run, flow, flow.dtype))

        def judge() -> None:
            entry["tensors"] = []
            for flow, before, marks, after in watched:
                stats = before.value.stats
                counts = {"elements": flow.tensor.size, "clipped": marks.value[0].total, "absmax": stats.absmax}
                entry["tensors"].append({"file": flow.path, "name": flow.name, **counts})
                if replaced := stats.nonfinite - after.value.stats.nonfinite:
                    run.find("replaced", "warning", flow, f"{self} replaced {replaced:,} Inf with a bound")
            entry["clipped"] = sum(tensor["clipped"] for tensor in entry["tensors"])

        run.then(judge)

    def _watch_later_cast(self, run: Run, flow: Flow, clipped_as: DType) -> None:
        def judge() -> None:
            stats = measured.value.stats
            low, high = (float(bound.item()) for bound in (self.low, self.high))
            slack = flow.dtype.epsilon if flow.dtype.kind == "float" and not flow.dtype.narrow else 0
            if stats.count and (stats.low < low - slack * abs(low) or stats.high > high + slack * abs(high)):
                found = f"[{words.number(stats.low, 9)}, {words.number(stats.high, 9)}]"
                run.find("bound", "warning", flow, f"{self} is broken by a later cast: values span {found}. Cast first")

        if flow.dtype is not clipped_as and flow.dtype.bits <= clipped_as.bits and flow.dtype.kind != "complex":
            measured = flow.measured()
            run.then(judge)
