"""The steps that scale tensors down to a norm: each one's own, its slices', or that of all together."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorcheck.core import boxes, wide, words
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Entry
from tensorcheck.core.wide import Norm
from tensorcheck.jobs.pipeline.flow import Flow, Reading
from tensorcheck.jobs.pipeline.groups import Axes, Gauge, Group
from tensorcheck.jobs.pipeline.run import Run, Step
from tensorcheck.jobs.pipeline.steps.clip_value import as_bound, check_broadcasts, shown
from tensorcheck.numerics.clip import Scale, rescale, window
from tensorcheck.numerics.decode import decode
from tensorcheck.numerics.norms import Fit, slice_norms

_MOST_SLICES = 1 << 20  # Past this, blocks are cut to hold whole slices, so that no scale has to be kept.


def _rescale(dtype: DType, scale: Scale, block: Array, box: Box) -> tuple[Array, list[Array]]:
    return rescale(block, dtype, scale.window(box)), []


def _clip_slices(dtype: DType, axes: Axes, bound: Array, block: Array, box: Box) -> tuple[Array, list[Array]]:
    """For blocks that hold whole slices. Marks the slices that it scales."""
    norms = slice_norms(decode(block, dtype), axes)
    fit = Fit(norms, window(bound, box), [dtype], block.size // norms.squares.size)
    while not fit.done:
        fit.observe(slice_norms(decode(rescale(block, dtype, fit.scale), dtype), axes))
    if not fit.over.any():
        return block, [None]  # type: ignore[list-item]
    return rescale(block, dtype, fit.scale), [fit.over]


class _Largest(NamedTuple):
    value: float = 0

    def merge(self, other: "_Largest") -> "_Largest":
        return max(self, other)


def _largest_norm(gauge: Gauge, block: Array, box: Box) -> _Largest:
    return _Largest(float(gauge(block, box).values.max()))  # type: ignore[union-attr]


class ClipNorm(Step):
    def __init__(
        self, kind: Literal["norm", "average norm", "global norm"], bound: Any, axes: Sequence[int] | None = None
    ):
        self.kind, self.bound, self.axes = kind, as_bound(bound), axes
        if np.any(self.bound < 0):
            raise UsageError(f"a bound on the {kind} must not be negative")
        if kind == "global norm" and self.bound.size != 1:
            raise UsageError("the bound on the global norm must be one number")
        if kind == "global norm":
            self.bound = self.bound.reshape(())
        self.title = f"clip {kind} to {shown(self.bound)}" + (f" along axes {list(axes)}" if axes is not None else "")

    def plan(self, run: Run, entry: Entry) -> None:
        flows = run.changeable(self, casting=False)
        refusal = f"{self} cannot scale {{}}. Find the cause, or leave the tensor out with --exclude"
        run.forbid_nonfinite(flows, refusal, lambda flow: ())
        before = {flow: flow.measured() for flow in flows}
        groups = self._groups(flows)
        local = [group for group in groups if self._holds_whole_slices(group)]
        fitted = [group for group in groups if not self._holds_whole_slices(group)]
        self._fit(run, fitted)
        entry["tensors"] = [
            {"file": flow.path, "name": flow.name, "norm": before[flow].value.stats.norm.value} for flow in flows
        ]
        rows = dict(zip(flows, entry["tensors"], strict=True))
        if self.kind == "global norm":
            entry.update(norm=Norm.over(groups[0].parts).value, scale=_scale_of(groups[0].fit))
        for group in fitted:
            for flow in group.flows:
                if group.fit.over.any():
                    flow.change(group, partial(_rescale, flow.dtype, group.fit.scale))
                    flow.positional |= group.axes is not None
                whole = group.fit.over.size == 1 and group.axes is None
                rows[flow] |= {"scale": _scale_of(group.fit)} if whole else {"clipped": int(group.fit.over.sum())}
        marks = {group.flows[0]: self._clip_locally(group) for group in local}
        after = {flow: flow.measured() for flow in flows}

        def report() -> None:
            for flow, row in rows.items():
                row["stored"] = after[flow].value.stats.norm.value
                if flow in marks:
                    row["clipped"] = marks[flow].value[0].total
                run.warn_of_flushed(self, flow, before[flow].value.stats, after[flow].value.stats)
            if self.kind == "global norm":
                entry["stored"] = Norm.over([reading.value.stats for reading in after.values()]).value

        run.then(report)
        run.at_end += [
            partial(self._watch_later_cast, run, g, [flow.dtype for flow in g.flows], g.flows[0] in marks)
            for g in groups
        ]

    def _groups(self, flows: list[Flow]) -> list[Group]:
        if self.kind == "global norm":
            return [Group(flows, self.bound)]
        groups = []
        for flow in flows:
            check_broadcasts(self.bound, flow.tensor.shape)
            count = (flow.dense_size or flow.tensor.size) if self.kind == "average norm" else 1
            groups.append(Group([flow], self.bound * max(count, 1), self._axes_of(flow)))
        return groups

    def _axes_of(self, flow: Flow) -> Axes | None:
        if self.axes is None:
            return None
        rank = len(flow.tensor.shape)
        if not all(-rank <= axis < rank for axis in self.axes):
            shape = words.shape(flow.tensor.shape)
            raise UsageError(f"{flow.name} ({shape}) has no axes {list(self.axes)}. Choose tensors with --include")
        if len(axes := tuple(sorted({axis % rank for axis in self.axes}))) < len(self.axes):
            raise UsageError(f"the axes {list(self.axes)} repeat")
        if flow.tensor.gaps and not flow.tensor.gaps.are_values:
            raise UsageError(
                f"{flow.name} is only partly written, so its slices have no norm. Leave it out with --exclude"
            )
        return axes if flow.tensor.size else None

    @staticmethod
    def _holds_whole_slices(group: Group) -> bool:
        flow, axes = group.flows[0], group.axes
        if axes is None or flow.stands_for:
            return False
        shape, tile = flow.tensor.shape, flow.source().tile
        if all(tile[axis] >= shape[axis] for axis in axes):
            return True
        return not flow.tile and flow.tensor.size > _MOST_SLICES * math.prod(shape[axis] for axis in axes)

    @staticmethod
    def _clip_locally(group: Group) -> Reading[Any]:
        flow, axes, shape = group.flows[0], group.axes or (), group.flows[0].tensor.shape
        tile = flow.source().tile
        if any(tile[axis] < shape[axis] for axis in axes):
            tile = boxes.tile_of(shape, 8, tuple(length if axis in axes else 1 for axis, length in enumerate(shape)))
        flow.tile, flow.positional = tile, True
        return flow.change(group, partial(_clip_slices, flow.dtype, axes, group.bound))

    @staticmethod
    def _fit(run: Run, groups: list[Group]) -> None:
        for group in groups:
            group.ask()
        run.settle()
        for group in groups:
            group.begin_fit()
        first = [group.readings for group in groups]
        while searching := [group for group in groups if not group.fit.done]:
            for group in searching:
                group.ask(group.fit.scale)
            run.settle("Fitting the norm")
            for group in searching:
                group.fit.observe(group.norms)
        for group, readings in zip(groups, first, strict=True):
            group.readings = readings

    def _watch_later_cast(self, run: Run, group: Group, dtypes: list[DType], local: bool) -> None:
        if dtypes == [flow.dtype for flow in group.flows] or not all(flow.dtype.inexact for flow in group.flows):
            return
        flow = group.flows[0]
        if local:
            largest = flow.probe(partial(_largest_norm, Gauge(flow.dtype, flow.missing, group.axes, None)), _Largest())
        else:
            group.ask()

        def judge() -> None:
            stored = largest.value.value if local else float(group.norms.values.max())
            if stored > (bound := float(group.bound.max())):
                excess = f"the stored norm is {words.number(stored, 9)}, over {words.number(bound, 9)}"
                message = f"{self} is broken by a later cast: {excess}. Cast first, and then clip"
                run.find("bound", "warning", None if self.kind == "global norm" else flow, message)

        run.then(judge)


def _scale_of(fit: Fit) -> wide.Number:
    return wide.ldexp(fit.scale.fraction.item(), fit.scale.shift.item())
