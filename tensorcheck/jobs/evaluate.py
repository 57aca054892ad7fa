"""Evaluates an expression, and finds the op at which a NaN or Inf is born."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.autodiff.expression import Expression
from tensorcheck.autodiff.ops import elementwise
from tensorcheck.autodiff.tape import Call, Tape, Value, data_of, each, is_inexact
from tensorcheck.core import words
from tensorcheck.core.dtypes import Array, from_numpy
from tensorcheck.core.entries import TensorEntry
from tensorcheck.core.errors import NumericsError, UsageError
from tensorcheck.core.inventory import Fate, Item
from tensorcheck.core.report import Finding, Report
from tensorcheck.formats import memory
from tensorcheck.jobs.listing import entry_of
from tensorcheck.measure.probes import Measured
from tensorcheck.numerics.decode import decode, to_json
from tensorcheck.numerics.stats import measure

SMALL = 1000  # The most values that a report lists.
_SHOWN = 8  # Of a larger result.


class Evaluated(NamedTuple):
    expression: str
    values: Any
    results: Sequence[TensorEntry]
    printed: Sequence[TensorEntry]
    span: tuple[int, int] | None  # Of the text that failed.
    gradients: Mapping[str, Any] | None = None
    written: Sequence[str] | None = None


class _Failed(NumericsError):
    def __init__(self, rule: str, message: str, span: tuple[int, int] | None = None, name: str | None = None) -> None:
        super().__init__(message)
        self.rule, self.span, self.name = rule, span, name


def evaluate(
    expression: Expression, inputs: Mapping[str, Array], guards: Sequence[Expression] = (), *, grad: bool = False
) -> tuple[Report[Evaluated], dict[str, Array]]:
    """The report, and unless it failed, the results and the gradients by name."""
    for each_expression in (expression, *guards):
        each_expression.check_inputs(list(inputs))
    shown = shown_gradients = span = None
    scope = {name: Value(x, is_inexact(x) and name not in expression.indices) for name, x in inputs.items()}
    watcher, results = _Watcher(expression), {}
    try:
        for guard in guards:
            _check_guard(guard, scope)
        for name in expression.names:
            watcher.check_input(name, inputs[name])
        tape = Tape(watcher.forward)
        result = expression.run(tape, scope)
        outputs = list(each(result))
        results = {
            f"result.{at}" if isinstance(result, list) else "result": np.asarray(v.data) for at, v in enumerate(outputs)
        }
        for values in results.values():
            if (found := _first_nonfinite(values)) is not None:
                raise _Failed(
                    "nonfinite", f"the result holds {_kinds(values)} from its inputs, first at {words.index(found)}"
                )
        listed = [_listed(values) for values in results.values()]
        if None not in listed:
            shown = listed if isinstance(result, list) else listed[0]
        if grad:
            with np.errstate(all="ignore"):
                found_by = tape.backward([(value, np.ones_like(value.data)) for value in outputs], watcher.backward)
            varying = [name for name in expression.names if scope[name].varies]
            gradients = {name: found_by.get(scope[name], np.zeros_like(inputs[name])) for name in varying}
            shown_gradients = {name: _listed(values) for name, values in gradients.items()}
            results |= {f"grad.{name}": values for name, values in gradients.items()}
    except _Failed as failure:
        watcher.findings.append(Finding(failure.rule, "error", None, failure.name, str(failure)))
        span = failure.span
    entries = [_described(name, values) for name, values in results.items()]
    body = Evaluated(expression.text, shown, entries, watcher.printed, span, shown_gradients)
    inventory = [Item(Fate.CHECKED if name in expression.names else Fate.LEFT_OUT, None, name) for name in inputs]
    report = Report("eval", body, inventory, watcher.findings)
    return report, results if report.ok else {}


def _listed(values: Array) -> Any:
    dtype = from_numpy(values.dtype)
    return to_json(decode(values.view(dtype.storage), dtype)) if dtype and values.size <= SMALL else None


def _described(name: str, values: Array) -> TensorEntry:
    tensor = memory.tensor_of(name, values)
    entry = entry_of(tensor, Measured(measure(values.view(tensor.dtype.storage), tensor.dtype)))
    return entry._replace(values=_listed(values.reshape(-1)[:_SHOWN]))


def _first_nonfinite(values: Any, mask: Any = None) -> tuple[int, ...] | None:
    mask = ~np.isfinite(values) if mask is None else mask
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask)))) if np.any(mask) else None


def _kinds(values: Any) -> str:
    nan = np.isnan(values)
    return words.kinds(inf=np.any(np.isinf(values) & ~nan), nan=np.any(nan))


def _at(values: Any, shape: tuple[int, ...], index: tuple[int, ...]) -> str:
    return str(np.broadcast_to(values, shape)[index])


def _check_guard(guard: Expression, scope: Mapping[str, Value]) -> None:
    holds = data_of(guard.run(Tape(), scope))
    if getattr(holds, "dtype", None) != np.dtype(bool):
        raise UsageError(f"'{guard.test}' must compare something, as in 'y > 0'")
    if (index := _first_nonfinite(holds, ~holds)) is None:
        return
    known = [name for name in guard.names if np.shape(scope[name].data) in ((), holds.shape)]
    seen = ", ".join(f"{name} is {_at(scope[name].data, holds.shape, index)}" for name in known)
    where = f" for {np.count_nonzero(~holds):,} of {words.count(holds.size, 'value')}, first at {words.index(index)}"
    message = f"'{guard.test}' does not hold{where if index else ''}{': ' + seen if seen else ''}"
    raise _Failed("assert", f"{guard.message}: {message}" if guard.message else message)


class _Watcher:
    def __init__(self, expression: Expression) -> None:
        self.expression = expression
        self.findings: list[Finding] = []
        self.printed: list[TensorEntry] = []

    def check_input(self, name: str, values: Array) -> None:
        """An Inf may be a mask, and so fails only if it spreads to the result."""
        if (index := _first_nonfinite(values, np.isnan(values))) is not None:
            raise _Failed(
                "nonfinite", f"the input holds {_kinds(values)} already, first at {words.index(index)}", name=name
            )
        if (index := _first_nonfinite(values)) is not None:
            message = f"the input holds Inf already, first at {words.index(index)}"
            self.findings.append(Finding("nonfinite", "warning", None, name, message))

    def forward(self, call: Call) -> None:
        label = "".join(map(str, call.parameters))
        if call.op.name == "print":
            self.printed.append(_described(label or self._source(call), np.asarray(data_of(call.result))))
        checking = call.op.name == "check_numerics"
        for value in each(call.result):
            made = np.array(~np.isfinite(value.data))
            if made.any() and not checking:
                made &= np.isnan(value.data) | ~self._inherits_inf(call, made.shape)
            if (index := _first_nonfinite(value.data, made)) is not None:
                operation = f"{self._operation(call, made.shape, index)}{self._place(index)}"
                count = self._count(np.asarray(value.data)[made], made.size)
                if checking:
                    message = f"{label or 'check_numerics'}: {count}{', first' if index else ''}{self._place(index)}"
                else:
                    result = _at(value.data, made.shape, index)
                    message = f"{call.op.name}: {operation} gives {result}. '{self._source(call)}' makes {count}"
                raise _Failed("nonfinite", message, call.span)

    def backward(self, call: Call, value: Value, gradient: Array) -> None:
        if (index := _first_nonfinite(gradient)) is None:
            return
        what = (
            f"the gradient of {self._operation(call, gradient.shape, index)}{self._place(index)} is {gradient[index]}"
        )
        count = self._count(gradient[~np.isfinite(gradient)], gradient.size)
        raise _Failed(
            "gradient",
            f"{call.op.name}, backward: {what}. '{self._source(call)}' is fine forwards, but its gradient has {count}",
            call.span,
        )

    def _source(self, call: Call) -> str:
        return self.expression.text[slice(*call.span)]

    @staticmethod
    def _place(index: tuple[int, ...]) -> str:
        return f" at {words.index(index)}" if index else ""

    @staticmethod
    def _count(bad: Array, size: int) -> str:
        return f"{_kinds(bad)} in {bad.size:,} of {words.count(size, 'value')}"

    @staticmethod
    def _inherits_inf(call: Call, shape: tuple[int, ...]) -> Array:
        inherited = np.zeros(shape, bool)
        for value in each(*call.operands):
            infinite = np.isinf(value.data)
            inherited |= infinite if _is_elementwise(call, shape) else infinite.any()
        return inherited

    @staticmethod
    def _operation(call: Call, shape: tuple[int, ...], index: tuple[int, ...]) -> str:
        if _is_elementwise(call, shape):
            shown = [_at(value.data, shape, index) for value in each(*call.operands)]
        else:
            shown = [_range_of(np.asarray(value.data)) for value in each(*call.operands)]
        return f" {call.op.symbol} ".join(shown) if call.op.symbol else f"{call.op.name}({', '.join(shown)})"


def _is_elementwise(call: Call, shape: tuple[int, ...]) -> bool:
    return (
        call.op in elementwise.OPS and np.broadcast_shapes(*(np.shape(v.data) for v in each(*call.operands))) == shape
    )


def _range_of(values: Array) -> str:
    if values.size <= 1:
        return str(values.reshape(-1)[0]) if values.size else "no values"
    sizes = np.abs(values) if np.iscomplexobj(values) else values
    return f"{words.shape(values.shape)} values from {sizes.min()} to {sizes.max()}"
