"""Reads the tensors that look bad a second time, to find where their NaN, Inf and missing values are."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

from tensorcheck.arrays.numerics.pattern import Location, Marks
from tensorcheck.arrays.numerics.stats import Stats
from tensorcheck.core import boxes
from tensorcheck.core.findings import Positions
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor
from tensorcheck.inspection.examine import (
    BadScale,
    Examined,
    JudgedGaps,
    MeasuredTensor,
    NanOutsideMask,
    NonFinite,
    from_first_pass,
)
from tensorcheck.inspection.value_rules import counted
from tensorcheck.measure import Engine, Failure, are_tiny
from tensorcheck.measure.absences import Absences, absences, may_have_absences
from tensorcheck.measure.locate import locate_nonfinite, stats_of
from tensorcheck.measure.probes import Measured, measure_tensors
from tensorcheck.measure.structure import stray_nans
from tensorcheck.measure.valid_range import OutOfRange, out_of_range
from tensorcheck.policy import Policy


class _Located(NamedTuple):
    """Where a tensor's NaN and Inf are, and which of them the policy allows."""

    locations: Sequence[Location]  # Of all NaN and Inf, under each of the tensor's names.
    allowed: frozenset[str]
    forbidden: tuple[str, ...]
    forbidden_at: Location
    outside_mask: Marks
    bad_scale: BadScale | None
    positions: Positions | None


_Further = tuple[Absences, OutOfRange, bool]  # The last three fields of `Examined`.


def read_again(tensors: Sequence[MeasuredTensor], policy: Policy, engine: Engine) -> dict[Selected, Examined | Failure]:
    """The reads may run on a cluster, so they are given tensors and never a `Selected`, which holds an open file."""
    summed = {item.selected: _sum_repeated_indices(item, engine) for item in tensors}
    readable = [item for item in summed.values() if isinstance(item, MeasuredTensor)]
    searches, further_reads, gaps = {}, {}, _judge_gaps(readable, engine)
    for selected, tensor, measured in readable:
        if measured.stats.nonfinite:
            searches[selected] = _plan_search(MeasuredTensor(selected, tensor, measured), gaps.get(selected), policy)
        if read := _plan_further_read(selected.tensor, tensor, measured.stats):
            further_reads[selected] = read
    sizes = [selected.tensor.nbytes for selected in searches]
    located = dict(zip(searches, engine.attempt(searches.values(), tiny=are_tiny(sizes)), strict=True))
    further = dict(zip(further_reads, engine.attempt(further_reads.values()), strict=True))
    examined = {
        item.selected: _combine(item, located.get(item.selected), further.get(item.selected)) for item in readable
    }
    for selected, judged in gaps.items():
        if isinstance(seen := examined[selected], Examined):
            examined[selected] = judged if isinstance(judged, Failure) else _with_gaps(seen, judged)
    return examined | {selected: why for selected, why in summed.items() if isinstance(why, Failure)}


def _judge_gaps(items: Sequence[MeasuredTensor], engine: Engine) -> dict[Selected, JudgedGaps | Failure]:
    if not any(item.tensor.may_have_gaps for item in items):
        return {}
    from tensorcheck.inspection.gap_rule import has_gaps, judge_gaps

    return judge_gaps(list(filter(has_gaps, items)), engine)


def _with_gaps(seen: Examined, judged: JudgedGaps) -> Examined:
    """NaN that spread are not listed as allowed."""
    entries = [entry._replace(allowed=None) for entry in seen.entries] if judged.spread_from else seen.entries
    return seen._replace(entries=entries, gaps=judged)


def _plan_search(item: MeasuredTensor, gaps: JudgedGaps | Failure | None, policy: Policy) -> Callable[[], _Located]:
    selected, tensor, measured = item
    names = selected.names if tensor is selected.tensor else [tensor]
    allowed, has_mask, stats = policy.allowed(selected), policy.has_fixed_mask(selected), measured.stats
    if isinstance(gaps, JudgedGaps) and tensor.nan_is_fill and (gaps.is_mask or gaps.spread_from):
        allowed |= {"nan"}  # If they spread, they get a finding of their own.
        if gaps.first and stats.kinds() == ("nan",) and not (has_mask or stats.missing or tensor.gaps):
            # The report needs only the first NaN, which spares a second read.
            measured = measured._replace(suspect=tuple(slice(at, at + 1) for at in gaps.first))
    return partial(_locate, names, Measured(stats, measured.suspect), allowed, has_mask, policy.records_positions)


def _sum_repeated_indices(item: MeasuredTensor, engine: Engine) -> MeasuredTensor | Failure:
    """Measures a sparse tensor again if an index repeats, since its user gets the sum of the values there."""
    if not item.tensor.sparse_index:
        return item
    from tensorcheck.measure.repeats import coalesced

    [summed] = engine.local().attempt([partial(coalesced, item.tensor)])
    if not isinstance(summed, Tensor):
        return summed or item  # A failure, or None if no index repeats.
    [measured] = measure_tensors([summed], engine.local())
    if isinstance(measured, Failure):
        return measured
    return MeasuredTensor(item.selected, summed, item.measured._replace(stats=measured.stats, suspect=measured.suspect))


def _plan_further_read(original: Tensor, current: Tensor, stats: Stats) -> Callable[[], _Further] | None:
    """The read that a tensor with missing values, a valid range or a zero scale needs, or None.

    `current` has the changes that a pipeline has made to `original`, and `stats` describes it.
    """
    stored, with_range, codes = original.stored, None, None
    if stored.valid_range:
        low, high = stored.valid_range
        is_visibly_outside = stats.finite and (stats.low < low or stats.high > high)
        if stats.missing or is_visibly_outside or current is not original:  # Decoding turns such values into missing.
            with_range = stored
    if original.packing and original.packing.scale == 0:
        codes = stored
    elif stats.zeros == original.size:
        codes = original.scaled_codes
    with_absences = current if may_have_absences(current, stats) else None
    return (
        partial(_read_further, stats, with_absences, with_range, codes)
        if with_absences or with_range or codes
        else None
    )


def _read_further(
    stats: Stats, with_absences: Tensor | None, with_range: Tensor | None, codes: Tensor | None
) -> _Further:
    """A tensor is None if its question needs no read."""
    code_stats = stats_of(codes) if codes else Stats()
    return (
        absences(with_absences, stats) if with_absences else Absences(),
        out_of_range(with_range) if with_range else OutOfRange(),
        bool(code_stats.finite and code_stats.low < code_stats.high),
    )


def _locate(
    names: Sequence[Tensor], measured: Measured, allowed: frozenset[str], has_mask: bool, records_positions: bool
) -> _Located:
    tensor, stats, kinds, outside_mask = names[0], measured.stats, measured.stats.kinds(), Marks()
    locations = [locate_nonfinite(tensor, measured, kinds)]
    for tied in names[1:]:  # A tied name may be a view that has the same values in another order.
        locations.append(locate_nonfinite(tied, measured._replace(suspect=boxes.whole(tied.shape)), kinds))
    if has_mask and stats.nan:
        allowed -= {"nan"}  # A fixed mask is a narrower exception than `allow = "nan"`, so the mask decides.
        if stats.finite and tensor.shape[:1] > (1,):  # One step proves no mask.
            outside_mask = stray_nans(tensor)
            if not outside_mask.total:
                allowed |= {"nan"}
    reported = stats.kinds(without=allowed) if allowed else kinds
    # NaN outside a mask gets a finding of its own.
    forbidden = stats.kinds(without=allowed | {"nan"}) if outside_mask.total else reported
    forbidden_at = locations[0] if forbidden in ((), kinds) else locate_nonfinite(tensor, measured, forbidden)
    positions = None
    if records_positions and reported:
        from tensorcheck.measure.positions import positions_of

        positions = positions_of(tensor, measured, reported)
    return _Located(locations, allowed, forbidden, forbidden_at, outside_mask, _scale_to_blame(tensor), positions)


def _scale_to_blame(tensor: Tensor) -> BadScale | None:
    """The scale that explains a quantized tensor's NaN or Inf, or None if its fp8 codes hold them already.

    That is a scale that is not finite, or else an all-zero scale, which may be divided by, or else the largest.
    """
    if not tensor.encoded or not tensor.encoded.scales:
        return None
    scales = [BadScale(scale.name, stats_of(scale)) for scale in tensor.encoded.scales]
    if nonfinite := [scale for scale in scales if scale.stats.nonfinite]:
        return nonfinite[0]
    if tensor.stored.dtype.bits == 8 and stats_of(tensor.stored).nonfinite:
        return None
    return max(scales, key=lambda scale: scale.stats.absmax or math.inf)


def _combine(
    item: MeasuredTensor, located: _Located | Failure | None, further: _Further | Failure | None
) -> Examined | Failure:
    """The first pass with the results of the later reads. A result is None if its read was not needed."""
    if isinstance(located, Failure):
        return located
    if isinstance(further, Failure):
        return further
    seen = _with_locations(from_first_pass(item), located) if located else from_first_pass(item)
    if further:
        seen = seen._replace(absences=further[0], out_of_range=further[1], zero_scale_hides_codes=further[2])
    return seen


def _with_locations(seen: Examined, located: _Located) -> Examined:
    # A tensor that a pipeline has changed was searched under its first name only.
    locations = chain(located.locations, repeat(located.locations[0]))
    allowed = chain([counted(seen.stats, located.allowed) if located.allowed else ""], repeat(""))
    entries = [
        entry._replace(first_nonfinite=list(at.first), allowed=text or None)
        for entry, at, text in zip(seen.entries, locations, allowed, strict=False)
    ]
    each, stats, scale, positions = seen.each, seen.stats, located.bad_scale, located.positions
    nonfinite = NonFinite(each, stats, stats.kinds(), located.locations[0], scale)
    forbidden = outside_mask = None
    if located.forbidden:
        forbidden = NonFinite(each, stats, located.forbidden, located.forbidden_at, scale, positions=positions)
    if located.outside_mask.total:
        outside_mask = NanOutsideMask(each, located.outside_mask, positions)
    return Examined(each, seen.tensor, stats, entries, nonfinite, forbidden, outside_mask)
