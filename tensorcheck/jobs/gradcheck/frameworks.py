"""PyTorch's and JAX's functions, and how to tell whose a function is. A framework is imported only then."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from tensorcheck.autodiff.tape import is_inexact
from tensorcheck.core.dtypes import Array, from_numpy
from tensorcheck.core.errors import UsageError
from tensorcheck.jobs.gradcheck.subjects import Function, Pullback

FRAMEWORKS = ("numpy", "torch", "jax")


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
            arguments = [leaf.clone() if at in varying else leaf for at, leaf in enumerate(leaves)]
            outputs = self.outputs_of(self.function(*arguments))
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
