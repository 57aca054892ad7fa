"""Steps that look, and change nothing."""

from tensorcheck.core import boxes
from tensorcheck.core.conditions import Condition
from tensorcheck.core.report import Entry
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import Tensor
from tensorcheck.jobs import listing
from tensorcheck.jobs.measure import entry_of, read_block
from tensorcheck.jobs.pipeline.run import Run, Step
from tensorcheck.numerics.decode import decode, to_json

_SHOWN = 8


class CheckNumerics(Step):
    title = "check numerics"

    def plan(self, run: Run, entry: Entry) -> None:
        run.forbid_nonfinite(run.flows, f"{self} found {{}}", run.allowed)


class Assert(Step):
    def __init__(self, condition: Condition) -> None:
        self.condition, self.title = condition, f"assert {condition.text}"

    def plan(self, run: Run, entry: Entry) -> None:
        watched = [(flow, flow.dtype, flow.measured()) for flow in run.flows]

        def judge() -> None:
            known = {"global_norm": listing.global_norm({flow.each: m.value.stats for flow, _, m in watched}).value}
            for flow, dtype, measured in watched[: 1 if self.condition.is_global else None]:
                if why := self.condition.failure(entry_of(flow.tensor, dtype, measured.value.stats) | known):
                    run.find(
                        "assert",
                        "error",
                        None if self.condition.is_global else flow,
                        f"step {self.number}, assert: {why}",
                    )

        run.then(judge)


class Print(Step):
    title = "print"

    def plan(self, run: Run, entry: Entry) -> None:
        watched = [(flow, flow.snapshot(), flow.tile, flow.measured()) for flow in run.flows]

        def show() -> None:
            entry["tensors"] = [
                {"file": flow.path, **entry_of(flow.tensor, now.dtype, measured.value.stats)}
                | {"values": _first_values(now, tile)}
                for flow, now, tile, measured in watched
            ]

        run.then(show)


def _first_values(tensor: Tensor, tile: boxes.Shape | None) -> list[object]:
    if not tensor.size:
        return []
    few = boxes.tile_of(tensor.shape, boxes.BLOCK_BYTES // _SHOWN)
    block = read_block(tensor.source, next(boxes.grid(boxes.whole(tensor.shape), tile or few)), Fetcher())
    return list(to_json(decode(boxes.part(block, boxes.whole(few)), tensor.dtype).reshape(-1)))
