"""Looks for NaN and Inf in a PyTorch program's parameters, buffers, gradients and optimizers, and tells the tracer."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from tensorcheck.tracing.events import Cause, Sighting, Where
from tensorcheck.tracing.pytorch import private, values
from tensorcheck.tracing.pytorch.modules import Modules
from tensorcheck.tracing.pytorch.values import TorchValues
from tensorcheck.tracing.tracer import Tracer


class _Gradient(NamedTuple):
    leaf: "weakref.ref[Any]"
    sighting: Sighting


class ProgramState:
    def __init__(self, tracer: Tracer, modules: Modules) -> None:
        self.tracer, self.blame, self.modules = tracer, tracer.blame, modules
        self._count_checked = 0
        self._gradients: list[_Gradient] = []  # The bad ones of the last backward pass.

    def sightings(self, tensors: Iterable[tuple[str, Any]], where: Where) -> list[Sighting]:
        """The likeliest cause comes first."""
        with private.unobserved():
            found = [
                (name, each)
                for name, t in tensors
                for each in self.blame.look_into(TorchValues(t), name or where.value)
            ]
        found.sort(key=lambda pair: -pair[1].trail.priority)
        return [self.tracer.sighting(each, where, name) for name, each in found]

    def check(self, tensors: Iterable[tuple[str, Any]], where: Where) -> None:
        if self.tracer.is_checking:
            for sighting in self.sightings(tensors, where):
                self.tracer.sighted(sighting)

    def check_model(self, model: Any) -> None:
        """All of it, as it may have been made or loaded where no op was seen."""
        self.check(model.named_parameters(), Where.PARAMETER)
        self.check(model.named_buffers(), Where.BUFFER)

    def check_state(self, optimizer: Any = None) -> None:
        """Only between the program's steps: an initialiser may pass through Inf, and clamp it."""
        if self.blame.nonfinite_count == self._count_checked and not (optimizer and self._gradients):
            return
        for model in list(self.modules.models):
            self.check(self._marked(model.named_parameters()), Where.PARAMETER)
            self.check(self._marked(model.named_buffers()), Where.BUFFER)
        leaves = [leaf for each in self._gradients if (leaf := each.leaf()) is not None]
        if optimizer:
            leaves += [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.check(self._marked(("", leaf) for leaf in leaves), Where.PARAMETER)
        for parameter, state in list(optimizer.state.items()) if optimizer else ():
            if marked := self._marked(values.named_tensors(state)):
                owner = self.name_of(parameter)
                self.check([(f"{key} of {owner}" if owner else key, t) for key, t in marked], Where.OPTIMIZER)
        self._count_checked = self.blame.nonfinite_count

    def check_survivors(self) -> None:
        """At the end, the models that were never called, and the tensors that were trained by hand."""
        if not self.blame.nonfinite_count or not self.blame.marks.any_alive():
            return
        alive = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module | torch.Tensor)]
        models = [each for each in alive if isinstance(each, torch.nn.Module) and "_modules" in vars(each)]
        for model in sorted(models, key=lambda model: -len(list(model.modules()))):
            self.check(self._marked(model.named_parameters()), Where.PARAMETER)
            self.check(self._marked(model.named_buffers()), Where.BUFFER)
        with private.unobserved():
            trained = [each for each in alive if isinstance(each, torch.Tensor) and private.is_updated_leaf(each)]
        self.check(self._marked(("", each) for each in trained), Where.PARAMETER)

    def _marked(self, tensors: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        with private.unobserved():
            return [(name, t) for name, t in tensors if values.may_be_marked(t, self.blame.marks)]

    def name_of(self, parameter: Any) -> str:
        models = list(self.modules.models)
        return next((name for model in models for name, each in model.named_parameters() if each is parameter), "")

    def note_gradients(self, roots: Iterable[Any]) -> None:
        """After a backward pass. The gradients may yet be tested and dropped, so they count only at the end."""
        self._gradients = []
        for leaf in leaves_of(roots):
            if leaf.grad is not None and self._marked([("", leaf.grad)]):
                for sighting in self.sightings([("", leaf.grad)], Where.GRADIENT)[:1]:
                    name = "" if self._gradients else self.name_of(leaf)
                    self._gradients.append(_Gradient(weakref.ref(leaf), sighting._replace(name=name)))

    def bad_gradient(self) -> Sighting | None:
        sightings = (each.sighting for each in self._gradients)
        return max(sightings, key=lambda sighting: sighting.trail.birth.cause is not Cause.OVERFLOW, default=None)

    def check_gradients(self) -> None:
        for leaf, sighting in ((each.leaf(), each.sighting) for each in self._gradients):
            if leaf is None or (leaf.grad is not None and self.sightings([("", leaf.grad)], Where.GRADIENT)):
                self.tracer.sighted(sighting)


def leaves_of(roots: Iterable[Any]) -> list[Any]:
    nodes = [node for root in roots if (node := getattr(root, "grad_fn", None))]
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return [node.variable for node in nodes if hasattr(node, "variable")]
