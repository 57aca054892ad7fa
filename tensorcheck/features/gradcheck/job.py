"""Runs gradient checks: of built-in ops, of an expression, or of the user's function."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorcheck.arrays.autodiff.expression import Expression
from tensorcheck.arrays.autodiff.ops import OPS, find_op
from tensorcheck.arrays.autodiff.ops.op import SAMPLE_INPUTS, Op
from tensorcheck.arrays.autodiff.tape import is_inexact
from tensorcheck.core.dtypes import DTYPES, Array, DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.findings import failed
from tensorcheck.features.gradcheck import binding, loader
from tensorcheck.features.gradcheck.arguments import leaf_values
from tensorcheck.features.gradcheck.check import check_expression, check_function
from tensorcheck.features.gradcheck.frameworks import choose_framework
from tensorcheck.features.gradcheck.request import Request
from tensorcheck.features.gradcheck.results import Check, Gradchecks, OpEntry
from tensorcheck.features.gradcheck.rules import report_on
from tensorcheck.features.gradcheck.subjects import ExpressionSubject
from tensorcheck.features.gradcheck.user_code import UserCode, UserCodeError
from tensorcheck.features.gradcheck.view import VIEW
from tensorcheck.inspection.input_specs import as_list, named_arrays, read_inputs, sweep
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime

_OP_DTYPES = [DTYPES[name] for name in ("float32", "float64", "complex64", "complex128")]


def run(request: Request, runtime: Runtime) -> Report[Gradchecks]:
    if request.listing:
        ops = [OpEntry(name=op.name, example=op.sample, complex=op.complex) for op in _requested_ops(request)]
        return Report("gradcheck", Gradchecks(checks=[], ops=ops), view=VIEW)
    policy = request.policy()
    try:
        checks = _run_checks(replace(request, progress=runtime.engine.progress), runtime)
    except UserCodeError as error:
        if not isinstance(request.fn, str):  # A Python caller gets the exception itself.
            raise
        return Report("gradcheck", Gradchecks(checks=[]), [failed(None, request.fn, str(error))], view=VIEW)
    return report_on(checks, policy).shown_with(VIEW)


def _run_checks(request: Request, runtime: Runtime) -> list[Check]:
    """One check for each op and dtype, or for each size in a sweep such as randn:{3,4}."""
    expression = request.expr
    if expression is None and request.fn is None:
        return _check_ops(request)
    if request.values is not None:
        cases = {"": named_arrays(request.values, expression.names) if expression else request.values}
    else:
        cases = {label: read_inputs(specs, request, runtime.engine) for label, specs in sweep(request.specs).items()}
    if expression:
        subjects = {
            f"{expression.text} {label}".strip(): ExpressionSubject(expression, x) for label, x in cases.items()
        }
        return [check_expression(name, subject, request) for name, subject in subjects.items()]
    if isinstance(request.fn, str):
        return [_check_named_function(request, request.fn, label, inputs) for label, inputs in cases.items()]
    return [_check_callable(request, cases[""])]


def _check_named_function(request: Request, name: str, label: str, inputs: Mapping[str, Array]) -> Check:
    """Imports and checks a function that the command line names. A class of modules is instantiated first."""
    names = {"vjp": request.vjp, "grad": request.grad, "reference": request.reference, "fn": name}
    loaded: dict[str, Any] = {field: loader.load(str(each), name) for field, each in names.items() if each}
    framework = choose_framework(replace(request, **loaded), leaf_values(inputs))
    first_float = next(filter(is_inexact, inputs.values()), None)
    with UserCode("creating the module"):
        for field in ("fn", "reference"):
            loaded[field] = framework.instantiate(loaded.get(field), first_float, request.seed)
    return check_function(f"{name} {label}".strip(), framework, inputs, replace(request, **loaded))


def _check_callable(request: Request, inputs: Any) -> Check:
    """Checks a function from Python, whose inputs may be one value, a sequence, or a mapping by name."""
    framework = choose_framework(request, leaf_values({"": inputs}))
    target = framework.callable(request.fn)
    if not isinstance(inputs, Mapping) or binding.is_one_argument(target, inputs):
        values = as_list(inputs)
        inputs = dict(zip(binding.positional_names(target, len(values)), values, strict=True))
    return check_function(getattr(request.fn, "__name__", type(request.fn).__name__), framework, inputs, request)


def _requested_ops(request: Request) -> list[Op]:
    return [find_op(name) for name in dict.fromkeys(request.ops or OPS)]


def sample_inputs(expression: Expression, dtype: DType, seed: int) -> dict[str, Array]:
    """Random inputs for an op's sample expression."""
    random, inputs = np.random.default_rng(seed), {}
    for name in expression.names:
        shape, low, high = SAMPLE_INPUTS[name]
        imaginary = 1j * random.uniform(-1, 1, shape) if dtype.kind == "complex" else 0
        inputs[name] = np.asarray(random.uniform(low, high, shape) + imaginary).astype(dtype.to_numpy())
    return inputs


def _check_ops(request: Request) -> list[Check]:
    checks = []
    for op in _requested_ops(request):
        expression = Expression(op.sample)
        for dtype in [request.dtype] if request.dtype else _OP_DTYPES:
            if op.complex or dtype.kind != "complex":
                subject = ExpressionSubject(expression, sample_inputs(expression, dtype, request.seed))
                checks.append(check_expression(op.name, subject, request)._replace(notes=()))
            elif request.dtype and request.ops:
                raise UsageError(f"{op.name} takes no complex values")
    return checks
