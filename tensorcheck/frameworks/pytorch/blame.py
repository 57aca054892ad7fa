"""Gives each NaN and Inf in an op's results a trail: that of an operand, or a new one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from tensorcheck.core.trails import Birth, Cause, Hop, Kind, Listener, Trail
from tensorcheck.frameworks.pytorch import births, ops, values
from tensorcheck.frameworks.pytorch.births import Operand
from tensorcheck.frameworks.pytorch.marks import Marks
from tensorcheck.frameworks.pytorch.masks import Masks
from tensorcheck.frameworks.pytorch.sites import Sites, Situation

_COMPUTED = 3  # The most suspicion.


class Found(NamedTuple):
    kind: Kind
    trail: Trail


class _Source(NamedTuple):
    kind: Kind
    trail: Trail
    operand: Operand


class Blame:
    def __init__(self, listener: Listener, sites: Sites) -> None:
        self.listener, self.sites = listener, sites
        self.marks, self.masks = Marks(), Masks()
        self.received: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # Storages that other ranks write to.
        self.is_scaling = False  # Whether a scaler is multiplying the loss.
        self.is_scaled = False  # Whether the gradients come from such a loss.
        self.news = 0  # Counts the suspect values, so that nobody searches while there are none.
        self.latest: Found | None = None
        self.latest_step = 0

    def look_into(self, tensor: Any, reader: str, seen: Any = None) -> list[Found]:
        """What has no trail yet came from outside, and `reader` is the first to meet it."""
        found = []
        for part, earlier in zip(values.parts(tensor), values.parts(tensor if seen is None else seen), strict=False):
            for kind in values.kinds_in(earlier):
                trail = self.marks.trail_of(part, kind, earlier)
                if trail is None:
                    trail = Trail(self._arrival(part, earlier, kind, reader))
                    self._mark(part, kind, trail)
                found.append(Found(kind, trail))
        return found

    def _arrival(self, part: Any, seen: Any, kind: Kind, reader: str) -> Birth:
        collective = self.received.get(part.untyped_storage())
        situation = Situation("input", collective or reader, self.sites.situation(reader).site)
        cause = Cause.RECEIVED if collective else Cause.INPUT
        return self._birth(situation, reader, [], kind, cause, seen, values.where(seen, kind))

    def _birth(
        self, at: Situation, function: str, operands: Sequence[str], kind: Kind, cause: Cause, part: Any, bad: Any
    ) -> Birth:
        return Birth(
            phase=at.phase,
            op=at.op,
            function=function,
            operands=operands,
            kind=kind,
            cause=cause,
            site=at.site,
            step=self.listener.step,
            index_=values.first(bad),
            bad=int(bad.count_nonzero()),
            size=part.numel(),
            dtype=str(part.dtype).removeprefix("torch."),
            scaled=self.is_scaling or (self.is_scaled and at.phase == "backward"),
        )

    def _mark(self, part: Any, kind: Kind, trail: Trail) -> None:
        self.marks.add(part, kind, trail)
        if trail.suspicion or (trail.is_mask and kind == "+inf"):
            self.news += 1
        if trail.suspicion:
            self.latest, self.latest_step = Found(kind, trail), self.listener.step

    def arrived(self, op: ops.Op, tensor: Any) -> None:
        """A tensor made of NumPy's or a file's values. A single one is a number in the program."""
        for part in values.parts(tensor):
            for kind in values.kinds_in(part):
                if op.function == "set" and self.marks.trail_of(part, kind):
                    continue
                birth = self._arrival(part, part, kind, "new tensor")
                if not tensor.ndim and op.function != "set":
                    birth = birth._replace(phase=self.sites.situation(op.name).phase, cause=Cause.LITERAL)
                self._mark(part, kind, Trail(birth))

    def examine(self, op: ops.Op, call: ops.Call, earlier: Mapping[int, Any]) -> None:
        """`earlier` has, by id, a copy of each tensor that the op has written to, or None."""
        bad = [(result, part, values.kinds_in(part)) for result in call.results for part in values.parts(result)]
        if not any(kinds for _, _, kinds in bad):
            return
        at = self.sites.situation(op.name)
        operands = [Operand(each, earlier.get(id(each), each)) for each in call.operands]
        sources = [source for operand in operands for source in self._sources(operand, op.name)]
        for result, part, kinds in bad:
            aligned = part is result and births.are_aligned(op, operands, result)
            for kind in kinds:
                source, fresh = _choose(op, part, kind, sources, operands, aligned)
                if source is None:
                    trail = self._born(op, at, part, kind, operands, sources, fresh, aligned)
                    if result is call.results[0]:
                        self.listener.born(trail.birth)
                elif source.operand.given is result and source.kind == kind and not aligned:
                    continue  # It is where it was, and the marks that it has are finer.
                else:
                    hop = Hop(at.phase, at.op, kind, at.site, self.listener.step)
                    trail = source.trail.extended(hop, spends=_spends(op, source, operands))
                self._mark(part, kind, trail)

    def _sources(self, operand: Operand, reader: str) -> list[_Source]:
        if not operand.is_tensor:
            return []
        if operand.seen is not None:
            return [_Source(*each, operand) for each in self.look_into(operand.given, reader, operand.seen)]
        parts = values.parts(operand.given)
        known = [_Source(*each, operand) for part in parts for each in self.marks.trails(part)]
        if not known and any(part.untyped_storage() in self.received for part in parts):
            return [_Source(*each, operand) for each in self.look_into(operand.given, reader)]
        return known

    def _born(
        self,
        op: ops.Op,
        at: Situation,
        part: Any,
        kind: Kind,
        operands: Sequence[Operand],
        sources: Sequence[_Source],
        fresh: Any,
        aligned: bool,
    ) -> Trail:
        bad = values.where(part, kind) if fresh is None else fresh
        numbers = births.numbers_at(operands, part.shape, values.first(bad)) if aligned else None
        cause = births.cause_of(op, kind, operands, numbers, self.masks)
        birth = self._birth(at, op.function, births.shown(operands, numbers), kind, cause, part, bad)
        masks = [source.trail.birth._replace(met=None) for source in sources if source.kind != "nan"]
        return Trail(birth._replace(met=masks[0]) if masks and kind == "nan" and fresh is None else birth)


def _choose(
    op: ops.Op, part: Any, kind: Kind, sources: Sequence[_Source], operands: Sequence[Operand], aligned: bool
) -> tuple[_Source | None, Any]:
    """The operand to blame for the result's values of one kind. Or none, and perhaps where they are new."""
    same = [source for source in sources if source.kind == kind]
    if len(same) == len(sources) == 1 and same[0].trail.is_mask:
        return same[0], None  # What healthy models do in every layer.
    if aligned and sources:
        bad = values.where(part, kind)
        sources = [each for each in sources if each.operand.seen is None or _overlaps(each, bad)]
        same = [source for source in sources if source.kind == kind]
        if sources and max(each.trail.suspicion for each in sources) < _COMPUTED:
            fresh = _unexplained(bad, sources)
            if fresh.any() and not any(each.trail.is_mask for each in same):
                return None, fresh
    infinite = [each for each in sources if each.kind != "nan" and _explains(op, each, kind, operands)]
    suspects = same if kind == "nan" and any(each.trail.suspicion for each in same) else same + infinite
    return max(suspects, key=lambda each: (each.trail.suspicion, -each.trail.birth.step), default=None), None


def _overlaps(source: _Source, bad: Any) -> bool:
    return bool((values.where(source.operand.seen, source.kind).to(bad.device) & bad).any())


def _unexplained(bad: Any, sources: Sequence[_Source]) -> Any:
    for source in sources:
        if source.operand.seen is None:
            return torch.zeros_like(bad)
        bad = bad & ~values.where(source.operand.seen, source.kind).to(bad.device)
    return bad


def _explains(op: ops.Op, source: _Source, kind: Kind, operands: Sequence[Operand]) -> bool:
    """Whether an Inf is to blame for a value of another kind. A mask is not: the op that misuses it is."""
    is_mask = source.trail.is_mask or (
        source.trail.birth.cause is Cause.INPUT and source.kind == "-inf" and "softmax" in op.function
    )
    if not is_mask or _spends(op, source, operands):
        return True
    return kind != "nan" and op.function not in ops.ADD_A_MASK


def _spends(op: ops.Op, source: _Source, operands: Sequence[Operand]) -> bool:
    if source.kind == "nan" or source.trail.birth.cause is Cause.UNINITIALISED:
        return op.function not in ops.MOVE
    return op.function in ops.MIX and not (op.function in ops.ADD_A_MASK and source.operand is operands[0])
