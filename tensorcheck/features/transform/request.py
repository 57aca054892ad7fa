"""What clip, cast or run is asked to do with files."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorcheck.core.errors import UsageError
from tensorcheck.features.transform.destination import Destination
from tensorcheck.features.transform.step import Settings, Step
from tensorcheck.policy.flags import SelectingFlags


@dataclass(frozen=True, kw_only=True)
class Request(SelectingFlags):
    command: str  # clip, cast or run
    paths: Sequence[str]
    steps: Sequence[Step]
    out: str | None = None
    in_place: bool = False
    force: bool = False
    everything: bool = False  # --all
    allow_fill: bool | None = None
    check_each: bool = False
    decode: bool = False
    message: str = ""  # The user's own words, to add to a failed check.

    @property
    def destination(self) -> Destination:
        if self.out is not None and self.in_place:
            raise UsageError("pass -o or --in-place, not both")
        return Destination(self.out, self.in_place, self.force)

    def settings(self) -> Settings:
        return Settings(
            policy=self.policy()._replace(
                allow_fill=bool(self.allow_fill), selection=self.selection(reads_dates=False)
            ),
            everything=self.everything,
            check_each=self.check_each,
            numbered=self.command == "run",
            writes=self.destination.writes,
        )
