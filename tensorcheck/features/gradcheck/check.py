"""Checks one function's gradient: first its values, then that it is consistent, and then its Jacobian."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorcheck.core import words
from tensorcheck.core.dtypes import Array
from tensorcheck.features.gradcheck import user_function
from tensorcheck.features.gradcheck.analytic import AnalyticJacobian, ForwardJacobian, ReverseJacobian
from tensorcheck.features.gradcheck.columns import ColumnChecker
from tensorcheck.features.gradcheck.consistency import ConsistencyChecks
from tensorcheck.features.gradcheck.frameworks.base import Framework
from tensorcheck.features.gradcheck.function import BackwardFunction, Function
from tensorcheck.features.gradcheck.problem import Problem, dense_seed
from tensorcheck.features.gradcheck.reference import compare_with_reference, match_inputs
from tensorcheck.features.gradcheck.request import Request
from tensorcheck.features.gradcheck.results import Check, LeftOut
from tensorcheck.features.gradcheck.subjects import Subject, WrongShape
from tensorcheck.features.gradcheck.verdict import compare_with_differences

_DETERMINISM_REPEATS = 3  # Saves time: the function is called only this many more times to see if it repeats itself.
_REORDERING_EPSILONS = 16  # Two calls may differ by this many epsilons, since a parallel sum has no fixed order.


def check_expression(name: str, subject: Subject, request: Request) -> Check:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # Steps may leave the domain.
        return _note_weak_inputs(_check(name, Problem(subject), None, request), list(subject.inputs.values()))


def check_function(name: str, framework: Framework, inputs: Mapping[str, Any], request: Request) -> Check:
    """Checks `request.fn`, which is a callable by now, as are its vjp, grad and reference."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            function, reference = user_function.wrap(request, framework, inputs), None
            if request.reference:
                function, reference = match_inputs(function, user_function.wrap_reference(request, framework, inputs))
            problem = Problem(function)
            result = _check(name, problem, reference, request)
            if request.order == 2 and result.verdict == "pass":
                result = _check_second_order(result, problem, function, reference, request)
        finally:
            framework.restore_modules()
    return _note_weak_inputs(result, [variable.values for variable in function.arguments.variables if variable.leaf])


def _note_weak_inputs(result: Check, inputs: list[Array]) -> Check:
    """Adds a note to a pass on inputs that would hide many mistakes."""
    if result.verdict != "pass" or not inputs:
        return result
    advice = "Inputs such as randn:8x8 have both signs"
    if not any(np.any(x) for x in inputs):
        return result.with_notes(f"The inputs were all zero, where many wrong gradients happen to be right. {advice}")
    if all(not np.iscomplexobj(x) and np.all(x >= 0) for x in inputs):
        return result.with_notes(f"The inputs were all positive, so no branch for negative values ran. {advice}")
    return result


def _check_second_order(
    first: Check, problem: Problem, function: Function, reference: Function | None, request: Request
) -> Check:
    """Checks the backward pass as a function in its own right."""
    seeds = problem.outputs.unflatten_seed(dense_seed(problem.y.size, np.random.default_rng([request.seed, 2])))
    cotangents = {part.index: seeds[part.index] for part in problem.outputs.parts}
    reference_backward = reference and BackwardFunction(reference, cotangents)
    second = _check(first.name, Problem(BackwardFunction(function, cotangents)), reference_backward, request)
    return second._replace(
        order=2,
        is_zero=first.is_zero,
        message=second.message and f"the first derivative is right, but not the second: {second.message}",
        checked=first.checked,
        left_out=first.left_out,
        notes=list(dict.fromkeys([*first.notes, *second.notes])),
    )


def _check(
    name: str, problem: Problem, reference: Function | None, request: Request, *, try_variations: bool = True
) -> Check:
    """With `try_variations`, a user's function is also tried with other memory layouts, and with frozen inputs."""
    subject, inputs = problem.subject, problem.inputs
    left_out = [*subject.left_out, *(LeftOut(subject.output_names[i], "without a gradient") for i in problem.skipped)]
    for part in (*inputs.all_parts, *problem.outputs.all_parts):
        if masked := part.all_values.size - part.size:
            left_out.append(LeftOut(f"{words.count(masked, 'value')} of {part.name}", "infinite"))
    result = Check(
        name=name,
        dtype=max((part.dtype for part in inputs.parts), key=lambda dtype: dtype.epsilon).name,
        verdict="fail",
        max_error=math.nan,
        resolution=None,
        seed=request.seed,
        elements=problem.x.size,
        method=None,
        message=None,
        cause=None,
        mode=subject.mode,
        checked=[part.name for part in inputs.parts],
        left_out=left_out,
    )
    if nonfinite := _describe_nonfinite(problem):
        return result.failing(nonfinite)
    if not _is_deterministic(problem):
        return result.inconclusive(
            "the function is not deterministic: two calls with the same inputs differ. "
            "Set the random seed inside the function, or switch off dropout"
        )
    random = np.random.default_rng(request.seed)
    problem.detect_output_precision(random)
    try:
        analytic = ReverseJacobian(problem, random) if problem.is_reverse else ForwardJacobian(problem, random)
        return _check_derivative(result, analytic, reference, random, request, try_variations)
    except WrongShape as error:
        return result.failing(str(error))


def _check_derivative(
    result: Check,
    analytic: AnalyticJacobian,
    reference: Function | None,
    random: np.random.Generator,
    request: Request,
    try_variations: bool,
) -> Check:
    problem, subject = analytic.problem, analytic.problem.subject
    # A gradient must be finite everywhere, but the tangent of a masked output may be anything.
    arrays = analytic.result_arrays if problem.is_reverse else problem.outputs.unflatten_seed(analytic.result)
    if nonfinite := problem.result_space.describe_first(lambda values: ~np.isfinite(values), arrays):
        return result.failing(f"the {problem.result_name} of {nonfinite}, though the output is finite")
    consistency = ConsistencyChecks(subject, analytic, request) if isinstance(subject, Function) else None
    if consistency and (fault := next(consistency.basic_faults(), None)):
        return result.failing(*fault)
    if reference:
        result = compare_with_reference(result, analytic, reference, random, request)
    else:
        result = compare_with_differences(result, ColumnChecker(analytic, random, request), request.progress)
    if not problem.has_gradient and result.verdict != "fail":
        return result.inconclusive("no output has a gradient: all are detached, or marked as not differentiable")
    if not consistency or not try_variations:
        return result
    if result.verdict == "fail":
        return result._replace(cause=consistency.strides_cause() or result.cause)
    if fault := next(consistency.cotangent_layout_faults(), None):
        return result.failing(*fault)
    if isinstance(subject, BackwardFunction):
        return result
    if fault := next(consistency.frozen_input_faults(), None):
        return result.failing(*fault)
    return consistency.try_input_layouts(
        result, lambda function: _check(result.name, Problem(function), reference, request, try_variations=False)
    )


def _describe_nonfinite(problem: Problem) -> str | None:
    """Names the first NaN in the inputs, or the first NaN or Inf in the outputs that is not a mask.

    -Inf in an output counts as a mask, and so does +Inf if an input is masked. Some output must be finite, though.
    """
    inputs, outputs = problem.inputs, problem.outputs
    if found := inputs.describe_first(np.isnan, inputs.arrays):
        return f"the input {found}"
    has_masked_input = any(part.unmasked is not None for part in inputs.all_parts)

    def is_bad(values: Array) -> Any:
        if not outputs.size:
            return ~np.isfinite(values)
        return np.isnan(values) if has_masked_input else np.isnan(values) | np.isposinf(values)

    found = outputs.describe_first(is_bad, outputs.arrays)
    return found and f"the output {found}"


def _is_deterministic(problem: Problem) -> bool:
    tolerance = min(_REORDERING_EPSILONS * problem.epsilon, problem.negligible_share) * np.abs(problem.y).max()
    repeats = (problem.evaluate(problem.inputs.arrays) for _ in range(_DETERMINISM_REPEATS))
    return all(np.all(np.abs(y - problem.y) <= tolerance) for y in repeats)
