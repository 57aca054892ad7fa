"""What rewritten code calls. All that a healthy operation costs is in this file and in `is_finite`."""

import builtins
import math
import operator
import sys
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorcheck.arrays import numerics
from tensorcheck.tracing.events import Found, Place
from tensorcheck.tracing.functions import names_in
from tensorcheck.tracing.host.arrays import is_finite
from tensorcheck.tracing.host.labels import is_constant, shares_memory
from tensorcheck.tracing.sites import is_users, users_frame

if TYPE_CHECKING:
    from tensorcheck.tracing.numpy.backend import NumPy

# Code stays rewritten after a trace has ended, and may be pickled into an untraced process. There this is None.
backend: "NumPy | None" = None

_LARGE_BYTES = 1 << 16
_call_then = numerics.kernels.call_then
_ARRAY, _FLOATS = np.ndarray, frozenset((float, np.float64, np.float32))
_WITHOUT_FLOATS = frozenset((int, bool, str, bytes, type(None), np.int64, np.bool_, type))
_UNCHANGEABLE = _WITHOUT_FLOATS | _FLOATS
_CONTAINERS = frozenset((list, dict, set, tuple))  # What comes out of them is the same object, with its trail.
_NEVER_WATCHED = frozenset(
    id(getattr(builtins, name))
    for name in names_in(
        "len isinstance range zip map enumerate getattr super locals globals vars dir eval exec breakpoint"
    )
)


class Hook:
    """One place in the user's source."""

    __slots__ = ("apply", "name", "place")

    def __init__(self, file: str, line: int, name: str) -> None:
        """`name` is an operator's, if `apply` is to run it."""
        self.place, self.name = Place(file, line), name
        if function := getattr(operator, name, None):
            after = {"getitem": _after_subscript, "setitem": _after_assignment}.get(name, _after_operator)
            self.apply = partial(_call_then, after, self, function)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, (*self.place, self.name)

    def callee(self, function: Any) -> Any:
        """What to call in a function's place. The user's own functions have their hooks inside."""
        if backend is None:
            return function
        kind = type(function)
        if kind is FunctionType or (kind is MethodType and type(function.__func__) is FunctionType):
            if function.__name__ == "forward" and kind is MethodType:
                return backend.as_model_call(function)
            if is_users(function.__code__.co_filename):
                return function
        elif kind is BuiltinFunctionType:
            if type(function.__self__) in _CONTAINERS or id(function) in _NEVER_WATCHED:
                return function
        elif kind is not np.ufunc and (id(function) in _NEVER_WATCHED or is_users_class(function)):
            return function
        tracer = backend.tracer
        return partial(_call_then, _after_call, (self, tracer.hand_overs, tracer.blame.latest), function)

    def before_writing(self, target: Any) -> Any:
        if backend and type(target) not in _UNCHANGEABLE and (backend.is_alert or not _is_plainly_finite(target)):
            backend.indexing.before_writing(self, target)
        return target

    def returned(self, value: Any) -> Any:
        if backend and type(value) not in _WITHOUT_FLOATS:
            is_bad_number = type(value) is float and not math.isfinite(value)
            if (is_bad_number or backend.is_alert or type(value) is tuple) and not is_users(_file_of_callers_caller()):
                backend.uses.hand_over(self, value)
        return value

    def yielded(self, value: Any) -> Any:
        """By a generator expression, `zip` or `map` that is an argument, as of `sum`."""
        if backend and backend.is_alert and type(value) not in _WITHOUT_FLOATS:
            backend.uses.hand_over(self, value)
        return value

    def iterated(self, values: Any) -> Any:
        return (
            backend.indexing.iterated(values)
            if backend and backend.blame.has_labels and type(values) not in _CONTAINERS
            else values
        )

    def literal(self, number: Any) -> Any:
        if backend and is_constant(number):
            backend.blame.store.forget(number)
        return number

    def formatted(self, value: Any) -> Any:
        if backend and backend.is_alert and type(value) not in _WITHOUT_FLOATS:
            backend.uses.printed([value])
        return value

    def tested(self, value: Any) -> Any:
        if backend and backend.is_alert:
            backend.uses.tested(self.name, [value])
        return value


# Where a call stands, and the tracer's count of hand-overs and its latest value when the call began.
CallStart = tuple[Hook, int, Found | None]


def is_caller_rewritten() -> bool:
    """Whether the user's innermost running function has hooks."""
    frame = users_frame()
    return frame is not None and has_hooks(frame.f_code)


def has_hooks(code: CodeType) -> bool:
    return any(isinstance(each, Hook) or (isinstance(each, CodeType) and has_hooks(each)) for each in code.co_consts)


def _file_of_callers_caller() -> str:
    caller = sys._getframe(2).f_back
    return caller.f_code.co_filename if caller else "<frozen>"


_users_classes: dict[str, bool] = {}  # By the name of their module.


def is_users_class(function: Any) -> bool:
    """Or an instance of one."""
    module = str((function if issubclass(type(function), type) else type(function)).__module__)
    if module not in _users_classes:
        _users_classes[module] = is_users(getattr(sys.modules.get(module), "__file__", None) or "<frozen>")
    return _users_classes[module]


def _is_plainly_finite(value: Any) -> bool:
    """Counts the operation, if its result is an array or a float."""
    kind = type(value)
    if kind is not _ARRAY and kind not in _FLOATS:
        return False
    assert backend
    backend.ops += 1
    if backend.ops == 1:
        backend.tracer.program.changed()
    return is_finite(value) if kind is _ARRAY else math.isfinite(value)


def _after_operator(result: Any, hook: Hook, function: Any, operands: Any, keywords: None) -> Any:
    kind = type(result)
    if backend is None or kind is int or not backend.tracer.is_checking:
        return result
    if kind in _FLOATS and backend.ops and math.isfinite(result):  # In a loop over numbers, each call counts.
        backend.ops += 1
    elif kind is str:
        if backend.is_alert and hook.name == "mod":
            backend.uses.printed(operands[1:])
    elif kind not in _CONTAINERS and not _is_plainly_finite(result):
        backend.after_operator(hook, operands, result)
    return result


def _after_subscript(result: Any, hook: Hook, function: Any, operands: Any, keywords: None) -> Any:
    # Indexing makes no NaN. One that it reads from a file is taken for an input wherever it is met next.
    if (
        backend
        and backend.blame.has_labels
        and type(operands[0]) not in _CONTAINERS
        and type(result) not in _WITHOUT_FLOATS
    ):
        backend.indexing.after_subscript(hook, operands[0], operands[1], result)
    return result


def _after_assignment(result: None, hook: Hook, function: Any, operands: Any, keywords: None) -> None:
    if backend and backend.is_alert and type(operands[0]) not in _CONTAINERS:
        backend.indexing.after_assignment(hook, *operands)


def _after_call(result: Any, context: CallStart, function: Any, arguments: Any, keywords: Any) -> Any:
    if backend is None or not backend.tracer.is_checking:
        return result
    is_alert = backend.is_alert
    if is_alert or type(result) not in _WITHOUT_FLOATS:
        is_view = type(result) is _ARRAY and result.nbytes > _LARGE_BYTES and _is_view(result, function, arguments)
        is_sound = is_view or _is_plainly_finite(result)
        if is_alert or not is_sound:
            backend.after_call(context, function, arguments, keywords or {}, result, is_sound=is_sound)
    return result


def _is_view(result: Any, function: Any, arguments: Any) -> bool:
    """Of an operand, as from `reshape`. To screen it would cost far more than the call did."""
    first = getattr(function, "__self__", None) if type(function) is BuiltinFunctionType else None
    first = first if type(first) is _ARRAY else next(iter(arguments), None)
    return type(first) is _ARRAY and type(function) is not np.ufunc and shares_memory(result, first)
