"""Answers "can this go to float16 or fp8?" for several types at once, in at most two passes."""

from collections.abc import Sequence
from functools import partial, reduce

from tensorcheck.core import words
from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import E8M0, Array, DType
from tensorcheck.core.report import Entry
from tensorcheck.core.wide import Norm
from tensorcheck.jobs import nonfinite
from tensorcheck.jobs.pipeline.flow import Flow, Results, without_missing
from tensorcheck.jobs.pipeline.run import Run, Step
from tensorcheck.jobs.pipeline.steps.cast import exclude_flag
from tensorcheck.numerics.cast import Overflow
from tensorcheck.numerics.decode import decode, flat
from tensorcheck.numerics.loss import Loss, loss_of
from tensorcheck.numerics.stats import Stats


def _losses(dtype: DType, missing: Array | None, trials: list[tuple[DType, float]], block: Array, box: Box) -> Results:
    values = flat(decode(without_missing(block, missing), dtype))
    return Results(loss_of(values, target, scale) for target, scale in trials)


def _is_scaled_in_practice(dtype: DType) -> bool:
    return dtype.kind == "float" and dtype.bits <= 8 and dtype is not E8M0


class Preview(Step):
    title = "cast"

    def __init__(self, targets: Sequence[DType], overflow: Overflow) -> None:
        self.targets, self.overflow = list(dict.fromkeys(targets)), overflow

    def plan(self, run: Run, entry: Entry) -> None:
        flows = run.changeable(self, casting=True)
        measured = {flow: flow.measured() for flow in flows}
        small = [target for target in self.targets if _is_scaled_in_practice(target)]
        if small:
            run.settle()  # A scale needs the tensor's largest value.
        readings = {}
        for flow in flows:
            absmax = float(measured[flow].value.stats.absmax)
            trials = [(target, 1.0) for target in self.targets] + [(t, absmax / t.largest or 1.0) for t in small]
            readings[flow] = flow.probe(partial(_losses, flow.dtype, flow.missing, trials), [Loss()] * len(trials))
        files = {flow.each.file for flow in run.flows}
        stored = [{tensor.tie or tensor: tensor.nbytes for tensor in file.tensors} for file in files]
        size = sum(sum(sizes.values()) for sizes in stored)

        def judge() -> None:
            norms = {flow: reading.value.stats.norm for flow, reading in measured.items()}
            entry.update(bytes=size, targets=[])
            for position, target in enumerate(self.targets):
                plain = {flow: reading.value[position] for flow, reading in readings.items()}
                at = len(self.targets) + small.index(target) if target in small else None
                scaled = {flow: reading.value[at] for flow, reading in readings.items() if at is not None}
                rows: list[Entry] = [
                    {"file": flow.path, "name": flow.name, "absmax": measured[flow].value.stats.absmax}
                    | _figures(plain[flow], scaled.get(flow), norms[flow])
                    for flow in flows
                ]
                totals = [reduce(Loss.merge, losses.values()) if losses else None for losses in (plain, scaled)]
                entry["targets"].append(
                    {
                        "dtype": target.name,
                        "bytes": size + sum(target.bytes_for(f.tensor.size) - f.tensor.nbytes for f in flows),
                        **_figures(totals[0] or Loss(), totals[1], Norm.over(norms.values())),
                        "exclude": [flow.name for flow in flows if plain[flow].overflow],
                        "tensors": sorted(rows, key=lambda row: (-row["overflow"], -row["relative_error"])),
                    }
                )
                if len(self.targets) > 1:  # With one, the cast itself follows and has the last word.
                    self._report(run, target, plain, {flow: measured[flow].value.stats for flow in flows})

        run.then(judge)
        run.report.notes.append("Only stored values were checked. Activations were not, and may still overflow")

    def _report(self, run: Run, target: DType, losses: dict[Flow, Loss], stats: dict[Flow, Stats]) -> None:
        for flow, loss in losses.items():
            if loss.overflow:
                held = nonfinite.counted(stats[flow]) or f"values up to {words.number(stats[flow].absmax)}"
                message = f"{target} cannot hold {words.count(loss.overflow, 'value')} (it has {held})"
                severity = "error" if self.overflow == "error" else "warning"
                run.find("overflow", severity, flow, f"{message}. Pass {exclude_flag(flow.name)}")  # type: ignore[arg-type]


def _figures(loss: Loss, scaled: Loss | None, norm: Norm) -> Entry:
    return {
        "overflow": loss.overflow,
        "flushed": loss.flushed,
        "relative_error": loss.error.relative_to(norm),
        "max_error": loss.largest_error,
        "scaled_relative_error": scaled.error.relative_to(norm) if scaled else None,
    }
