"""Notices a run that goes on, and has stopped learning because of a NaN or Inf that it keeps out of its weights."""

from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from tensorcheck.tracing.events import Sighting, Where

WASTED_STEPS = 10  # A run has stopped learning if this many steps in a row, up to its last, were wasted.


Cause = TypeVar("Cause")


class Streak(NamedTuple):
    steps: int
    latest_attempt: int


class WastedSteps(Generic[Cause]):
    """Counts the wasted attempts in a row: of the whole run, and at each call of backward.

    So a GAN whose generator has stopped learning is found, though its discriminator goes on.
    """

    def __init__(self) -> None:
        self._attempts = 0
        self._streaks: dict[Hashable, tuple[Streak, Cause]] = {}

    def note(self, place: Hashable, cause: Cause | None, *, keeps_first_cause: bool = True) -> None:
        """An attempt without a cause has not been wasted."""
        self._attempts += 1
        for key in {None, place}:
            streak, first_cause = self._streaks.pop(key, (Streak(0, 0), cause))
            if cause and first_cause:
                self._streaks[key] = (
                    Streak(streak.steps + 1, self._attempts),
                    first_cause if keeps_first_cause else cause,
                )

    @property
    def has_begun(self) -> bool:
        """Whether the latest attempt was wasted."""
        return None in self._streaks

    def up_to_the_end(self) -> tuple[int, Cause] | None:
        """The longest streak that shows that the run has stopped learning, with its cause."""
        found = [
            (streak.steps, cause)
            for streak, cause in self._streaks.values()
            if streak.steps >= WASTED_STEPS and self._attempts - streak.latest_attempt < WASTED_STEPS
        ]
        return max(found, key=lambda each: each[0], default=None)


class Learning:
    """Follows a run attempt by attempt. An attempt is a forward pass, and whatever the program then does with it."""

    def __init__(self) -> None:
        self.wasted = WastedSteps[Sighting]()
        self._place: Hashable = None  # Of the attempt's call of backward.
        self._tested: Sighting | None = None
        self._spoiled: Sighting | None = None
        self._has_backward = False

    def attempt_began(self) -> None:
        """Judges the attempt before. One in which nothing happened does not count either way."""
        skipped_for = None if self._has_backward else self._tested
        if (cause := self._spoiled or skipped_for) or self._has_backward:
            self.wasted.note(self._place if self._has_backward else None, cause)
        self._tested, self._spoiled, self._has_backward = None, None, False

    def tested(self, sighting: Sighting, *, counts_births: bool) -> None:
        """The program may skip this batch. Where no model shows its attempts, each new birth stands for one."""
        is_new_birth = self._tested is not None and self._tested.trail.birth is not sighting.trail.birth
        if counts_births and (is_new_birth or (self._has_backward and not self._spoiled)):
            self.attempt_began()
        self._tested = self._tested or sighting

    def backward_began(self, place: Hashable = None) -> None:
        if self._has_backward:
            self.attempt_began()
        self._has_backward, self._place = True, place

    def gradients_spoiled(self, sighting: Sighting) -> None:
        """They hold NaN or Inf, or are scaled by an infinite norm. Whatever is done with them, this step is lost."""
        self._spoiled = self._spoiled or sighting


def wasted(cause: Sighting, steps: int) -> Sighting:
    return cause._replace(where=Where.WASTED_STEPS, name=f"the last {steps:,} steps")
