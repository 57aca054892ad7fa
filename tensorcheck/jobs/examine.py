"""Gathers, for measured tensors, all that the rules will ask. Only tensors that look bad are read again."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tensorcheck.checks.demands import Applied, Covered
from tensorcheck.checks.policy import Policy, PolicyRule
from tensorcheck.checks.values import Examined, NonFinite, Strays, counted
from tensorcheck.core import boxes
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.core.wide import Number
from tensorcheck.jobs.listing import entry_of
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.locate import locate_nonfinite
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


def examine(subjects: Sequence[Subject], policy: Policy, engine: Engine) -> dict[Selected, Examined | Failure]:
    inquiries = {}
    for each, tensor, measured in subjects:
        if measured.stats.nonfinite:
            names = each.names if tensor is each.tensor else [tensor]
            inquiries[each] = _Inquiry(names, measured, policy.allowed(each), policy.has_fixed_mask(each))
    answers = dict(zip(inquiries, engine.attempt(partial(_look, each) for each in inquiries.values()), strict=True))
    return {subject.each: _examined(subject, answers.get(subject.each)) for subject in subjects}


def _look(inquiry: _Inquiry) -> _Answer:
    (tensor, *others), measured, allowed, has_mask = inquiry
    stats, strays = measured.stats, Marks()
    locations = [locate_nonfinite(tensor, measured, stats.kinds())]
    for other in others:  # Another name may see the same values in another order.
        locations.append(locate_nonfinite(other, measured._replace(suspect=boxes.whole(other.shape)), stats.kinds()))
    if has_mask and stats.nan:
        allowed -= {"nan"}  # The mask is the narrower exception, so it wins.
        if stats.finite:
            strays = stray_nans(tensor)
            if not strays.total:
                allowed |= {"nan"}
    forbidden = stats.kinds(without=allowed | {"nan"} if strays.total else allowed)
    location = locations[0] if forbidden in ((), stats.kinds()) else locate_nonfinite(tensor, measured, forbidden)
    return _Answer(locations, allowed, forbidden, location, strays)


def _examined(subject: Subject, answer: _Answer | Failure | None) -> Examined | Failure:
    if isinstance(answer, Failure):
        return answer
    each, tensor, measured = subject
    stats, entries = measured.stats, [entry_of(tensor, measured)]
    for other in each.names[1:]:
        entries.append(entries[0]._replace(name=other.name, shape=list(other.shape), same_as=tensor.name))
    if answer is None:
        return Examined(each, tensor, stats, entries)
    for position, entry in enumerate(entries):
        location = answer.locations[position if tensor is each.tensor else 0]
        entries[position] = entry._replace(first_nonfinite=list(location.first))
    entries[0] = entries[0]._replace(allowed=counted(stats, answer.allowed) or None)
    return Examined(
        each,
        tensor,
        stats,
        entries,
        found=NonFinite(each, stats, stats.kinds(), answer.locations[0]),
        forbidden=NonFinite(each, stats, answer.forbidden, answer.forbidden_at) if answer.forbidden else None,
        strays=Strays(each, answer.strays) if answer.strays.total else None,
    )


def apply_rule(
    rule: PolicyRule,
    policy: Policy,
    files: Iterable[TensorFile],
    examined: Mapping[Selected, Examined],
    global_norm: Number,
    context: str = "",
) -> Iterator[Applied | Covered]:
    """The rule as a whole, and then with each tensor that it covers."""
    matched = list(policy.matching(rule, examined))
    covered_files = [file for file in files if policy.covers_file(rule, file.path)]
    applied = Applied(rule, covered_files, len(matched), global_norm, context)
    yield applied
    for each, tensor in matched:
        yield Covered(applied, each.file.path, tensor, examined[each].entries[each.names.index(tensor)])
