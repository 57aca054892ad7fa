"""Tensors under one bound: measures their norms, as they are or as a scale would store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.wide import Norm
from tensorcheck.jobs.pipeline.flow import Flow, Reading, without_missing
from tensorcheck.numerics.clip import Scale, rescale
from tensorcheck.numerics.decode import decode
from tensorcheck.numerics.norms import Fit, Norms, slice_norms
from tensorcheck.numerics.stats import measure

Axes = tuple[int, ...]


@dataclass
class Gauge:
    """Measures the norms of a block, or those that it would have after scaling."""

    dtype: DType
    missing: Array | None
    axes: Axes | None
    stands_for: Callable[[Array, Axes], Array] | None
    scale: Scale | None = None

    def __call__(self, block: Array, box: Box) -> Norm | Norms:
        block = without_missing(block, self.missing)
        if self.scale:
            block = rescale(block, self.dtype, self.scale.window(box))
        if self.axes is None and not self.stands_for:
            return measure(block, self.dtype).norm
        values, axes = decode(block, self.dtype), tuple(range(block.ndim)) if self.axes is None else self.axes
        norms = slice_norms(self.stands_for(values, axes) if self.stands_for else values, axes, box)
        return Norm(norms.squares.item(), norms.exponent.item()) if self.axes is None else norms


class Group:
    """Tensors that are under one norm, or one tensor with a norm for each slice."""

    fit: Fit

    def __init__(self, flows: Sequence[Flow], bound: Array, axes: Axes | None = None) -> None:
        self.flows, self.bound, self.axes = flows, bound, axes
        self.readings: list[Reading[Any]] = []

    def ask(self, scale: Scale | None = None) -> None:
        """The norms can be read after the next pass."""
        self.readings = [
            flow.measured()
            if not (scale or flow.stands_for or self.axes is not None)
            else flow.probe(Gauge(flow.dtype, flow.missing, self.axes, flow.stands_for, scale), Norm())
            for flow in self.flows
        ]

    @property
    def parts(self) -> list[Any]:
        return [
            reading.value.stats.norm if hasattr(reading.value, "stats") else reading.value for reading in self.readings
        ]

    @property
    def norms(self) -> Norms:
        first, *_ = parts = self.parts
        return first if isinstance(first, Norms) else Norms.of(Norm.over(parts))

    def begin_fit(self) -> None:
        size = sum(flow.tensor.size for flow in self.flows) // self.norms.squares.size
        summed = any(flow.stands_for for flow in self.flows)  # Its parts may cancel, which no margin covers.
        self.fit = Fit(self.norms, self.bound, {flow.dtype for flow in self.flows}, size, measure=summed)
