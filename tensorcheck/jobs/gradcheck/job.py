"""Turns gradient checks into a report, and runs those of the built-in ops."""

from collections.abc import Sequence

import numpy as np

from tensorcheck.autodiff.expression import Expression
from tensorcheck.autodiff.ops import OPS
from tensorcheck.autodiff.ops.op import SAMPLE_INPUTS, Op
from tensorcheck.core import words
from tensorcheck.core.dtypes import DTYPES, Array, DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Finding, Problem, Report
from tensorcheck.jobs.gradcheck.check import Options, check
from tensorcheck.jobs.gradcheck.results import Check, Gradchecks, OpEntry
from tensorcheck.jobs.gradcheck.subjects import ExpressionSubject

OP_DTYPES = [DTYPES[name] for name in ("float32", "float64", "complex64", "complex128")]
_COARSE_RESOLUTION = 0.1  # A pass that is coarser gets a note.


def _report(body: Gradchecks) -> Report:
    """A Report's body is plain dicts."""
    fields = {"checks": [each._asdict() | {"worst": [entry._asdict() for entry in each.worst]} for each in body.checks]}
    if body.ops is not None:
        fields["ops"] = [op._asdict() for op in body.ops]
    return Report("gradcheck", fields)


def report_of(checks: Sequence[Check]) -> Report:
    report = _report(Gradchecks(checks))
    failed = any(result.verdict == "fail" for result in checks)
    for result in checks:
        name = f"{result.name} ({result.dtype})" if len(checks) > 1 else result.name
        message = result.message or ""
        if result.verdict == "fail":
            cause = f". Likely cause: {result.cause}" if result.cause else ""
            report.findings.append(Finding("gradient", "error", None, name, message + cause))
        elif result.verdict == "inconclusive" and failed:
            report.findings.append(Finding("inconclusive", "warning", None, name, message))
        elif result.verdict == "inconclusive":
            report.errors.append(Problem(None, name, f"inconclusive: {message}"))
        if result.verdict == "pass" and result.unresolved:
            report.notes.append(f"In {name}, noise left {words.count(result.unresolved, 'element')} without a verdict")
        if result.verdict == "pass" and result.resolution is not None and result.resolution > _COARSE_RESOLUTION:
            report.notes.append(f"In {name}, an error in a few elements could hide in the noise. Float64 would show it")
        if result.kinks:
            report.notes.append(f"Skipped in {name}, as they lie on a kink or a jump: {words.listing(result.kinks)}")
    return report


def report_of_error(name: str, error: Exception) -> Report:
    report = _report(Gradchecks(checks=[]))
    report.errors.append(Problem(None, name, str(error)))
    return report


def list_ops(names: Sequence[str]) -> Report:
    ops = [OpEntry(name=op.name, example=op.sample, complex=op.complex) for op in _find_ops(names)]
    return _report(Gradchecks(checks=[], ops=ops))


def _find_ops(names: Sequence[str]) -> list[Op]:
    for name in names:
        if name not in OPS:
            raise UsageError(f"unknown op '{name}'{words.suggestion(name, OPS) or '. --list shows them'}")
    return [OPS[name] for name in dict.fromkeys(names or OPS)]


def sample_inputs(expression: Expression, dtype: DType, seed: int) -> dict[str, Array]:
    random, inputs = np.random.default_rng(seed), {}
    for name in expression.names:
        shape, low, high = SAMPLE_INPUTS[name]
        imaginary = 1j * random.uniform(-1, 1, shape) if dtype.kind == "complex" else 0
        inputs[name] = np.asarray(random.uniform(low, high, shape) + imaginary).astype(dtype.to_numpy())
    return inputs


def check_ops(names: Sequence[str], dtype: DType | None, options: Options) -> Report:
    checks = []
    for op in _find_ops(names):
        expression = Expression(op.sample)
        for each in [dtype] if dtype else OP_DTYPES:
            if op.complex or each.kind != "complex":
                inputs = sample_inputs(expression, each, options.seed)
                checks.append(check(op.name, ExpressionSubject(expression, list(inputs)), inputs, options))
            elif dtype and names:
                raise UsageError(f"{op.name} takes no complex values")
    return report_of(checks)
