"""The kinds of function that can be checked, behind one interface over NumPy arrays."""

import functools
import inspect
import sys
import sysconfig
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from tensorcheck.autodiff.expression import Expression
from tensorcheck.autodiff.tape import Tape, Value, each, is_inexact
from tensorcheck.core.dtypes import Array, from_numpy
from tensorcheck.core.errors import TensorcheckError, UsageError
from tensorcheck.formats.memory import as_array

FRAMEWORKS = ("numpy", "torch", "jax")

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
        several = isinstance(result, tuple | list) and (
            isinstance(result, tuple) or any(hasattr(r, "shape") for r in result)
        )
        return [leaf for item in result if item is not None for leaf in self.outputs_of(item)] if several else [result]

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


class TorchFunction(Function):
    def __init__(self, function: Callable[..., Any], vjp: Callable[..., Any] | None, device: str | None) -> None:
        self.torch = _import("torch")
        if isinstance(function, type) and issubclass(function, self.torch.autograd.Function):
            function = function.apply  # type: ignore[attr-defined]
        try:
            self.torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"the device {device} cannot be used: {error}") from None
        super().__init__(function, vjp, device)

    def convert(self, values: Array) -> Any:
        dtype = from_numpy(values.dtype)
        assert dtype is not None
        bits = values.astype(dtype.storage) if dtype.in_numpy else values.view(f"i{values.itemsize}").copy()
        return self.torch.from_numpy(bits).view(getattr(self.torch, dtype.name)).to(self.device)

    def restore(self, value: Any) -> Array:
        return super().restore(value.cpu() if hasattr(value, "cpu") else value)

    def differentiate(self, inputs: Sequence[Array]) -> Pullback:
        leaves = self.arguments(inputs)
        varying = [at for at, x in enumerate(inputs) if is_inexact(x) and at not in self.constants]
        wanted = [leaves[at].requires_grad_() for at in varying]
        with self.torch.enable_grad():
            outputs = self.outputs_of(
                self.function(*(leaf.clone() if at in varying else leaf for at, leaf in enumerate(leaves)))
            )
        live = [at for at, output in enumerate(outputs) if getattr(output, "requires_grad", False)]

        def pull(cotangents: Sequence[Any]) -> Sequence[Any]:
            pairs = [outputs[at] for at in live], wanted, [cotangents[at] for at in live]
            found = iter(self.torch.autograd.grad(*pairs, retain_graph=True, allow_unused=True) if live else ())
            gradients = [next(found, None) if at in varying else None for at in range(len(leaves))]
            return [None if gradient is None else gradient.to_dense() for gradient in gradients]

        return pull


class JaxFunction(Function):
    def __init__(self, function: Callable[..., Any], vjp: Callable[..., Any] | None, device: str | None) -> None:
        self.jax = _import("jax")
        super().__init__(function, vjp, device)

    def convert(self, values: Array) -> Any:
        return self.jax.numpy.array(values)

    def mode(self, inputs: Sequence[Array]) -> AbstractContextManager[Any]:
        """JAX would round 64-bit inputs to 32 bits."""
        if not any(x.dtype in (np.float64, np.complex128) for x in inputs):
            return nullcontext()
        home = self.jax if hasattr(self.jax, "enable_x64") else import_module("jax.experimental")
        return home.enable_x64(True)  # type: ignore[no-any-return]

    def differentiate(self, inputs: Sequence[Array]) -> Pullback:
        outputs, back = self.jax.vjp(
            lambda *xs: self.outputs_of(self.function(*(self.constants.get(at, x) for at, x in enumerate(xs)))),
            *map(self.convert, inputs),
        )

        def pull(cotangents: Sequence[Any]) -> Sequence[Any]:
            # JAX's complex gradient is the conjugate of ours, of the conjugate cotangent.
            pairs = zip(cotangents, outputs, strict=True)
            found = back([g.conj() if is_inexact(y) else np.zeros(y.shape, self.jax.dtypes.float0) for g, y in pairs])
            return [gradient.conj() if is_inexact(x) else None for gradient, x in zip(found, inputs, strict=True)]

        return pull


def _import(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise UsageError(f"{name} is not installed in the environment that tensorcheck runs in") from None


def function_subject(
    function: Any, vjp: Any, *, framework: str | None = None, device: str | None = None, samples: Sequence[Any] = ()
) -> Function:
    """`samples` are the inputs as the caller gave them, whose types may tell the framework."""
    framework = framework or _framework_of(function, vjp, samples)
    if framework == "numpy" and vjp is None:
        raise UsageError(
            "a NumPy function needs its vjp. For PyTorch or JAX, pass --framework, or in Python their tensors"
        )
    if device and framework != "torch":
        raise UsageError("--device is for PyTorch functions")
    return {"numpy": Function, "torch": TorchFunction, "jax": JaxFunction}[framework](function, vjp, device)


def _framework_of(function: Any, vjp: Any, samples: Sequence[Any]) -> str:
    """What the inputs are, then what the function is or uses, and last what its module has imported."""
    while isinstance(function, functools.partial):
        function = function.func
    inner = inspect.unwrap(function)
    used = []
    if inspect.isfunction(inner):
        variables = inspect.getclosurevars(inner)
        used = [*variables.nonlocals.values(), *variables.globals.values()]
    module = getattr(inner, "__globals__", {}) if vjp is None else {}
    for candidates in (samples, [function, getattr(function, "__self__", None)], used, module.values()):
        if len(found := {name for item in candidates for name in _homes(item)}) == 1:
            return found.pop()
    return "numpy"


def _homes(item: Any) -> set[str]:
    classes = (item if isinstance(item, type) else type(item)).__mro__
    modules = [
        item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None),
        *(c.__module__ for c in classes),
    ]
    roots = {str(module).partition(".")[0].removesuffix("lib") for module in modules}
    return roots & {"torch", "jax"} & sys.modules.keys()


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
