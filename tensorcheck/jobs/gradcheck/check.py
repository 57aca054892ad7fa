"""Checks one function's gradient, and gives the verdict."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorcheck.core import words
from tensorcheck.core.dtypes import Array
from tensorcheck.jobs.gradcheck import diagnosis
from tensorcheck.jobs.gradcheck.columns import Column, Judge
from tensorcheck.jobs.gradcheck.problem import Problem, Space, WrongShape
from tensorcheck.jobs.gradcheck.results import Check, Method
from tensorcheck.jobs.gradcheck.search import Search
from tensorcheck.jobs.gradcheck.subjects import Subject

_EVERY_COLUMN, _EVERY_ROW = 1200, 4096  # Up to these sizes, the whole Jacobian is compared.
_FEW_COLUMNS = 64  # Up to this, every column is judged, however many rows it has.
_SAMPLED_COLUMNS, _SAMPLED_ELEMENTWISE_COLUMNS = 6, 2
_ENOUGH_FAILURES, _ENOUGH_FAILED_SUSPECTS = 64, 3
_FUNCTION_REPEATS, _GRADIENT_REPEATS = 3, 2
_REORDERING_EPSILONS = 16  # What the order of a parallel sum may change.
_USEFUL = 0.1  # A column whose tolerance is a larger share of its entries says too little.
_ZERO_EPSILONS = 1 / 8  # A column below this is zero.
_SMALL_COLUMN_RATIO = 10  # No column is judged on a scale further below the largest one's.
_COLUMNS_PER_RESOLVED = 3  # A pass needs one in so many resolved.
_USEFUL_PROJECTION = 0.03  # Of the gradient's norm.


class Options(NamedTuple):
    seed: int = 0
    atol: float = 0.0
    rtol: float = 0.0


def check(name: str, subject: Subject, inputs: Mapping[str, Array], options: Options) -> Check:
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Steps leave functions' domains on purpose.
        problem = Problem(subject, inputs)
        result = Check(
            name=name,
            dtype=max(problem.inputs.dtypes, key=lambda dtype: dtype.epsilon).name,
            verdict="fail",
            max_error=math.nan,
            resolution=None,
            seed=options.seed,
            elements=problem.x.size,
            method=None,
            message=None,
            cause=None,
        )
        try:
            return _examine(result, problem, options)
        except WrongShape as error:
            return result._replace(message=str(error))


def _examine(result: Check, problem: Problem, options: Options) -> Check:
    """Fills in `result`, which is a failure until shown otherwise."""
    random = np.random.default_rng(options.seed)
    if bad := _first_non_finite(problem.x, problem.inputs):
        return result._replace(message=f"the input {bad}")
    if bad := _first_non_finite(problem.y, problem.outputs):
        return result._replace(message=f"the output {bad}")
    for _ in range(_FUNCTION_REPEATS):
        if _differs(problem.value(problem.x), problem.y, problem):
            return _not_deterministic(result, "function")
    problem.notice_narrow_outputs(random)
    judge = Judge(problem, random, options.atol, options.rtol)
    if bad := _first_non_finite(judge.dense, problem.inputs):
        return result._replace(message=f"the gradient of {bad}, though the output is finite")
    for _ in range(_GRADIENT_REPEATS):
        if _differs(problem.vjp(judge.cotangent, problem.pullback_at(problem.x)), judge.dense, problem):
            return _not_deterministic(result, "gradient")
    if problem.x.size <= _EVERY_COLUMN and problem.y.size <= _EVERY_ROW:
        judge.jacobian = np.array([problem.row(output) for output in range(problem.y.size)])
        return _verdict(result, problem, _every_column(judge), "jacobian")
    if problem.x.size <= _FEW_COLUMNS:
        return _verdict(result, problem, _every_column(judge), "columns")
    search = Search(judge)
    method: Method = "diagonal" if search.elementwise else "projections"
    return _verdict(result, problem, _searched_columns(judge, search), method, search)


def _first_non_finite(values: Array, space: Space) -> str | None:
    bad = np.flatnonzero(~np.isfinite(values))
    return f"{space.label(int(bad[0]))} is {words.number(float(values[bad[0]]))}" if bad.size else None


def _differs(again: Array, first: Array, problem: Problem) -> bool:
    return not np.all(np.abs(again - first) <= _REORDERING_EPSILONS * problem.epsilon * np.abs(first).max())


def _inconclusive(result: Check, message: str) -> Check:
    return result._replace(verdict="inconclusive", message=message)


def _not_deterministic(result: Check, what: str) -> Check:
    advice = "Fix its seed inside it, or switch off dropout"
    return _inconclusive(result, f"the {what} is not deterministic: two calls with the same inputs differ. {advice}")


def _every_column(judge: Judge) -> list[Column]:
    columns, failures = [], 0
    for position in range(judge.problem.x.size):
        columns.append(judge.judge(position))
        failures += bool(columns[-1].wrong.any())
        if min(failures, judge.careful_columns) >= _ENOUGH_FAILURES:
            break
    return columns


def _searched_columns(judge: Judge, search: Search) -> list[Column]:
    """The suspects, and a sample of the rest if none of them is wrong."""
    problem, columns = judge.problem, []
    for position in search.suspects():
        columns.append(judge.judge(position))
        if sum(column.wrong.any() for column in columns) >= _ENOUGH_FAILED_SUSPECTS:
            break
    if not any(column.wrong.any() for column in columns):
        count = _SAMPLED_ELEMENTWISE_COLUMNS if search.elementwise else _SAMPLED_COLUMNS
        sampled = judge.random.choice(problem.x.size, count, replace=False).tolist()
        # A small input beside a large one must not go unseen.
        columns += map(judge.judge, dict.fromkeys([*sampled, *problem.inputs.starts[:-1].tolist()]))
    return columns


def _relative_resolution(column: Column, largest: float, epsilon: float) -> float:
    """A column that is all but zero is judged on the scale of the others, or is simply right to be zero."""
    is_zero = column.size <= min(column.resolution, epsilon * _ZERO_EPSILONS)
    if is_zero and column.resolution < min(epsilon**0.5, _USEFUL):
        return column.resolution
    return float(column.resolution / np.maximum(column.size, largest / _SMALL_COLUMN_RATIO))


def _verdict(
    result: Check, problem: Problem, columns: Sequence[Column], method: Method, search: Search | None = None
) -> Check:
    kinks = [column for column in columns if column.skipped]
    judged = [column for column in columns if not column.skipped]
    errors = [c.gap[:-1][np.isfinite(c.tolerance[:-1]) | c.wrong[:-1]] for c in judged]
    largest = max((column.size for column in judged), default=0)
    shares = [_relative_resolution(column, largest, problem.epsilon) for column in judged]
    resolved = [share for share in shares if share <= _USEFUL]
    result = result._replace(
        max_error=float(np.concatenate(errors).max(initial=0)) if errors else math.nan,
        resolution=max(problem.epsilon, *resolved) if resolved else None,
        method=method,
        unresolved=len(judged) - len(resolved),
        kinks=[problem.inputs.label(column.position) for column in kinks],
    )
    if any(column.wrong.any() for column in judged):
        return _failure(result, problem, judged, len(columns))
    if search and result.resolution is not None:
        result = result._replace(resolution=float(max(result.resolution, search.resolution)))
    if _COLUMNS_PER_RESOLVED * len(resolved) < len(columns):
        undecided = len(columns) - len(resolved)
        if 2 * len(kinks) > undecided:
            reason = "lie on kinks or jumps. Try other inputs"
        else:
            reason = "are lost in the function's noise. Try float64, or other inputs"
        return _inconclusive(result, f"{undecided:,} of {words.count(len(columns), 'element')} {reason}")
    if search and not search.elementwise and search.resolution > max(1, _USEFUL_PROJECTION * math.sqrt(problem.x.size)):
        message = "projections of so many elements are lost in the function's noise. Try float64, or a smaller input"
        return _inconclusive(result, message)
    if search and search.unexplained and not kinks:
        return _inconclusive(result, "a projection disagrees, but no element was found to. Try a smaller input")
    return result._replace(verdict="pass")


def _failure(result: Check, problem: Problem, judged: Sequence[Column], looked_at: int) -> Check:
    failed = [column for column in judged if column.wrong.any()]
    worst = diagnosis.worst_entries(problem, failed)
    share = f"{len(failed):,} of {words.count(looked_at, 'input element')}"
    if looked_at < problem.x.size:
        share += " looked at closely"
    first = worst[0]
    values = f"{words.number(first.analytic, 6)}, not {words.number(first.numeric, 6)} ± {first.error:.1g}"
    return result._replace(
        verdict="fail",
        max_error=float(np.max([result.max_error, *(abs(entry.analytic - entry.numeric) for entry in worst)])),
        message=f"wrong for {share}: d {first.output} / d {first.input} is {values}",
        cause=diagnosis.likely_cause(problem, judged, complete=result.method == "jacobian"),
        worst=worst,
        map=diagnosis.jacobian_map(problem, judged),
    )
