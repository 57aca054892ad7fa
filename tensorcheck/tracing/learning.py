"""Notices a run that goes on, and has stopped learning because of a NaN or Inf that it keeps out of its weights."""

from tensorcheck.tracing.events import Sighting, Where

WASTED_STEPS = 10  # A run has stopped learning if this many steps in a row, up to its last, were wasted.


class Learning:
    """Follows a run attempt by attempt. An attempt is a forward pass, and whatever the program then does with it."""

    def __init__(self) -> None:
        self.wasted_in_a_row = 0
        self.cause: Sighting | None = None  # Of the first of those.
        self._tested: Sighting | None = None
        self._spoiled: Sighting | None = None
        self._has_backward = False

    def attempt_began(self) -> None:
        """Judges the attempt before. One in which nothing happened does not count either way."""
        skipped_for = None if self._has_backward else self._tested
        if cause := self._spoiled or skipped_for:
            self.cause = self.cause or cause
            self.wasted_in_a_row += 1
        elif self._has_backward:
            self.wasted_in_a_row, self.cause = 0, None
        self._tested, self._spoiled, self._has_backward = None, None, False

    def tested(self, sighting: Sighting, *, counts_births: bool) -> None:
        """The program may skip this batch. Where no model shows its attempts, each new birth stands for one."""
        is_new_birth = self._tested is not None and self._tested.trail.birth is not sighting.trail.birth
        if counts_births and (is_new_birth or (self._has_backward and not self._spoiled)):
            self.attempt_began()
        self._tested = self._tested or sighting

    def backward_began(self) -> None:
        if self._has_backward:
            self.attempt_began()
        self._has_backward = True

    def gradients_spoiled(self, sighting: Sighting) -> None:
        """They hold NaN or Inf, or are scaled by an infinite norm. Whatever is done with them, this step is lost."""
        self._spoiled = self._spoiled or sighting

    @property
    def has_stopped(self) -> bool:
        return self.wasted_in_a_row >= WASTED_STEPS


def wasted(cause: Sighting, steps: int) -> Sighting:
    return cause._replace(where=Where.WASTED_STEPS, name=f"the last {steps:,} steps")
