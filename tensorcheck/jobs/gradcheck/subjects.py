"""The kinds of function that can be checked, behind one interface over NumPy arrays."""

import functools
import inspect
import sysconfig
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from tensorcheck.autodiff.expression import Expression
from tensorcheck.autodiff.tape import Tape, Value, each, is_inexact
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import TensorcheckError
from tensorcheck.frameworks.arrays import as_array

Pullback = Callable[[Sequence[Array]], Sequence[Any]]  # From one cotangent an output to one gradient an input.


class UserCodeError(TensorcheckError):
    """The user's function raised. The message has its frames, and none of ours."""


@contextmanager
def user_code(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(frame.filename)]
        own = [frame for frame in frames if "site-packages" not in frame.filename] or frames[-1:]
        shown = "".join(traceback.format_list(own)).rstrip()
        raise UserCodeError(f"{what} raised {type(error).__name__}: {error}\n{shown}".rstrip()) from error


def _is_ours(path: str) -> bool:
    package = __file__.rpartition("/jobs/")[0]
    return path.startswith((package, "<frozen")) or (
        path.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in path
    )


class Subject(ABC):
    fixed: frozenset[str] = frozenset()  # Inputs that are not differentiated, although they are floats.

    @abstractmethod
    def forward(self, inputs: Sequence[Array]) -> list[Array]: ...

    @abstractmethod
    def pullback(self, inputs: Sequence[Array]) -> Pullback: ...


class ExpressionSubject(Subject):
    def __init__(self, expression: Expression, names: Sequence[str]) -> None:
        expression.check_inputs(names)
        self.expression, self.names = expression, names
        self.fixed = frozenset({*expression.indices, *set(names).difference(expression.names)})

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        scope = dict(zip(self.names, map(Value, inputs), strict=True))
        return [np.asarray(value.data) for value in each(self.expression.run(Tape(), scope))]

    def pullback(self, inputs: Sequence[Array]) -> Pullback:
        tape, values = Tape(), [Value(x, is_inexact(x)) for x in inputs]
        outputs = list(each(self.expression.run(tape, dict(zip(self.names, values, strict=True)))))

        def pull(cotangents: Sequence[Array]) -> Sequence[Any]:
            gradients = tape.backward(list(zip(outputs, cotangents, strict=True)))
            return [gradients.get(value) for value in values]

        return pull


class Function(Subject):
    """A function of NumPy arrays, with a vjp that is called as vjp(g, *inputs)."""

    def __init__(self, function: Callable[..., Any], vjp: Callable[..., Any] | None, device: str | None) -> None:
        self.function, self.vjp, self.device = function, vjp, device
        self.constants: dict[int, Any] = {}  # Arguments that are passed as the caller gave them, by position.

    def arguments(self, inputs: Sequence[Array]) -> list[Any]:
        return [self.constants[at] if at in self.constants else self.convert(x) for at, x in enumerate(inputs)]

    def convert(self, values: Array) -> Any:
        return values.copy()  # The function may write into its arguments.

    def restore(self, value: Any) -> Array:
        return np.array(as_array(value))  # And it may reuse what it returns.

    def mode(self, inputs: Sequence[Array]) -> AbstractContextManager[Any]:
        return nullcontext()

    def outputs_of(self, result: Any) -> list[Any]:
        if isinstance(result, Mapping):
            result = list(result.values())
        if result is None:
            raise TypeError("it returned None")
        if not is_several(result):
            return [result]
        return [leaf for item in result if item is not None for leaf in self.outputs_of(item)]

    def forward(self, inputs: Sequence[Array]) -> list[Array]:
        with user_code("the function"), self.mode(inputs):
            return list(map(self.restore, self.outputs_of(self.function(*self.arguments(inputs)))))

    def pullback(self, inputs: Sequence[Array]) -> Pullback:
        if self.vjp is None:
            with user_code("the function"), self.mode(inputs):
                inner = self.differentiate(inputs)
        else:
            inner = functools.partial(self._call_vjp, self.vjp, inputs)

        def pull(cotangents: Sequence[Array]) -> Sequence[Any]:
            with user_code("the gradient"), self.mode(inputs):
                return [None if g is None else self.restore(g) for g in inner(list(map(self.convert, cotangents)))]

        return pull

    def differentiate(self, inputs: Sequence[Array]) -> Pullback:
        raise NotImplementedError

    def _call_vjp(self, vjp: Callable[..., Any], inputs: Sequence[Array], g: Sequence[Any]) -> Sequence[Any]:
        result = vjp(g[0] if len(g) == 1 else tuple(g), *self.arguments(inputs))
        several = isinstance(result, tuple) or (
            isinstance(result, list) and (len(inputs) > 1 or hasattr(result[0], "shape"))
        )
        gradients = list(result) if several else [result]
        if len(gradients) == sum(map(is_inexact, inputs)) < len(inputs):  # None for the integer inputs.
            return [gradients.pop(0) if is_inexact(x) else None for x in inputs]
        return gradients


def is_several(value: Any) -> bool:
    """A tuple, or a list with arrays in it, is several tensors. A list of plain numbers is one."""
    return isinstance(value, tuple) or (isinstance(value, list) and any(hasattr(item, "shape") for item in value))


def parameter_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def in_call_order(function: Any, names: list[str]) -> list[str]:
    """The order of the function's parameters if the names are theirs, and else as given."""
    first = parameter_names(function)[: len(names)]
    return first if set(first) == set(names) else names
