"""A tensor's figures over a run, and what counts as a warning sign in them."""

import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tensorcheck.checks.runs import Jump, Size
from tensorcheck.jobs.timeline.results import SeriesEntry
from tensorcheck.jobs.timeline.slots import Owner

JUMP, JUMP_OF_SQUARES = 100, 1000
STANDS_OUT = 10  # Times the usual size.
_SQUARES = re.compile(r"_sq$|square|velocity|\bnu\b|\bsum$")


@dataclass
class Series:
    key: str
    role: str
    owner: Owner | None = None
    sizes: dict[int, Size] = field(default_factory=dict)  # By the checkpoint's position.
    bad: dict[int, int] = field(default_factory=dict)  # The NaN and Inf that fail, where there are any.
    peak: Size = field(default_factory=Size)
    nonzero: int = 0  # In how many checkpoints so far.
    jumped: bool = False

    @property
    def kind(self) -> str:
        """Tensors of one kind have values of about one size."""
        return self.key.rpartition(".")[2] if self.role == "optimizer" else self.role

    def record(self, position: int, now: Size) -> None:
        self.sizes[position] = now
        self.peak = Size(max(self.peak.absmax, now.absmax), max(self.peak.l2, now.l2))
        self.nonzero += bool(now.absmax)

    def is_sign(self, jump: Jump, typical: Mapping[str, float]) -> bool:
        if self.role not in ("data", "optimizer") or not all(jump.before):
            return False
        limit = JUMP_OF_SQUARES if self.role == "optimizer" and _SQUARES.search(self.key) else JUMP
        floor = 0.0
        if self.nonzero < 2:  # What has only just left zero may grow at any rate, until it is well beyond its kind.
            floor = limit / STANDS_OUT
        elif self.role == "optimizer":  # So may this, which for some parameters is only rounding noise.
            floor = STANDS_OUT
        return jump.ratio >= limit and jump.now.absmax >= floor * typical[self.kind]

    def entry(self, length: int) -> SeriesEntry:
        sizes = [self.sizes.get(position) for position in range(length)]
        return SeriesEntry(
            name=self.key,
            role=self.role,
            jumped=self.jumped,
            parameter=self.owner.parameter if self.owner else None,
            inferred=bool(self.owner and self.owner.inferred),
            absmax=[size.absmax if size else None for size in sizes],
            l2=[size.l2 if size else None for size in sizes],
            nonfinite=[self.bad.get(position, 0) if size else None for position, size in enumerate(sizes)],
        )


def typical_sizes(everything: Iterable[Series]) -> dict[str, float]:
    sizes: dict[str, list[float]] = {}
    for series in everything:
        sizes.setdefault(series.kind, []).append(series.peak.absmax)
    return {kind: statistics.median_high(each) for kind, each in sizes.items()}
