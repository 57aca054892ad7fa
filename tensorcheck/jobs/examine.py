"""Gathers, for measured tensors, all that the rules will ask. Only tensors that look bad are read again."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorcheck.checks.demands import Applied, Covered
from tensorcheck.checks.oddities import Oddity
from tensorcheck.checks.policy import Policy, PolicyRule
from tensorcheck.checks.values import Cause, Examined, NonFinite, Strays, counted
from tensorcheck.core import boxes
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.core.wide import Number
from tensorcheck.jobs.listing import entry_of
from tensorcheck.measure.absences import Absences, absences, may_have_absences
from tensorcheck.measure.engine import TINY_BYTES, Engine, Failure
from tensorcheck.measure.locate import locate_nonfinite, stats_of
from tensorcheck.measure.probes import Measured
from tensorcheck.measure.structure import stray_nans
from tensorcheck.numerics.pattern import Location, Marks


class Subject(NamedTuple):
    each: Selected
    tensor: Tensor  # As it is now, if a pipeline has changed it.
    measured: Measured


class _Inquiry(NamedTuple):
    """What is read again. It may travel to a worker, so it holds no file."""

    names: Sequence[Tensor]
    measured: Measured
    allowed: frozenset[str]
    has_mask: bool


class _Answer(NamedTuple):
    locations: Sequence[Location]  # Of all NaN and Inf, under each name.
    allowed: frozenset[str]
    forbidden: tuple[str, ...]
    forbidden_at: Location
    strays: Marks
    cause: Cause | None


def examine(subjects: Sequence[Subject], policy: Policy, engine: Engine) -> dict[Selected, Examined | Failure]:
    inquiries, searches = {}, {}
    for each, tensor, measured in subjects:
        stats = measured.stats
        if stats.nonfinite:
            names = each.names if tensor is each.tensor else [tensor]
            inquiry = _Inquiry(names, measured, policy.allowed(each), policy.has_fixed_mask(each))
            inquiries[each] = partial(_look, inquiry)
        if (stats.missing or stats.nan) and may_have_absences(tensor, stats):
            searches[each] = partial(absences, tensor, stats)
    tiny = sum(each.tensor.nbytes for each in inquiries) < TINY_BYTES * len(inquiries)
    answers = dict(zip(inquiries, engine.attempt(inquiries.values(), tiny=tiny), strict=True))
    examined = {subject.each: _examined(subject, answers.get(subject.each)) for subject in subjects}
    for each, found in zip(searches, engine.attempt(searches.values()), strict=True):
        if isinstance(seen := examined[each], Examined):
            examined[each] = seen._replace(absences=found) if isinstance(found, Absences) else found
    return examined


def _look(inquiry: _Inquiry) -> _Answer:
    (tensor, *others), measured, allowed, has_mask = inquiry
    stats, kinds, strays = measured.stats, measured.stats.kinds(), Marks()
    locations = [locate_nonfinite(tensor, measured, kinds)]
    for other in others:  # Another name may see the same values in another order.
        locations.append(locate_nonfinite(other, measured._replace(suspect=boxes.whole(other.shape)), kinds))
    if has_mask and stats.nan:
        allowed -= {"nan"}  # The mask is the narrower exception, so it wins.
        if stats.finite:
            strays = stray_nans(tensor)
            if not strays.total:
                allowed |= {"nan"}
    forbidden = stats.kinds(without=allowed | {"nan"} if strays.total else allowed)
    location = locations[0] if forbidden in ((), kinds) else locate_nonfinite(tensor, measured, forbidden)
    return _Answer(locations, allowed, forbidden, location, strays, _cause(tensor))


def _cause(tensor: Tensor) -> Cause | None:
    """A scale that is not finite. Or else, if the codes are, a scale that divides by zero or the largest one."""
    if not tensor.encoded or not tensor.encoded.scales:
        return None
    causes = [Cause(scale.name, stats_of(scale)) for scale in tensor.encoded.scales]
    if broken := [cause for cause in causes if cause.stats.nonfinite]:
        return broken[0]
    if tensor.stored.dtype.bits == 8 and stats_of(tensor.stored).nonfinite:
        return None
    return max(causes, key=lambda cause: cause.stats.absmax or math.inf)


def _examined(subject: Subject, answer: _Answer | Failure | None) -> Examined | Failure:
    if isinstance(answer, Failure):
        return answer
    each, tensor, measured = subject
    stats, first = measured.stats, list(answer.locations[0].first) if answer else None
    entries = [entry_of(tensor, measured, first)]
    for position, other in enumerate(each.names[1:], 1):
        if answer and tensor is each.tensor:  # It may see the values in another order.
            first = list(answer.locations[position].first)
        shape = list(other.stored.shape)
        entries.append(
            entries[0]._replace(name=other.name, shape=shape, same_as=tensor.name, first_nonfinite=first, by=None)
        )
    if answer is None:
        return Examined(each, tensor, stats, entries)
    if answer.allowed:
        entries[0] = entries[0]._replace(allowed=counted(stats, answer.allowed) or None)
    return Examined(
        each,
        tensor,
        stats,
        entries,
        found=NonFinite(each, stats, stats.kinds(), answer.locations[0], answer.cause),
        forbidden=NonFinite(each, stats, answer.forbidden, answer.forbidden_at, answer.cause)
        if answer.forbidden
        else None,
        strays=Strays(each, answer.strays) if answer.strays.total else None,
    )


def apply_rule(
    rule: PolicyRule,
    policy: Policy,
    files: Iterable[TensorFile],
    examined: Mapping[Selected, Examined],
    global_norm: Number,
    oddities: Mapping[Selected, Oddity],
    context: str = "",
) -> Iterator[Applied | Covered]:
    """The rule as a whole, and then with each tensor that it covers."""
    matched = list(policy.matching(rule, examined))
    covered_files = [file for file in files if policy.covers_file(rule, file.path)]
    applied = Applied(rule, covered_files, len(matched), global_norm, context)
    yield applied
    for each, tensor in matched:
        entry = examined[each].entries[each.names.index(tensor)]
        yield Covered(applied, each.file.path, tensor, entry, oddity=oddities.get(each))
