"""Gives each NaN and Inf in an op's results a trail: that of an operand, or a new one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tensorcheck.tracing import births, functions
from tensorcheck.tracing.clock import Clock
from tensorcheck.tracing.events import Birth, Cause, Found, Hop, Kind, Priority, Trail
from tensorcheck.tracing.marks import Marks
from tensorcheck.tracing.masks import Masks
from tensorcheck.tracing.sites import Sites, Situation
from tensorcheck.tracing.values import Call, Mask, Operand, Values

# A value is given a sample only this soon after its birth, as later ops spread it over the whole batch.
_HOPS_TO_A_BATCH = 4


class _Source(NamedTuple):
    """One kind of NaN or Inf in an operand."""

    kind: Kind
    trail: Trail
    operand: Operand


class Blame:
    def __init__(
        self, clock: Clock, on_birth: Callable[[Birth], None], from_outside: Callable[[Kind], Trail | None]
    ) -> None:
        """`from_outside` knows the trail of a value that another framework or process has computed, if there is one."""
        self.clock, self._on_birth, self._from_outside = clock, on_birth, from_outside
        self.batch_size: int | None = None  # Of the model's latest call.
        self.sites = Sites()  # A back end that knows of backward passes puts its own here.
        self.marks, self.masks = Marks(), Masks()
        # Storages that other ranks write to, with the collective's name and what this rank gave to it.
        self.received: WeakKeyDictionary[Any, tuple[str, Sequence[Found]]] = WeakKeyDictionary()
        self.is_scaling = False  # Whether a scaler is multiplying the loss.
        self.is_scaled = False  # Whether the gradients come from such a loss.
        self.nonfinite_count = 0  # Harmless masks are not counted. While it is 0, the checks for harm are skipped.
        self.latest: Found | None = None
        self.latest_step = 0

    def look_into(self, array: Values, reader: str, as_read: Values | None = None) -> list[Found]:
        """What has no trail yet came from outside, and `reader` is the first to meet it."""
        found = []
        for part, earlier in zip(array.parts(), (as_read or array).parts(), strict=False):
            for kind in earlier.kinds():
                trail = self.marks.trail_of(part, kind, earlier)
                if trail is None:
                    trail = self._arrival(part, earlier, kind, reader)
                    trail = self._mark(part, kind, trail)
                found.append(Found(kind, trail))
        return found

    def arrived(self, array: Values, op: str, *, keeps_marks: bool) -> None:
        """An array that is made of values from outside. A single value is a number in the program.

        If it `keeps_marks`, it only takes over memory that may have its trails already.
        """
        for part in array.parts():
            for kind in part.kinds():
                if keeps_marks and self.marks.trail_of(part, kind):
                    continue
                trail = self._arrival(part, part, kind, "new tensor")
                if not array.shape and not keeps_marks:
                    trail = Trail(self._as_literal(part, kind, op))
                self._mark(part, kind, trail)

    def _as_literal(self, part: Values, kind: Kind, op: str) -> Birth:
        at = self.sites.situation(op)._replace(op="new tensor")
        return self._birth(at, at.op, [], kind, Cause.LITERAL, part, part.where(kind))

    def adopt(self, array: Values, found: Found) -> None:
        """An array is made of values that have a trail already."""
        for part in array.parts():
            if found.kind in part.kinds():
                self._mark(part, found.kind, found.trail)

    def examine(self, call: Call) -> None:
        """After an op whose results may hold NaN or Inf."""
        bad = [(result, part, kind) for result in call.results for part in result.parts() for kind in part.kinds()]
        if not bad:
            return
        at = self.sites.situation(call.name)
        sources = [source for operand in call.operands for source in self._sources(operand, call.name)]
        for result, part, kind in bad:
            aligned = part is result and births.are_aligned(call, result)
            source, fresh = _choose(call, part, kind, sources, aligned)
            if source is None:
                trail = self._born(call, at, part, kind, sources, fresh, aligned)
                if result is call.results[0]:
                    self._on_birth(trail.birth)
            elif source.operand.array is result and source.kind == kind and not aligned:
                continue  # It is where it was, and the marks that it has are finer.
            else:
                hop = Hop(at.phase, at.op, kind, at.site, self.clock.step)
                trail = source.trail.extended(hop, computes_with=_computes_with(call, source))
            self._mark(part, kind, trail)

    def _arrival(self, part: Values, as_read: Values, kind: Kind, reader: str) -> Trail:
        collective, sent = self.received.get(part.storage(), ("", ()))
        own = [each.trail for each in sent if each.kind == kind or kind == "nan"]  # Inf - Inf is NaN.
        if own:
            return own[0]
        if not collective and (known := self._from_outside(kind)) and known.priority is Priority.COMPUTED:
            return known
        situation = Situation("input", collective or reader, self.sites.situation(reader).site)
        cause = Cause.RECEIVED if collective else Cause.INPUT
        return Trail(self._birth(situation, reader, [], kind, cause, as_read, as_read.where(kind)))

    def _birth(
        self, at: Situation, function: str, operands: Sequence[str], kind: Kind, cause: Cause, part: Values, bad: Mask
    ) -> Birth:
        return Birth(
            phase=at.phase,
            op=at.op,
            function=function,
            operands=operands,
            kind=kind,
            cause=cause,
            site=at.site,
            step=self.clock.step,
            index_=part.first(bad),
            bad=part.count(bad),
            size=math.prod(part.shape),
            dtype=part.dtype,
            scaled=self.is_scaling or (self.is_scaled and at.phase == "backward"),
        )

    def _mark(self, part: Values, kind: Kind, trail: Trail) -> Trail:
        is_suspect = trail.priority > Priority.HARMLESS
        is_batch = part.shape[:1] == (self.batch_size,) and trail.birth.phase != "optimizer"
        if is_suspect and is_batch and trail.sample is None and len(trail.hops) < _HOPS_TO_A_BATCH:
            trail = trail._replace(sample=part.first(part.where(kind))[0])
        self.marks.add(part, kind, trail)
        if is_suspect or (trail.is_mask and kind == "+inf"):
            self.nonfinite_count += 1
        if is_suspect:
            self.latest, self.latest_step = Found(kind, trail), self.clock.step
        return trail

    def _sources(self, operand: Operand, reader: str) -> list[_Source]:
        if operand.array is None:
            return []
        if operand.as_read:
            return [_Source(*each, operand) for each in self.look_into(operand.array, reader, operand.as_read)]
        parts = operand.array.parts()
        known = [_Source(*each, operand) for part in parts for each in self.marks.trails(part)]
        if not known and any(part.storage() in self.received for part in parts):
            return [_Source(*each, operand) for each in self.look_into(operand.array, reader)]
        return known

    def _born(
        self,
        call: Call,
        at: Situation,
        part: Values,
        kind: Kind,
        sources: Sequence[_Source],
        fresh: Mask,
        aligned: bool,
    ) -> Trail:
        bad = part.where(kind) if fresh is None else fresh
        numbers = births.numbers_at(call.operands, part.shape, part.first(bad)) if aligned else None
        cause = births.cause_of(call, kind, numbers, self.masks)
        birth = self._birth(at, call.function, births.shown(call.operands, numbers), kind, cause, part, bad)
        masks = [source.trail.birth._replace(from_mask=None) for source in sources if source.kind != "nan"]
        return Trail(birth._replace(from_mask=masks[0]) if masks and kind == "nan" and fresh is None else birth)


def _choose(
    call: Call, part: Values, kind: Kind, sources: Sequence[_Source], aligned: bool
) -> tuple[_Source | None, Mask]:
    """The operand to blame for the result's values of one kind. Or none, and perhaps where they are new."""
    same = [source for source in sources if source.kind == kind]
    if len(same) == len(sources) == 1 and same[0].trail.is_mask:
        return same[0], None  # What healthy models do in every layer.
    if aligned and sources:
        bad = part.where(kind)
        sources = [each for each in sources if _may_overlap(each, bad)]
        same = [source for source in sources if source.kind == kind]
        if sources and max(each.trail.priority for each in sources) < Priority.COMPUTED:
            fresh = _unexplained(bad, sources)
            if fresh is not None and not any(each.trail.is_mask for each in same):
                return None, fresh
    return _likeliest(call, kind, sources), None


def _likeliest(call: Call, kind: Kind, sources: Sequence[_Source]) -> _Source | None:
    """The oldest among those of the highest priority. An Inf is blamed for a NaN only if no NaN could be."""
    suspects = [source for source in sources if source.kind == kind]
    if kind != "nan" or all(each.trail.priority is Priority.HARMLESS for each in suspects):
        suspects += [each for each in sources if each.kind != "nan" and _explains(call, each, kind)]
    return max(suspects, key=lambda each: (each.trail.priority, -each.trail.birth.step), default=None)


def _may_overlap(source: _Source, bad: Mask) -> bool:
    as_read = source.operand.as_read
    return as_read is None or bool((as_read.where(source.kind, beside=bad) & bad).any())


def _unexplained(bad: Mask, sources: Sequence[_Source]) -> Mask:
    """The bad values at which no operand was bad, or None if there are none for certain."""
    for source in sources:
        if source.operand.as_read is None:
            return None
        bad = bad & ~source.operand.as_read.where(source.kind, beside=bad)
    return bad if bad.any() else None


def _explains(call: Call, source: _Source, kind: Kind) -> bool:
    """Whether an Inf is to blame for a value of another kind. A mask is not: the op that misuses it is."""
    is_mask = source.trail.is_mask or (
        source.trail.birth.cause is Cause.INPUT and source.kind == "-inf" and "softmax" in call.function
    )
    if not is_mask or _computes_with(call, source):
        return True
    return kind != "nan" and call.function not in functions.ADD_A_MASK


def _computes_with(call: Call, source: _Source) -> bool:
    """Whether the op computes with the value, in a way that no mask or placeholder is used."""
    if source.kind == "nan" or source.trail.birth.cause is Cause.UNINITIALISED:
        return call.function not in functions.MOVE
    is_averaged_log = source.trail.birth.function == "log" and call.function in ("mean", "sum")
    if is_averaged_log or call.function.startswith("nll_loss"):  # It is a loss now.
        return not call.results[0].shape
    is_added_mask = call.function in functions.ADD_A_MASK and source.operand is call.operands[0]
    return call.function in functions.MIX and not is_added_mask
