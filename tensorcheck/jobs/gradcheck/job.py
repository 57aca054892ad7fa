"""Turns gradient checks into a report, and runs those of the built-in ops."""

from collections.abc import Sequence

import numpy as np

from tensorcheck.autodiff.expression import Expression
from tensorcheck.autodiff.ops import OPS
from tensorcheck.autodiff.ops.op import SAMPLE_INPUTS, Op
from tensorcheck.core import words
from tensorcheck.core.dtypes import DTYPES, Array, DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Entry, Finding, Problem, Report
from tensorcheck.jobs.gradcheck.check import Options, check
from tensorcheck.jobs.gradcheck.subjects import ExpressionSubject

OP_DTYPES = [DTYPES[name] for name in ("float32", "float64", "complex64", "complex128")]


def report_of(checks: Sequence[Entry]) -> Report:
    report = Report("gradcheck", {"checks": list(checks)})
    failed = any(entry["verdict"] == "fail" for entry in checks)
    for entry in checks:
        name = f"{entry['name']} ({entry['dtype']})" if checks[1:] else entry["name"]
        if entry["verdict"] == "fail":
            cause = f". Likely cause: {entry['cause']}" if entry["cause"] else ""
            report.findings.append(Finding("gradient", "error", None, name, entry["message"] + cause))
        elif entry["verdict"] == "inconclusive" and failed:
            report.findings.append(Finding("inconclusive", "warning", None, name, entry["message"]))
        elif entry["verdict"] == "inconclusive":
            report.errors.append(Problem(None, name, f"inconclusive: {entry['message']}"))
        if entry["unresolved"] and entry["verdict"] == "pass":
            report.notes.append(
                f"In {name}, noise left {words.count(entry['unresolved'], 'element')} without a verdict"
            )
        if entry["verdict"] == "pass" and entry["resolution"] > 0.1:
            report.notes.append(f"In {name}, an error in a few elements could hide in the noise. Float64 would show it")
        if entry["kinks"]:
            report.notes.append(f"Skipped in {name}, as they lie on a kink or a jump: {words.listing(entry['kinks'])}")
    return report


def find_ops(names: Sequence[str]) -> list[Op]:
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
    for op in find_ops(names):
        expression = Expression(op.sample)
        for each in [dtype] if dtype else OP_DTYPES:
            if op.complex or each.kind != "complex":
                inputs = sample_inputs(expression, each, options.seed)
                checks.append(check(op.name, ExpressionSubject(expression, list(inputs)), inputs, options))
            elif dtype and names:
                raise UsageError(f"{op.name} takes no complex values")
    return report_of(checks)
