"""PyTorch's operator database as gradient checks. The benchmark runs all of it, and the tests a slice."""

import functools
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

SAMPLES_OF_EACH = 2


class Case(NamedTuple):
    name: str
    function: Any
    inputs: tuple


def _varies(value):
    return torch.is_tensor(value) and value.requires_grad


def _differentiable(op):
    """Those that PyTorch itself checks in float64."""
    excuses = [each for each in op.decorators if getattr(each, "test_name", "") in (None, "test_fn_grad")]
    is_excused = any(
        each.cls_name in ("TestBwdGradients", "TestGradients") and each.active_if and each.device_type in (None, "cpu")
        for each in excuses
    )
    return op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu") and not is_excused


def _call(op, sample, leaves, structure, *tensors):
    given = iter(tensors)
    first, args, kwargs = _pytree.tree_unflatten([next(given) if _varies(x) else x for x in leaves], structure)
    result = op.gradcheck_wrapper(op.get_op(), first, *args, **kwargs)
    return sample.output_process_fn_grad(result)


def cases(ops=None):
    """The first samples of each op that have any element to differentiate."""
    for op in ops or operators():
        torch.manual_seed(0)
        found = 0
        for at, sample in enumerate(op.sample_inputs("cpu", torch.float64, requires_grad=True)):
            leaves, structure = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
            inputs = tuple(filter(_varies, leaves))
            function = functools.partial(_call, op, sample, leaves, structure)
            if any(x.numel() for x in inputs) and any(y.numel() for y in outputs(function(*inputs))):
                yield Case(f"{op.name}.{op.variant_test_name}#{at}", function, inputs)
                if (found := found + 1) == SAMPLES_OF_EACH:
                    break


def operators():
    return list(filter(_differentiable, op_db))


def outputs(result):
    return list(filter(_varies, _pytree.tree_leaves(result)))


class _Spoil(torch.autograd.Function):
    @staticmethod
    def forward(context, x, change):
        context.change = change
        return x.clone()

    @staticmethod
    def backward(context, g):
        return context.change(g), None


def mutants(case):
    """The case with its largest gradient 0.1% too large, and with that gradient's largest element 1% too large."""
    results = [y.to_dense() for y in outputs(case.function(*case.inputs))]
    cotangents = [torch.randn_like(y) for y in results]
    gradients = torch.autograd.grad(results, case.inputs, cotangents, allow_unused=True, materialize_grads=True)
    sizes = [float(g.abs().max()) if g.numel() and g.layout is torch.strided else 0 for g in gradients]
    at = sizes.index(max(sizes))
    if sizes[at] < 1e-9 or case.inputs[at].layout is not torch.strided:
        return
    factors = torch.ones(gradients[at].shape, dtype=torch.float64)
    factors.view(-1)[gradients[at].abs().argmax()] = 1.01
    for title, change in {"all": lambda g: g * 1.001, "one": lambda g: g * factors}.items():

        def spoiled(*tensors, change=change):
            return case.function(*(_Spoil.apply(x, change) if n == at else x for n, x in enumerate(tensors)))

        yield Case(f"{case.name} {title}", spoiled, case.inputs)
