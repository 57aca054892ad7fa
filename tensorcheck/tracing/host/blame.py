"""Gives each NaN and Inf of a result a trail: that of the operand's value which it came from, or a new one."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core import words
from tensorcheck.core.dtypes import Array
from tensorcheck.tracing import births, functions
from tensorcheck.tracing.events import Birth, Cause, Found, Hop, Kind, Place, Priority, Site, Trail
from tensorcheck.tracing.host.arrays import Held, arrays_in, is_finite, is_jax_array, kinds_in
from tensorcheck.tracing.host.labels import MOST_TRAILS, Labels, LabelStore, is_constant, is_constant_inf, same_origin
from tensorcheck.tracing.host.routes import Route, anywhere, broadcasts, pointwise
from tensorcheck.tracing.sites import Situation
from tensorcheck.tracing.tracer import Tracer

_MOST_SUSPECTS = 15  # For each kind. Their ranks must be exact in every float type, down to 8 bits.


class Operand(NamedTuple):
    values: Array
    labels: Labels | None = None  # None if all values are finite.
    was_overwritten: bool = False  # Then `values` is the result, and only the labels tell what was there.


class Operation(NamedTuple):
    at: Situation
    function: str
    operands: Sequence[Operand]
    route: Route
    makes: Callable[[Kind], Cause | None] = lambda kind: None  # The cause of a new value, if it is not arithmetic.
    inherited: Callable[[Kind], Trail | None] = lambda kind: None  # The trail of a value that only looks new.
    skips_nan: bool = False  # As nanmean does. Then a NaN is blamed only if nothing else can be.
    iteration: tuple[int, ...] = ()
    is_expected: bool = False
    extends: bool = True  # Whether it is worth a stop on a trail.


class _Source(NamedTuple):
    """The values of one operand that have one kind and one trail."""

    found: Found
    operand: int
    where: Array


class HostBlame:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.store = tracer, LabelStore()
        self.has_labels = False  # Until it has, operations that only move or use values need no attention.

    def situation(self, place: Place, op: str) -> Situation:
        calls = self.tracer.blame.sites.calls
        return Situation("forward", op, Site(place, None, calls[-1].module if calls else None))

    def unexplained(self, result: Any, *, is_overwritten: bool = False, is_new: bool = False) -> list[Held]:
        """The arrays in a result that hold a NaN or Inf without a trail. JAX's back end explains its own.

        In a result that `is_new`, a `np.nan` is no longer the one that it was.
        """
        bad = []
        for held in arrays_in(result):
            if not (is_jax_array(held.holder) or is_constant_inf(held.holder) or is_finite(held.values)):
                labels = (
                    None if is_overwritten or (is_new and is_constant(held.holder)) else self.store.get(held.holder)
                )
                if labels is None or not labels.codes[~np.isfinite(held.values)].all():
                    bad.append(held)
        return bad

    def found_in(self, held: Held) -> list[Found]:
        """The NaN and Inf that have a trail, the likeliest cause first. All others are gaps or masks."""
        if not (labels := self.store.get(held.holder)):
            return []
        labels = labels._replace(codes=np.where(held.hidden, np.uint8(0), labels.codes))
        return self.found_in_operand(Operand(held.values, labels))

    def found_in_operand(self, operand: Operand) -> list[Found]:
        return sorted((source.found for source in _sources([operand])), key=lambda each: -each.trail.priority)

    def entering(self, operand: Operand, at: Situation) -> Operand:
        """NumPy's values on their way into JAX. The origin of a gap is where it enters."""
        if operand.labels is None:
            return operand
        trails, entry = list(operand.labels.trails), Operation(at, at.op, [], anywhere)
        for source in _sources([operand]):
            if source.found.trail.priority is Priority.GIVEN and source.found.kind == "nan":
                birth = self._birth(entry, "nan", Cause.INPUT, operand.values, source.where)
                trails[int(operand.labels.codes[source.where].max()) - 1] = Trail(birth)
        return operand._replace(labels=Labels(operand.labels.codes, trails))

    def label(self, holder: Any, labels: Labels, index: Any = ...) -> None:
        self.has_labels = True
        self.store.put(holder, labels, index)

    def label_converted(self, result: Any, found: Sequence[Found]) -> None:
        """For the numbers or the array that a tensor has been turned into. All values of a kind get one trail."""
        for held in arrays_in(result):
            kinds, codes = kinds_in(held.values), np.zeros(np.shape(held.holder), np.uint8)
            for code, each in reversed(list(enumerate(found, 1))):
                codes[kinds.get(each.kind, False)] = code
            self.label(held.holder, Labels(codes, [each.trail for each in found]))
        for each in found:  # A library may be about to copy the result.
            self.tracer.hand_over(each)

    def operands(self, given: Sequence[Held], at: Situation, overwritten: Any = None) -> list[Operand]:
        """`overwritten` is the array that the operation has written to."""
        return [
            Operand(held.values, self.store.get(held.holder), True)
            if _is_same_view(held.holder, overwritten)
            else self.operand(held, at)
            for held in given
        ]

    def operand(self, held: Held, at: Situation) -> Operand:
        """Values that have no trail yet get one: they are literals, or came from outside."""
        values = held.values
        if is_finite(values):
            return Operand(values)
        known = self.store.get(held.holder) or Labels(np.zeros(values.shape, np.uint8), [])
        if not (unlabelled := ~np.isfinite(values) & (known.codes == 0)).any():
            return Operand(values, known)
        codes, trails = np.array(known.codes), list(known.trails[: MOST_TRAILS - 3])
        for kind, where in kinds_in(values).items():
            if (new := where & unlabelled).any():
                trails.append(self._arrival(held, at, kind, np.asarray(new)))
                codes[new] = len(trails)
        return Operand(values, Labels(codes.clip(0, len(trails)), trails))

    def _arrival(self, held: Held, at: Situation, kind: Kind, where: Array) -> Trail:
        is_literal = is_constant(held.holder) or (type(held.holder) is float and kind != "nan")
        if not is_literal and (known := self.tracer.trail_from_outside(kind)):
            return known
        cause = Cause.LITERAL if type(held.holder) is float else Cause.INPUT
        return Trail(self._birth(Operation(at, at.op, [], anywhere), kind, cause, held.values, where))

    def passed_on_gaps(self, given: Sequence[Held], result: Held) -> bool:
        """Labels the result of a pointwise op if it has just its operands' gaps, as in each op on a masked field."""
        values, known = result.values, [labels for held in given if (labels := self.store.get(held.holder))]
        trails = [trail for labels in known for trail in labels.trails]
        if not trails or any(each.priority is not Priority.GIVEN or each.birth.kind != "nan" for each in trails):
            return False
        bad = np.asarray(~np.isfinite(values))
        gaps = reduce(np.logical_or, [np.isnan(held.values) for held in given])
        if is_same := np.shape(gaps) == bad.shape and np.array_equal(bad, gaps):
            self.label(result.holder, Labels(bad.view(np.uint8), trails[:1]))
        return is_same

    def explain(self, operation: Operation, result: Array) -> Labels:
        sources, codes, trails = _sources(operation.operands), np.zeros(result.shape, np.uint8), list[Trail]()
        for kind, where in kinds_in(result).items():
            suspects = _suspects(operation, sources, kind)
            ranks = _ranks(operation, suspects, result.shape) if suspects else np.zeros((), np.uint8)
            ranks = np.where(ranks <= len(suspects), ranks, np.uint8(0))
            for rank in range(len(suspects) + 1):
                if (own := np.asarray(where & (ranks == rank))).any():
                    trail = suspects[rank - 1][-1].found.trail if rank else operation.inherited(kind)
                    trails.append(
                        self._extended(trail, operation, kind)
                        if trail
                        else self._born(operation, kind, result, own, sources)
                    )
                    codes[own] = len(trails)
                    self._note_latest(Found(kind, trails[-1]))
        return Labels(codes, trails)

    def _note_latest(self, found: Found) -> None:
        if found.trail.priority is Priority.COMPUTED:
            self.tracer.blame.latest, self.tracer.blame.latest_step = found, self.tracer.step

    def _extended(self, trail: Trail, operation: Operation, kind: Kind) -> Trail:
        at = operation.at
        if not operation.extends:
            return trail
        is_spoiled = at.phase == "backward" and kind == "nan"
        return trail.extended(Hop(at.phase, at.op, kind, at.site, self.tracer.step), computes_with=is_spoiled)

    def _born(self, operation: Operation, kind: Kind, result: Array, where: Array, sources: Sequence[_Source]) -> Trail:
        numbers = _numbers_at(operation, result.shape, _first(where)) if operation.route is pointwise else None
        cause = operation.makes(kind) or _arithmetic_cause(operation.function, kind, numbers)
        birth = self._birth(operation, kind, cause, result, where)
        masks = [each.found.trail.birth for each in sources if each.found.kind != "nan"]
        has_met_inf = numbers is None or any(number is None or np.isinf(number) for number in numbers)
        mask = masks[0]._replace(from_mask=None) if masks and kind == "nan" and has_met_inf else None
        birth = birth._replace(operands=_shown(operation.operands, numbers), from_mask=mask)
        return Trail(birth, has_reached_gradient=birth.phase == "backward")

    def _birth(self, operation: Operation, kind: Kind, cause: Cause, values: Array, where: Array) -> Birth:
        at = operation.at
        return Birth(
            phase="input" if cause is Cause.INPUT else at.phase,
            op=at.op,
            function=operation.function,
            operands=[],
            kind=kind,
            cause=cause,
            site=at.site,
            step=self.tracer.step,
            index_=_first(where),
            bad=int(np.count_nonzero(where)),
            size=values.size,
            dtype=values.dtype.name,
            is_expected=operation.is_expected,
            iteration=operation.iteration,
        )


def _is_same_view(a: Any, b: Any) -> bool:
    are_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return are_arrays and a.shape == b.shape and a.__array_interface__["data"] == b.__array_interface__["data"]


def _sources(operands: Sequence[Operand]) -> list[_Source]:
    sources = []
    for position, (values, labels, was_overwritten) in enumerate(operands):
        if labels is None:
            continue
        kinds = kinds_in(values)
        for code, trail in enumerate(labels.trails, 1):
            labelled = labels.codes == code
            for kind, where in {_latest_kind(trail): labelled}.items() if was_overwritten else kinds.items():
                if (own := np.asarray(where & labelled)).any():
                    sources.append(_Source(Found(kind, trail), position, own))
    return sources


def _latest_kind(trail: Trail) -> Kind:
    return trail.hops[-1].kind if trail.hops else trail.birth.kind


def _is_mask(trail: Trail) -> bool:
    """Whether an Inf is meant: it is a literal or an input, or a log of zero whose warning was switched off."""
    return trail.priority < Priority.COMPUTED or (births.is_log_of_zero(trail.birth) and trail.birth.is_expected)


def _suspects(operation: Operation, sources: Sequence[_Source], kind: Kind) -> list[list[_Source]]:
    """The sources that could explain a kind, by origin, the likeliest last. A NaN made of a mask is the op's fault."""
    # Two logs of zero are sound in log space, until they are subtracted.
    zeros = {each.operand for each in sources if each.found.trail.birth.function in functions.LOGS_OF_ZERO}
    subtracts_zeros = operation.function in ("sub", "subtract") and len(zeros) > 1

    def could_explain(found: Found) -> bool:
        if kind != "nan":
            return found.kind != "nan"
        return found.kind == "nan" or not (_is_mask(found.trail) or subtracts_zeros or operation.function == "replace")

    def likelihood(source: _Source) -> tuple[bool, int, bool, list[int]]:
        found, birth = source.found, source.found.trail.birth
        age = [-birth.step, *(-index for index in birth.iteration)]
        return (found.kind == "nan") != operation.skips_nan, found.trail.priority, found.kind == kind, age

    groups: dict[Hashable, list[_Source]] = {}
    for source in sorted((each for each in sources if could_explain(each.found)), key=likelihood):
        groups.setdefault((source.found.kind, same_origin(source.found.trail)), []).append(source)
    return list(groups.values())[-_MOST_SUSPECTS:]


def _ranks(operation: Operation, suspects: Sequence[Sequence[_Source]], shape: tuple[int, ...]) -> Array:
    ranks = [np.zeros(each.values.shape, np.uint8) for each in operation.operands]
    for rank, group in enumerate(suspects, 1):
        for source in group:
            ranks[source.operand][source.where] = rank
    return operation.route(ranks, shape)


def _first(where: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(where.argmax(), where.shape)))


def _numbers_at(operation: Operation, shape: tuple[int, ...], index: tuple[int, ...]) -> list[Any] | None:
    operands = operation.operands
    if not all(broadcasts(each.values.shape, shape) for each in operands):
        return None
    return [None if each.was_overwritten else np.broadcast_to(each.values, shape)[index].item() for each in operands]


def _arithmetic_cause(function: str, kind: Kind, numbers: Sequence[Any] | None) -> Cause:
    if kind == "nan":
        return Cause.INVALID
    return Cause.POLE if births.is_pole(function, numbers) else Cause.OVERFLOW


def _shown(operands: Sequence[Operand], numbers: Sequence[Any] | None) -> list[str]:
    if numbers is not None:
        return [births.shown_number(number) for number in numbers]
    return [_range(each.values) for each in operands[: births.MOST_SHOWN]]


def _range(values: Array) -> str:
    if values.size < 2:
        return births.shown_number(values.item()) if values.size else "no values"
    sizes = np.abs(values) if values.dtype.kind == "c" else values
    return f"{words.shape(values.shape)} from {words.number(float(sizes.min()))} to {words.number(float(sizes.max()))}"
