"""The Tracer: it knows a program's steps and the origin of each NaN and Inf, and stops the program at the first harm.

It imports no framework. A back end tells it what the program does.
"""

import os
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from tensorcheck.core import words
from tensorcheck.core.errors import cause_of
from tensorcheck.core.findings import Severity
from tensorcheck.tracing.backend import Backend
from tensorcheck.tracing.blame import Blame
from tensorcheck.tracing.clock import Clock
from tensorcheck.tracing.events import (
    Birth,
    Cause,
    Found,
    Kind,
    NoGradient,
    Output,
    Priority,
    Replayed,
    Sighting,
    Stalled,
    Traced,
    Trail,
    Unseen,
    Where,
)
from tensorcheck.tracing.functions import Test
from tensorcheck.tracing.harm import JUDGED_AT_EXIT, is_narrow_overflow, severity_of
from tensorcheck.tracing.learning import Learning, wasted
from tensorcheck.tracing.sites import place_of

ENDLESS_SKIPS = 10  # A loss scaler has given up after this many skips in a row, if no smaller scale would help.
_HOPELESS_SCALE = 2.0**-4  # Gradients that overflow even below this scale are not too large because of it.


class OutputObserver(Protocol):
    """Is shown what each module returns."""

    def wants(self, step: int) -> bool: ...

    def add(self, module: Hashable, path: str, outputs: Sequence[Output], step: int) -> None: ...


class Program(Protocol):
    """What the tracer needs of the process that it runs in."""

    rank: int | None
    is_child: bool  # Whether another process of the program has started this one.

    def is_accepted(self, traced: Traced) -> bool: ...

    def harm_seen(self, traced: Traced, *, is_certain: bool) -> None:
        """It may raise, to stop the program. The harm is not certain if a later test could still excuse it."""

    def changed(self) -> None:
        """The tracer knows something new that must outlive the process."""

    def step_failed(self, inputs: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        """The guard has found the first bad step. These are its tensors, and the weights that are still sound."""

    def handed_over_by_others(self) -> Sequence[Found]:
        """The values that the program's other processes have given to a library, and so perhaps to this process."""


class Tracer:
    def __init__(
        self,
        program: Program,
        steps: range | None = None,
        observers: Sequence[OutputObserver] = (),
        first_step: int = 0,
    ) -> None:
        """It checks only `steps`, if they are given."""
        self.program, self._steps, self._observers = program, steps, observers
        self.backends: list[Backend] = []
        self.clock, self.learning = Clock(first_step), Learning()
        self.blame = Blame(self.clock, self._born, self.trail_from_outside)
        self.folder = os.getcwd()
        self.origins: dict[Hashable, Traced] = {}
        self.doubts: dict[tuple[Hashable, Test], Traced] = {}  # These count at exit, unless the program tests them.
        self.tested: set[tuple[Hashable, Test]] = set()
        self.handed_over: dict[Kind, Trail] = {}  # The latest values that the program has given to a library.
        self.hand_overs = 0  # How many there have been.
        self._handing_thread = 0
        self.unseen: set[Unseen] = set()
        self.errors: list[str] = []
        self.idle: list[Stalled | NoGradient] = []  # Parameters that do not learn.
        self.replayed: Replayed | None = None
        self.has_models = self.is_resting = self.is_replaying = False
        self._replayed_harms: list[Traced] = []
        self.skips = self.skips_in_a_row = 0
        self._skipped_for: Sighting | None = None
        self._has_applied = self._has_ended = False
        self._outputs: dict[Hashable, Sighting] = {}  # Bad ones, which count if the program never trains.
        self._tick()

    def forget_findings(self) -> None:
        """In a forked process, whose parent reports them."""
        for found in (self.origins, self.doubts, self.tested, self.handed_over, self.unseen, self._outputs, self.idle):
            found.clear()
        self.learning, self._observers, self.skips = Learning(), (), 0
        self._tick()

    def _tick(self) -> None:
        self.step = self.clock.step
        self.is_checking = not self.is_resting and (self._steps is None or self.step in self._steps)
        self.wants_outputs = self.is_checking and any(each.wants(self.step) for each in self._observers)

    @property
    def has_failed(self) -> bool:
        harms = (each for each in list(self.origins.values()) if each.severity == "error")
        return not all(map(self.program.is_accepted, harms))

    def sighting(self, found: Found, where: Where, name: str = "", *, is_in_array: bool = False) -> Sighting:
        return Sighting(found.trail, found.kind, where, name, self.blame.sites.here(), self.step, is_in_array)

    def _traced(self, sighting: Sighting, severity: Severity) -> Traced:
        trail, birth = sighting.trail, sighting.trail.birth
        step = birth.step
        if birth.phase == "input" or (self.clock.is_inference and not birth.site.module):
            step = sighting.step if trail.entered is None else trail.entered  # Data is made before its step begins.
        return Traced(sighting, severity, step, *place_of(birth.site, self.folder), self.program.rank)

    def record(self, sighting: Sighting, severity: Severity) -> None:
        if keep_origin(self.origins, self._traced(sighting, severity)):
            self.program.changed()

    def fail(self, sighting: Sighting) -> None:
        self.record(sighting, "error")
        traced = self._traced(sighting, "error")
        if self.is_replaying:
            self._replayed_harms.append(traced)
        else:
            self._stop_at(traced)

    def _stop_at(self, traced: Traced) -> None:
        if not (self._has_ended or self.program.is_accepted(traced)):
            self.program.harm_seen(traced, is_certain=True)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """No step is counted, and a harm stops the program only at the end, when its state has been restored."""
        if self.is_replaying:
            yield
            return
        learning, self.learning, self.is_replaying, self._replayed_harms = self.learning, Learning(), True, []
        try:
            yield
        finally:
            self.learning, self.is_replaying = learning, False
        for traced in self._replayed_harms:
            self._stop_at(traced)

    @property
    def has_replayed_harm(self) -> bool:
        return bool(self._replayed_harms)

    def rest(self, is_resting: bool) -> None:
        """While it rests, the guard watches the program in its place."""
        self.is_resting = is_resting
        self._tick()

    def doubt(self, sighting: Sighting) -> None:
        """For a harm that a test of the value would excuse, even a later one."""
        if not (severity := severity_of(sighting)):
            return
        key = sighting.trail.birth.identity, Test.for_kind(sighting.kind)
        known, traced = self.doubts.get(key), self._traced(sighting, severity)
        if known and not _says_more(traced, known):
            return
        self.doubts[key] = traced
        self.program.changed()
        if severity == "error" and key not in self.tested and not self.program.is_accepted(traced):
            self.program.harm_seen(traced, is_certain=False)

    def value_tested(self, found: Found, test: Test) -> None:
        """The program asks whether a value is NaN or Inf, and so expects that it may be."""
        trail, key = found.trail, (found.trail.birth.identity, Test.for_kind(found.kind))
        if key[1] not in test or trail.priority is Priority.HARMLESS:
            return
        if key not in self.tested:
            self.tested.add(key)
            self.program.changed()
        if trail.has_reached_gradient:
            self.learning.gradients_spoiled(self.sighting(found, Where.WASTED_STEPS))
        elif self.clock.has_optimizer and (trail.priority is Priority.COMPUTED or trail.is_computed_with):
            self.learning.tested(self.sighting(found, Where.WASTED_STEPS), counts_births=not self.has_models)

    def hand_over(self, found: Found) -> None:
        """The program gives a value to a library, from which it may come back in a new array, or in another process."""
        known, self.hand_overs = self.handed_over.get(found.kind), self.hand_overs + 1
        self._handing_thread = threading.get_ident()
        if known is None or found.trail.priority >= known.priority:
            self.handed_over[found.kind] = found.trail
            if known is None or known.birth.identity != found.trail.birth.identity:
                self.program.changed()

    def library_returned(self, hand_overs_before: int) -> None:
        """What it was handed during the call is accounted for. But another thread's result may be fetched later."""
        if self.hand_overs > hand_overs_before and self._handing_thread == threading.get_ident():
            self.handed_over.clear()

    def trail_from_outside(self, kind: Kind) -> Trail | None:
        """For a value without a trail: that of the likeliest one that went into a library. Inf may turn into NaN."""
        given = [Found(*each) for each in self.handed_over.items()] or self.program.handed_over_by_others()
        fitting = [each for each in given if each.kind == kind or each.trail.priority is Priority.COMPUTED]
        best = max(fitting, key=lambda each: (each.kind == kind, each.trail.priority), default=None)
        return best.trail if best else None

    def _born(self, birth: Birth) -> None:
        if is_narrow_overflow(birth):
            self.record(Sighting(Trail(birth), birth.kind, Where.NOWHERE, "", birth.site, birth.step), "warning")

    def sighted(self, sighting: Sighting) -> None:
        severity = severity_of(sighting)
        if severity is None:
            return
        if sighting.where in JUDGED_AT_EXIT:
            self.doubt(sighting)
        elif sighting.where is Where.TRAINING_OUTPUT:
            self._outputs.setdefault(sighting.trail.birth.identity, sighting)
        elif severity == "warning" or (sighting.where is Where.GRADIENT and self.clock.has_updated):
            self.record(sighting, "warning")
        else:
            self.fail(sighting)

    def scaler_updated(self, scale: float, skipped_for: Sighting | None) -> None:
        if skipped_for is None:
            self.skips_in_a_row, self._skipped_for, self._has_applied = 0, None, True
            return
        if not self._skipped_for or self._skipped_for.trail.birth.identity != skipped_for.trail.birth.identity:
            self._skipped_for = skipped_for
        self.skips, self.skips_in_a_row = self.skips + 1, self.skips_in_a_row + 1
        if self.skips_in_a_row >= ENDLESS_SKIPS and (scale < _HOPELESS_SCALE or _ignores_scale(skipped_for)):
            self.fail(self._skipping(self._skipped_for))

    def judge_last_skips(self, cause: Sighting | None) -> None:
        """When the program has ended, and a loss scaler has skipped its last steps."""
        is_repeated = self.skips_in_a_row > 1
        if cause and _ignores_scale(cause) and (is_repeated or not self._has_applied):
            self.record(self._skipping(cause), "error" if is_repeated and not self._has_applied else "warning")

    def _skipping(self, sighting: Sighting) -> Sighting:
        return sighting._replace(where=Where.SCALER, name=f"{words.count(self.skips_in_a_row, 'step')} in a row")

    def module_finished(self, module: Hashable, path: str, outputs: Sequence[Output]) -> None:
        for observer in self._observers:
            if outputs and observer.wants(self.step):
                observer.add(module, path, outputs, self.step)

    def missed(self, what: Unseen) -> None:
        if what not in self.unseen:
            self.unseen.add(what)
            self.program.changed()

    def could_not_follow(self, error: Exception) -> None:
        if not self.errors:
            file, line = place_of(self.blame.sites.here(), self.folder)
            self.errors.append(f"the tracer could not follow the values at {file}:{line}: {cause_of(error)}")
            self.program.changed()

    def optimizer_made(self) -> None:
        self.clock.optimizer_made()
        self._tick()

    def update_began(self, optimizer: Hashable) -> None:
        self.clock.update_began(optimizer)
        self._tick()

    def update_ended(self, optimizer: Hashable) -> None:
        self.clock.update_ended(optimizer)
        self._tick()

    def backward_ended(self) -> None:
        if not self.is_replaying:
            self.clock.backward_ended()
            self._tick()

    def training_pass_began(self) -> None:
        self.has_models = True
        self.learning.attempt_began()

    def inference_began(self, model: Hashable) -> None:
        if not self.is_replaying:
            self.clock.inference_began(model)
            self._tick()

    def note_end(self) -> None:
        """The program has ended, so there is nothing left to stop at a harm."""
        self._has_ended = True

    def program_ended(self, *, is_whole: bool) -> None:
        """What was in doubt is now known."""
        self.note_end()
        self.learning.attempt_began()
        if streak := self.learning.wasted.up_to_the_end():
            steps, cause = streak
            self.record(wasted(cause, steps), "error")
        self.judge_last_skips(self._skipped_for)
        if self.clock.has_optimizer and not self.clock.has_backward and is_whole:  # It has skipped every batch.
            for sighting in self._outputs.values():
                self.record(sighting._replace(where=Where.OUTPUT), "warning")
        if self.clock.is_inference and is_whole:
            for sighting in self._outputs.values():
                self.record(sighting._replace(where=Where.OUTPUT), "error")


def keep_origin(origins: dict[Hashable, Traced], traced: Traced) -> bool:
    """Keeps each origin once, with the first of its worst harms. Returns whether this one is that."""
    identity = traced.sighting.trail.birth.identity
    if identity in origins and not _says_more(traced, origins[identity]):
        return False
    origins.pop(identity, None)  # The order is that of the harms.
    origins[identity] = traced
    return True


def _says_more(traced: Traced, known: Traced) -> bool:
    def weight(each: Traced) -> tuple[bool, bool, bool]:
        where = each.sighting.where
        return each.severity == "error", where is not Where.NOWHERE, where is not Where.PYTHON

    return weight(traced) > weight(known)


def _ignores_scale(sighting: Sighting) -> bool:
    """A fused op can turn its own overflow into NaN, so only a pole, or what the forward pass made, is sure to."""
    birth = sighting.trail.birth
    is_division = birth.cause is Cause.INVALID and birth.function == "div"
    return not birth.scaled or birth.cause is Cause.POLE or is_division
