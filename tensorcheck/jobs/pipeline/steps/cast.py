"""The step that changes types."""

import shlex
from collections.abc import Sequence
from functools import partial

from tensorcheck.core import words
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Entry
from tensorcheck.jobs import nonfinite
from tensorcheck.jobs.pipeline.flow import Flow
from tensorcheck.jobs.pipeline.run import Run, Step
from tensorcheck.numerics.cast import Overflow, cast
from tensorcheck.numerics.pattern import Marks
from tensorcheck.numerics.stats import Stats


def _cast(
    source: DType, target: DType, overflow: Overflow, block: Array, box: Box
) -> tuple[Array, Sequence[Array | None]]:
    converted = cast(block, source, target, overflow)
    return converted.block, converted[1:]


def exclude_flag(name: str) -> str:
    return f"--exclude {shlex.quote(name)}"


class Cast(Step):
    def __init__(self, target: DType, overflow: Overflow) -> None:
        self.target, self.overflow, self.title = target, overflow, f"cast to {target}"

    def plan(self, run: Run, entry: Entry) -> None:
        flows = run.changeable(self, casting=True)
        watched = []
        for flow in flows:
            if (source := flow.dtype) is not self.target:
                before = flow.measured()
                marks = flow.change(
                    self, partial(_cast, source, self.target, self.overflow), self.target, self._fill(flow)
                )
                watched.append((flow, source, before, marks, flow.measured()))
        entry["dtype"] = self.target.name

        def judge() -> None:
            entry["tensors"] = [
                {"file": flow.path, "name": flow.name, "from": source.name, "elements": flow.tensor.size}
                | self._judge(run, flow, before.value.stats, marks.value, after.value.stats)
                for flow, source, before, marks, after in watched
            ]

        run.then(judge)

    def _fill(self, flow: Flow) -> Array | None:
        if flow.missing is None:
            return None
        fill = cast(flow.missing, flow.dtype, self.target, "error")
        if fill.beyond is not None or not self.target.in_numpy:
            raise UsageError(f"{self.target} cannot hold {flow.name}'s fill value. Pass {exclude_flag(flow.name)}")
        return fill.block

    def _judge(self, run: Run, flow: Flow, before: Stats, marks: Sequence[Marks], after: Stats) -> Entry:
        beyond, imaginary = marks
        if imaginary.first is not None:
            dropped = f"{words.count(imaginary.total, 'imaginary part')}, first at {words.index(imaginary.first)}"
            if self.overflow == "raw":
                run.find("imaginary", "warning", flow, f"{self} dropped {dropped}")
            else:
                run.find("imaginary", "error", flow, f"{self} would drop {dropped}. --overflow raw allows that")
        replaced = max(before.nonfinite - after.nonfinite, 0)
        if beyond.first is not None and self.overflow == "error":
            run.find("overflow", "error", flow, self._refusal(flow, beyond.total, beyond.first, before))
        elif replaced:
            run.find("replaced", "warning", flow, f"{self} replaced {replaced:,} NaN or Inf with finite values")
        if self.overflow != "error" and beyond.total > replaced:
            verb = "clamped" if self.overflow == "saturate" else "overflowed"
            run.find("overflow", "warning", flow, f"{self} {verb} {words.count(beyond.total - replaced, 'value')}")
        if self.overflow == "raw" and not nonfinite.present(before, run.allowed(flow) | flow.excused):
            flow.excused.update(nonfinite.present(after))
        return {"overflow": beyond.total, "flushed": run.warn_of_flushed(self, flow, before, after)}

    def _refusal(self, flow: Flow, total: int, first: Sequence[int], before: Stats) -> str:
        layout = self.target.layout
        made = "Inf" if layout.inf else "NaN" if layout.nan else f"value{'s' * (total > 1)} out of range"
        held = [f"values up to {words.number(before.absmax)} in size"] if before.count else []
        held += [nonfinite.counted(before)] if before.nonfinite and not layout.inf else []
        limits = f"{words.number(self.target.lowest, 6)} to {words.number(self.target.largest, 6)}"
        return (
            f"{self} would make {total:,} {made} in {flow.name}, first at {words.index(first)}: it holds "
            f"{' and '.join(held)}, and the range is {limits}. Pass --overflow saturate or {exclude_flag(flow.name)}"
        )
