"""Compares pairs of tensors block by block."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tensorcheck.arrays.numerics import lines
from tensorcheck.arrays.numerics.decode import NONFINITE_KINDS
from tensorcheck.arrays.numerics.difference import Difference, Tolerance, difference, difference_around_gaps
from tensorcheck.core.boxes import Box
from tensorcheck.core.findings import Fate, Item, failed
from tensorcheck.features.diff.compared import Compared
from tensorcheck.features.diff.pair import BlockPair, PairedSource, SharedGap
from tensorcheck.features.diff.times import Times, are_comparable, difference_of_times
from tensorcheck.measure import Engine, Failure
from tensorcheck.measure.plan import Job
from tensorcheck.measure.valid_range import OutOfRange, out_of_range
from tensorcheck.policy import DiffPolicy, Policy, Tolerances

# A line is plainly wrong at this many times the limit, kept within a range. In real models with one scale for each row
# of 4-bit codes, a row's error was up to four times its tensor's. A row that is zero or another one has 1 or more.
LINE_ERROR_FACTOR, LINE_ERROR_RANGE = 5, (0.5, 0.9)
_LARGE_VALUE_ERROR = 0.25  # Of a typical value. With no error this large, no line is plainly wrong.


def compare(pairs: Sequence[Compared], policy: DiffPolicy, engine: Engine, inventory: list[Item]) -> list[Compared]:
    """The pairs that could be read, with their differences. Adds each fate to `inventory`."""
    compared = []
    for pair, found in zip(pairs, _measured(pairs, policy, engine, with_all_lines=False), strict=True):
        if isinstance(found, Failure):
            inventory.append(failed(pair.a.file.path, pair.name, f"here or in {pair.b.file.path}: {found.message}"))
        else:
            inventory.append(Item(Fate.CHECKED, pair.a.file.path, pair.name))
            compared.append(_with_far_values(found, engine, inventory))
    suspects = [at for at, pair in enumerate(compared) if _may_have_wrong_lines(pair)]
    for at, found in zip(
        suspects, _measured([compared[at] for at in suspects], policy, engine, with_all_lines=True), strict=True
    ):
        compared[at] = compared[at] if isinstance(found, Failure) else found
    return compared


def _may_have_wrong_lines(pair: Compared) -> bool:
    """Of a pair whose lines have not been measured. They are read again only to name the cause of its failure."""
    if not (found := pair.difference) or pair.tolerances.max_rel_l2 is not None or not pair.differs:
        return False
    typical = float(found.reference.value) / math.sqrt(pair.views[1].size or 1)
    return bool(_judged_axes(pair)) and found.absolute.error > _LARGE_VALUE_ERROR * typical


def _judged_axes(pair: Compared) -> list[lines.Axes]:
    a, b = pair.views
    is_sparse = a.gaps and b.gaps  # Its lines could take far more memory than its values.
    return [] if is_sparse or a.clock or len(a.shape) < 2 else lines.judged_axes(a.shape)


def _measured(
    pairs: Sequence[Compared], policy: DiffPolicy, engine: Engine, *, with_all_lines: bool
) -> list[Compared | Failure]:
    places = [at for at, pair in enumerate(pairs) if pair.views[0].shape == pair.views[1].shape]
    jobs = [_comparison_job(pairs[at], policy, with_all_lines) for at in places]
    results = (
        engine.fold(jobs, "Comparing", lambda at, found: _with_difference(pairs[places[at]], found)) if jobs else []
    )
    by_place = dict(zip(places, results, strict=True))
    return [by_place.get(at, pair) for at, pair in enumerate(pairs)]


def _with_difference(pair: Compared, found: Difference | None) -> Compared:
    if not found or not found.lines:  # An empty tensor has no blocks.
        return pair._replace(difference=found or Difference())
    (low, high), limit, shape = LINE_ERROR_RANGE, pair.tolerances.max_rel_l2 or 0, pair.views[0].shape
    threshold = max(low, min(high, LINE_ERROR_FACTOR * limit), limit)
    pair = pair._replace(difference=found._replace(lines=None))
    if found.error.squares:
        pair = pair._replace(wrong_lines=lines.wrong_lines(found.lines, shape, threshold))
    return pair._replace(keeps_line_norms=pair.differs and lines.keeps_line_norms(found.lines, shape))


def _comparison_job(pair: Compared, policy: DiffPolicy, with_lines: bool) -> Job:
    a, b = pair.views
    judged = _judged_axes(pair) if with_lines or pair.tolerances.max_rel_l2 is not None else []
    types, limits = (a.dtype, b.dtype), (_element_tolerance(pair), _allowed_kinds(pair, policy))
    if are_comparable(a, b):
        compare_blocks = partial(difference_of_times, Times.of(a), Times.of(b), *limits)
    elif a.missing is None and b.missing is None:
        compare_blocks = partial(difference, types, *limits, judged=judged)
    else:
        compare_blocks = partial(difference_around_gaps, types, (a.missing, b.missing), *limits, judged=judged)
    source = PairedSource(a, b)
    return Job(
        source,
        partial(_count_whole_gap, compare_blocks, source.gap) if source.gap else compare_blocks,
        a.nbytes + b.nbytes,
    )


def _count_whole_gap(
    compare_blocks: Callable[[BlockPair, Box], Difference], gap: SharedGap, blocks: BlockPair, box: Box
) -> Difference:
    return compare_blocks(blocks, box).repeated(gap.size if box == gap.box else 1)


def _element_tolerance(pair: Compared) -> Tolerance:
    """How far each single value may be off. --max-rel-l2 leaves floats free, and integers and dates exact."""
    given, (a, b) = pair.tolerances, pair.views
    is_index = a.role == "index" and not a.dtype.inexact
    are_exact = a.clock or not (a.dtype.inexact and b.dtype.inexact)
    if is_index or given == Tolerances() or (are_exact and not given.is_per_element):
        return Tolerance.default(a.dtype, b.dtype)
    return Tolerance(given.rtol or 0, given.atol or 0) if given.is_per_element else Tolerance(atol=math.inf)


def _allowed_kinds(pair: Compared, policy: DiffPolicy) -> frozenset[str]:
    """The kinds of NaN and Inf that get no warning where both sides have them."""
    sides = pair.a, pair.b
    both_have_fill = all(side.tensor.nan_is_fill or side.tensor.missing is not None for side in sides)
    kinds = {"nan"} if both_have_fill and any(side.tensor.nan_is_fill for side in sides) else set()
    for rule in policy.allow:
        covers_file = any(Policy(source=policy.source).covers_file(rule, side.file.path) for side in sides)
        if covers_file and (not rule.tensors or pair.matches(rule.tensors)):
            kinds.update(rule.allow)
    return frozenset(kinds.intersection(NONFINITE_KINDS))


def _with_far_values(pair: Compared, engine: Engine, inventory: list[Item]) -> Compared:
    """Adds each side's values far outside its valid range. They compare as missing, which would hide a blow-up."""
    far = []
    for side in (pair.a, pair.b):
        stored = side.tensor.stored
        is_masked = stored.valid_range and side.tensor.packing
        [outside] = engine.attempt([partial(out_of_range, stored)]) if is_masked else [OutOfRange()]
        if isinstance(outside, Failure):
            inventory.append(failed(side.file.path, pair.name, outside.message))
            return pair
        far.append(outside.far)
    return pair._replace(far_values=(far[0], far[1]))
