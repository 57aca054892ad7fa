"""Checks one function's gradient, and gives the verdict."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorcheck.core import words
from tensorcheck.core.dtypes import Array
from tensorcheck.core.report import Entry
from tensorcheck.jobs.gradcheck import diagnosis
from tensorcheck.jobs.gradcheck.columns import Column, Judge
from tensorcheck.jobs.gradcheck.problem import Problem, WrongShape
from tensorcheck.jobs.gradcheck.search import Search
from tensorcheck.jobs.gradcheck.subjects import Subject

_EVERY_COLUMN, _EVERY_ROW = 1200, 4096  # Up to these sizes, the whole Jacobian is compared.
_SAMPLED_COLUMNS = 6
_ENOUGH_FAILURES = 64
_USEFUL = 0.1  # A column whose tolerance is a larger share of its entries says too little.


class Options(NamedTuple):
    seed: int = 0
    atol: float = 0.0
    rtol: float = 0.0


def check(name: str, subject: Subject, inputs: Mapping[str, Array], options: Options) -> Entry:
    """One of the report's `checks`."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Steps leave functions' domains on purpose.
        problem = Problem(subject, inputs)
        entry: Entry = {
            "name": name,
            "dtype": max(problem.inputs.dtypes, key=lambda dtype: dtype.epsilon).name,
            "verdict": "fail",
            "max_error": math.nan,
            "resolution": None,
            "seed": options.seed,
            "elements": problem.x.size,
            "method": None,
            "message": None,
            "cause": None,
            "unresolved": 0,
            "kinks": [],
            "worst": [],
            "map": [],
        }
        try:
            return entry | _examine(problem, options)
        except WrongShape as error:
            return entry | {"message": str(error)}


def _examine(problem: Problem, options: Options) -> Entry:
    random = np.random.default_rng(options.seed)
    for values, space, what in ((problem.x, problem.inputs, "input"), (problem.y, problem.outputs, "output")):
        if (bad := np.flatnonzero(~np.isfinite(values))).size:
            return {"message": f"the {what} {space.label(int(bad[0]))} is {words.number(float(values[bad[0]]))}"}
    if any(_differs(problem.value(problem.x), problem.y, problem) for _ in range(3)):
        return _not_deterministic("function")
    problem.notice_narrow_outputs(random)
    judge = Judge(problem, random, options.atol, options.rtol)
    if (bad := np.flatnonzero(~np.isfinite(judge.dense))).size:
        value = words.number(float(judge.dense[bad[0]]))
        return {
            "message": f"the gradient of {problem.inputs.label(int(bad[0]))} is {value}, though the output is finite"
        }
    if any(
        _differs(problem.vjp(judge.cotangent, problem.pullback_at(problem.x)), judge.dense, problem) for _ in range(2)
    ):
        return _not_deterministic("gradient")
    if problem.x.size <= _EVERY_COLUMN and problem.y.size <= _EVERY_ROW:
        judge.jacobian = np.array([problem.row(output) for output in range(problem.y.size)])
        return _verdict(problem, _every_column(judge), None, complete=True)
    if problem.x.size <= 64:
        return _verdict(problem, _every_column(judge), None, complete=False)
    search, columns = Search(judge), []
    for position in search.suspects():
        columns.append(judge.judge(position))
        if sum(column.wrong.any() for column in columns) >= 3:
            break
    if not any(column.wrong.any() for column in columns):
        sampled = random.choice(problem.x.size, 2 if search.elementwise else _SAMPLED_COLUMNS, replace=False).tolist()
        # A small input beside a large one must not go unseen.
        columns += map(judge.judge, dict.fromkeys([*sampled, *problem.inputs.starts[:-1].tolist()]))
    return _verdict(problem, columns, search, complete=False)


def _differs(again: Array, first: Array, problem: Problem) -> bool:
    """By more than the order of a parallel sum would explain."""
    return not np.all(np.abs(again - first) <= 16 * problem.epsilon * np.abs(first).max())


def _not_deterministic(what: str) -> Entry:
    advice = "Fix its seed inside it, or switch off dropout"
    return {
        "verdict": "inconclusive",
        "message": f"the {what} is not deterministic: two calls with the same inputs differ. {advice}",
    }


def _every_column(judge: Judge) -> list[Column]:
    columns, failures = [], 0
    for position in range(judge.problem.x.size):
        columns.append(judge.judge(position))
        failures += bool(columns[-1].wrong.any())
        if min(failures, judge.careful_columns) >= _ENOUGH_FAILURES:
            break
    return columns


def _verdict(problem: Problem, columns: Sequence[Column], search: Search | None, *, complete: bool) -> Entry:
    kinks = [column for column in columns if column.on_kink and np.isfinite(column.analytic).all()]
    judged = [column for column in columns if not column.on_kink or not np.isfinite(column.analytic).all()]
    errors = [np.abs(c.analytic - c.numeric)[:-1][np.isfinite(c.tolerance[:-1]) | c.wrong[:-1]] for c in judged]
    largest = max((column.size for column in judged), default=0)
    # A column that is all but zero is judged on the scale of the others, or is simply right to be zero.
    shares = [
        c.resolution
        if c.size <= min(c.resolution, problem.epsilon / 8) and c.resolution < min(problem.epsilon**0.5, _USEFUL)
        else c.resolution / np.maximum(c.size, largest / 10)
        for c in judged
    ]
    resolved = [share for share in shares if share <= _USEFUL]
    entry: Entry = {
        "max_error": float(np.concatenate(errors).max(initial=0)) if errors else math.nan,
        "resolution": float(max(*resolved, problem.epsilon, search.resolution if search else 0)) if resolved else None,
        "method": "jacobian"
        if complete
        else "columns"
        if not search
        else "diagonal"
        if search.elementwise
        else "projections",
        "unresolved": len(judged) - len(resolved),
        "kinks": [problem.inputs.label(column.position) for column in kinks],
    }
    if failed := [column for column in judged if column.wrong.any()]:
        worst = diagnosis.worst_entries(problem, failed)
        share = f"{len(failed):,} of {words.count(len(columns), 'input element')}" + " looked at closely" * (
            len(columns) < problem.x.size
        )
        first = worst[0]
        values = f"{words.number(first['analytic'], 6)}, not {words.number(first['numeric'], 6)} ± {first['error']:.1g}"
        return entry | {
            "verdict": "fail",
            "resolution": max(problem.epsilon, *resolved) if resolved else None,
            "max_error": float(np.max([entry["max_error"], *(abs(w["analytic"] - w["numeric"]) for w in worst)])),
            "message": f"wrong for {share}: d {first['output']} / d {first['input']} is {values}",
            "cause": diagnosis.likely_cause(problem, judged, complete=complete),
            "worst": worst,
            "map": diagnosis.jacobian_map(problem, judged),
        }
    if 3 * len(resolved) < len(columns):
        reason = (
            "lie on kinks or jumps. Try other inputs"
            if 2 * len(kinks) > len(columns) - len(resolved)
            else "are lost in the function's noise. Try float64, or other inputs"
        )
        return entry | {
            "verdict": "inconclusive",
            "message": f"{len(columns) - len(resolved):,} of {words.count(len(columns), 'element')} {reason}",
        }
    if search and not search.elementwise and search.resolution > max(1, 0.03 * math.sqrt(problem.x.size)):
        message = "projections of so many elements are lost in the function's noise. Try float64, or a smaller input"
        return entry | {"verdict": "inconclusive", "message": message}
    if search and search.unexplained and not kinks:
        return entry | {
            "verdict": "inconclusive",
            "message": "a projection disagrees, but no element was found to. Try a smaller input",
        }
    return entry | {"verdict": "pass"}
