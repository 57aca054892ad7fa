"""Expressions and gradient checks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorcheck.autodiff.expression import Expression
from tensorcheck.core.dtypes import Array, from_numpy
from tensorcheck.core.errors import NumericsError, UsageError
from tensorcheck.frameworks.arrays import as_array
from tensorcheck.jobs import evaluate as evaluation
from tensorcheck.jobs.gradcheck import frameworks, job, subjects
from tensorcheck.jobs.gradcheck.check import Options, check
from tensorcheck.jobs.gradcheck.results import Check
from tensorcheck.render import render
from tensorcheck.render.page import ViewOptions


class GradcheckResult:
    """True if the verdict is "pass". `str()` gives the full report."""

    def __init__(self, result: Check) -> None:
        self._check = result
        self.verdict: str = result.verdict
        self.max_error: float = result.max_error
        self.ok: bool = self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        """One line, which is what pytest shows."""
        detail = ". ".join(filter(None, (self._check.cause, self._check.message))) or f"max_error {self.max_error:.2g}"
        return f"<gradcheck {self.verdict}: {detail}>"

    def __str__(self) -> str:
        return render("text", job.report_of([self._check]), ViewOptions())


def evaluate(expression: str, inputs: Any) -> Any:
    """The value of an expression. Raises NumericsError at the first op that makes a NaN or Inf."""
    parsed = Expression(expression)
    report, results = evaluation.evaluate(parsed, _arrays(_by_name(inputs, parsed.names)))
    if not report.ok:
        failure = report.findings[-1]
        raise NumericsError(": ".join(filter(None, (failure.tensor, failure.message))))
    copies = [values.copy() for values in results.values()]  # An op such as reshape returns a view of its input.
    return copies[0] if "result" in results else copies


def gradcheck(fn: str | Callable[..., Any], inputs: Any, *, vjp: Callable[..., Any] | None = None) -> GradcheckResult:
    """Checks the gradient of an expression, a PyTorch or JAX function, or a NumPy one with `vjp(g, *inputs)`."""
    if isinstance(fn, str):
        if vjp is not None:
            raise UsageError("an expression has its own vjp")
        expression = Expression(fn)
        given = _by_name(inputs, expression.names)
        of_expression = subjects.ExpressionSubject(expression, list(given))
        return GradcheckResult(check(fn, of_expression, _arrays(given), Options()))
    if not callable(fn):
        raise UsageError("fn must be an expression or a callable")
    if isinstance(inputs, Mapping):
        given = {name: inputs[name] for name in subjects.in_call_order(fn, list(inputs))}
    else:
        count, names = len(_listed(inputs)), subjects.parameter_names(fn)
        if len(names) < count:
            names = [f"x{at}" for at in range(count)] if count > 1 else ["x"]
        given = _by_name(inputs, names[:count])
    devices = [str(x.device) for x in given.values() if hasattr(x, "detach") and x.device.type != "cpu"]
    subject = frameworks.function_subject(fn, vjp, device=next(iter(devices), None), samples=list(given.values()))
    subject.constants = _constants(list(given.values()))
    placeholders: dict[str, Any] = {
        name: False if at in subject.constants else x for at, (name, x) in enumerate(given.items())
    }
    on_cpu = {name: x.cpu() if hasattr(x, "detach") else x for name, x in placeholders.items()}
    return GradcheckResult(check(getattr(fn, "__name__", type(fn).__name__), subject, _arrays(on_cpu), Options()))


def _constants(arguments: Sequence[Any]) -> dict[int, Any]:
    """Settings beside the arrays. If some tensors require a gradient, all else is constant, as in PyTorch's checker."""
    if any(getattr(x, "requires_grad", False) for x in arguments):
        return {at: x for at, x in enumerate(arguments) if not getattr(x, "requires_grad", False)}
    has_torch_tensors = any(hasattr(x, "detach") for x in arguments)
    settings = (int, float, str, type(None)) if has_torch_tensors else (int, str, type(None))
    has_arrays = any(hasattr(x, "shape") for x in arguments)
    return {at: x for at, x in enumerate(arguments) if has_arrays and isinstance(x, settings)}


def _listed(inputs: Any) -> Sequence[Any]:
    return inputs if subjects.is_several(inputs) else [inputs]


def _by_name(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    listed = inputs if isinstance(inputs, list) and len(names) != 1 else _listed(inputs)
    if len(listed) != len(names):
        raise UsageError(f"there are {len(listed)} inputs for the {len(names)} names {', '.join(names)}")
    return dict(zip(names, listed, strict=True))


def _arrays(inputs: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {}
    for name, value in inputs.items():
        array = as_array(value)
        if from_numpy(array.dtype) is None:
            raise UsageError(f"{name} must hold numbers, but its dtype is {array.dtype}")
        plain_integers = array.dtype.kind in "iu" and not hasattr(value, "dtype")
        arrays[name] = array.astype(float if plain_integers else array.dtype.newbyteorder("="), copy=False)
    return arrays
