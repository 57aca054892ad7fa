"""Chooses which columns of the Jacobian to compare with finite differences, and draws the verdict from them."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensorcheck.core import words
from tensorcheck.features.gradcheck import diagnosis
from tensorcheck.features.gradcheck.analytic import AnalyticJacobian, ReverseJacobian
from tensorcheck.features.gradcheck.columns import Column, ColumnChecker
from tensorcheck.features.gradcheck.flat_arrays import Part
from tensorcheck.features.gradcheck.problem import Problem
from tensorcheck.features.gradcheck.results import Check, Method
from tensorcheck.features.gradcheck.search import MAX_SUSPECTS, SuspectSearch
from tensorcheck.measure import Progress

_MAX_JACOBIAN_INPUTS = 1200  # The whole Jacobian is compared up to this many input elements,
_MAX_JACOBIAN_OUTPUTS = 4096  # and this many output elements. Each of either costs a few calls.
_MAX_COLUMNS = 64  # Up to this many input elements, every column is checked, however many outputs there are.
_MAX_WITHOUT_FAST_CHECK = 32  # Up to this many, all get the full check, whose max_error is smaller.
_SAMPLED_COLUMNS = 6  # Saves time: besides the suspects of a search, only this many random columns are checked,
_MIN_SAMPLED_COLUMNS = 2  # but at least this many of each input.
_ENOUGH_WRONG_COLUMNS = 64  # Saves time: checking stops after this many wrong columns, if as many were slow to check.
_ENOUGH_WRONG_SUSPECTS = 3  # Saves time: the search of an input stops after this many wrong columns.

_MAX_RESOLUTION = 0.1  # A column is unresolved if its tolerance exceeds this share of its largest entry.
_COLUMNS_PER_RESOLVED = 3  # To pass, at least one in this many checked columns of every input must be resolved.
_ZERO_EPSILONS = 1 / 8  # A column whose entries are all below this many epsilons counts as zero.
_MAX_COLUMN_RATIO = 10  # A column is resolved as if it were at most this many times smaller than its input's largest.
_MAX_PROJECTION_NOISE = 0.03  # Projections say nothing if their noise exceeds this share of the gradient's norm.


def compare_with_differences(result: Check, checker: ColumnChecker, progress: Progress) -> Check:
    progress.begin(f"Checking {result.name}", checker.problem.x.size, in_bytes=False)
    try:
        return _compare(result, checker, progress)
    finally:
        progress.end()


def _compare(result: Check, checker: ColumnChecker, progress: Progress) -> Check:
    problem = checker.problem
    method: Method
    searches: list[SuspectSearch] = []
    if problem.x.size <= _MAX_JACOBIAN_INPUTS and problem.y.size <= _MAX_JACOBIAN_OUTPUTS:
        if isinstance(checker.analytic, ReverseJacobian):
            checker.analytic.compute_all_rows()
        method, columns = "jacobian", _check_every_column(checker, progress)
    elif problem.x.size <= _MAX_COLUMNS:
        method, columns = "columns", _check_every_column(checker, progress)
    else:
        searches = [SuspectSearch(checker, part) for part in problem.inputs.parts if part.size > MAX_SUSPECTS]
        method = "diagonal" if all(search.is_elementwise for search in searches) else "projections"
        columns = _check_suspects(checker, searches, progress)
    return _verdict(result._replace(method=method), checker.analytic, columns, searches)


def _check_every_column(checker: ColumnChecker, progress: Progress) -> list[Column]:
    columns, wrong_count, size = [], 0, checker.problem.x.size
    for position in range(size):
        column = checker.fast_check(position) if size > _MAX_WITHOUT_FAST_CHECK else None
        columns.append(column or checker.full_check(position))
        wrong_count += columns[-1].is_wrong
        progress.advance(1)
        if min(wrong_count, checker.noise_measurements) >= _ENOUGH_WRONG_COLUMNS:
            break
    return columns


def _check_suspects(checker: ColumnChecker, searches: Sequence[SuspectSearch], progress: Progress) -> list[Column]:
    """Checks each input's suspects. If none is wrong, also checks its first, its last and a few random elements."""
    parts, search_of = checker.problem.inputs.parts, {search.part: search for search in searches}
    sample_size = max(_MIN_SAMPLED_COLUMNS, _SAMPLED_COLUMNS // len(parts))
    columns: list[Column] = []
    for part in parts:
        search, positions = search_of.get(part), range(part.span.start, part.span.stop)
        checked = _check_until_wrong(checker, search.suspects() if search else positions)
        columns += checked
        if search and not any(column.is_wrong for column in checked):
            sample = checker.random.choice(part.size, _MIN_SAMPLED_COLUMNS if search.is_elementwise else sample_size)
            columns += _check_until_wrong(checker, dict.fromkeys(positions[offset] for offset in (*sample, 0, -1)))
        progress.advance(part.size)
    return columns


def _check_until_wrong(checker: ColumnChecker, positions: Iterable[int]) -> list[Column]:
    columns = []
    for position in positions:
        columns.append(checker.full_check(position))
        if sum(column.is_wrong for column in columns) >= _ENOUGH_WRONG_SUSPECTS:
            break
    return columns


def _verdict(
    result: Check, analytic: AnalyticJacobian, columns: Sequence[Column], searches: Sequence[SuspectSearch]
) -> Check:
    problem = analytic.problem
    judged = [column for column in columns if not column.skipped]
    # In 16 bits, rounding looks just like a kink, so skipped columns count as unresolved instead.
    kinks = [] if problem.is_low_precision else [column for column in columns if column.skipped]
    resolutions, doubts = _resolve_inputs(analytic, columns)
    result = result._replace(
        max_error=_max_error(judged),
        resolution=max(problem.epsilon, *resolutions) if resolutions else None,
        unresolved=len(columns) - len(kinks) - len(resolutions),
        kinks=[problem.inputs.label(column.position) for column in kinks],
    )
    if any(column.is_wrong for column in judged):
        return _describe_failure(result, analytic, judged, len(columns))
    if result.resolution is not None:
        result = result._replace(resolution=float(max([result.resolution, *(s.resolution for s in searches)])))
    if doubts := [*doubts, *_doubts_of_searches(problem, searches, kinks)]:
        return result.inconclusive(doubts[0])
    if unused := [part.name for part, slope in analytic.typical_slopes.items() if not slope]:
        result = result.with_notes(
            f"At these inputs, no output depends on {words.listing(unused)}. "
            "If a factor starts at zero, as LoRA's B does, give it other values"
        )
    return result._replace(verdict="pass", is_zero=len(unused) == len(analytic.typical_slopes))


def _max_error(columns: Sequence[Column]) -> float:
    """The largest absolute error, apart from the dense row and from entries that differences cannot tell."""
    errors = [column.errors[:-1][(np.isfinite(column.tolerance) | column.wrong_entries)[:-1]] for column in columns]
    return float(np.concatenate(errors).max(initial=0)) if errors else math.nan


def _resolve_inputs(analytic: AnalyticJacobian, columns: Sequence[Column]) -> tuple[list[float], list[str]]:
    """The resolution of every resolved column, and a message for each input that has too few of them to pass."""
    largest_entry = max((column.largest for column in columns if not column.skipped), default=0)
    all_resolutions, doubts = [], []
    for part in analytic.problem.inputs.parts:
        checked = [column for column in columns if part.span.start <= column.position < part.span.stop]
        smooth = [column for column in checked if not column.skipped]
        resolutions = _resolutions(analytic, part, smooth, largest_entry)
        all_resolutions += resolutions
        if _COLUMNS_PER_RESOLVED * len(resolutions) < len(checked):
            unresolved, on_kinks = len(checked) - len(resolutions), len(checked) - len(smooth)
            elements = f"{unresolved:,} of {words.count(len(checked), 'element')} of {part.name}"
            if on_kinks > unresolved / 2 and not analytic.problem.is_low_precision:
                doubts.append(f"{elements} lie on kinks or jumps, where there is no derivative. Try other inputs")
            else:
                doubts.append(_too_noisy(analytic.problem, elements))
    return all_resolutions, doubts


def _resolutions(
    analytic: AnalyticJacobian, part: Part, columns: Sequence[Column], largest_entry: float
) -> list[float]:
    """The relative resolution of each resolved column of one input. `largest_entry` is the largest of all inputs."""
    epsilon = analytic.problem.epsilon
    limit_for_zero = min(math.sqrt(epsilon), _MAX_RESOLUTION)
    if analytic.is_negligible(part) and largest_entry:
        return [share for column in columns if (share := column.resolution / largest_entry) <= limit_for_zero]
    min_scale = max((column.largest for column in columns), default=0) / _MAX_COLUMN_RATIO
    shares = []
    for column in columns:
        # A column of zeros has no scale of its own. It is resolved if its absolute tolerance is small.
        is_zero = column.largest <= min(column.resolution, epsilon * _ZERO_EPSILONS)
        scale = 1 if is_zero and column.resolution < limit_for_zero else np.maximum(column.largest, min_scale)
        shares.append(float(column.resolution / scale))
    return [share for share in shares if share <= _MAX_RESOLUTION]


def _doubts_of_searches(problem: Problem, searches: Sequence[SuspectSearch], kinks: Sequence[Column]) -> Iterator[str]:
    parts_with_kinks = {problem.inputs.part_at(column.position) for column in kinks}
    for search in searches:
        part = search.part
        if not search.is_elementwise and search.resolution > max(1, _MAX_PROJECTION_NOISE * math.sqrt(part.size)):
            yield _too_noisy(problem, f"random projections of {part.name}")
        elif search.has_mismatch and part not in parts_with_kinks:
            yield (
                f"the gradient of {part.name} disagrees with differences along a random direction, "
                "but no single element was found to be wrong. Try a smaller input"
            )


def _too_noisy(problem: Problem, what: str) -> str:
    if problem.is_low_precision:
        return f"{what} are lost in rounding noise. Finite differences need more bits: pass a reference, or try float64"
    return f"{what} are lost in the function's noise. Try float64, a reference, or other inputs"


def _describe_failure(result: Check, analytic: AnalyticJacobian, judged: Sequence[Column], checked: int) -> Check:
    problem = analytic.problem
    failed = [column for column in judged if column.is_wrong]
    worst = diagnosis.worst_entries(problem, failed)
    elements = f"{len(failed):,} of {words.count(checked, 'input element')}"
    if checked < problem.x.size:
        elements += " checked one by one"
    if len(problem.inputs.parts) > 1:
        names = dict.fromkeys(problem.inputs.part_at(column.position).name for column in failed)
        elements += f", in {words.listing(list(names))}"
    first = worst[0]
    values = f"{words.number(first.analytic, 6)}, not {words.number(first.numeric, 6)} ± {first.error:.1g}"
    return result._replace(
        verdict="fail",
        max_error=float(np.max([result.max_error, *(abs(entry.analytic - entry.numeric) for entry in worst)])),
        message=f"wrong for {elements}: d {first.output} / d {first.input} is {values}",
        cause=diagnosis.likely_cause(analytic, judged, is_whole_jacobian=result.method == "jacobian"),
        worst=worst,
        map=diagnosis.jacobian_map(problem, judged),
    )
