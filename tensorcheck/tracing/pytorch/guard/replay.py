"""Runs entries of the tape again, under the full tracer, and leaves the program's state as it was."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tensorcheck.tracing.blame import Blame
from tensorcheck.tracing.events import Site
from tensorcheck.tracing.pytorch import private, values
from tensorcheck.tracing.pytorch.guard.peaks import has_nonfinite
from tensorcheck.tracing.pytorch.guard.tape import Entry, Given, Made, RandomState, tensors_of, with_leaves
from tensorcheck.tracing.pytorch.modules import unwrapped
from tensorcheck.tracing.pytorch.values import TorchValues


class Replay:
    def __init__(self, blame: Blame) -> None:
        self._blame = blame
        self.obstacle = ""  # Why the replay is not that of the whole step, if it is not.
        self.inputs: dict[str, Any] = {}  # Those of the latest run.
        self._results: dict[Entry, list[Any]] = {}
        self._copies: dict[int, Any] = {}

    def run(self, last: Entry) -> list[Any]:
        """Runs an entry and all that lead to it. Returns its tensors, or none if it could not run."""
        self._results, self._copies, self.inputs = {}, {}, {}
        try:
            for entry in _leading_to(last):
                with self._standing_at(entry.site):
                    self._results[entry] = tensors_of(self._run(entry))
            return self._results[last]
        except Exception as error:  # The program's code may raise anything, as when it has used up a cache.
            self.obstacle = self.obstacle or f"it raised {type(error).__name__}"
            return []
        finally:
            self._results = {}

    def _run(self, entry: Entry) -> Any:
        function = entry.function
        with entry.modes.entered():
            args, kwargs = with_leaves(entry.arguments, (Made, Given), self._tensor_for)
            if entry.random_state:
                with private.unobserved():
                    entry.random_state.restore()
            if not isinstance(function, torch.nn.Module):
                self._note_targets(entry)
                return function(*args, **kwargs)
            model = unwrapped(function)  # DDP would wait for the other ranks.
            for name, tensor in values.named_tensors({**dict(enumerate(args)), **kwargs}):
                self.inputs[f"{type(model).__name__}#{entry.number}.{name}"] = tensor
            with _in_mode(model, is_training=entry.is_training):
                return model(*args, **kwargs)

    def _note_targets(self, entry: Entry) -> None:
        """Data that meets a model's results, as labels do in a loss, is among the step's inputs."""
        references: list[Made | Given] = []
        with_leaves(entry.arguments, (Made, Given), references.append)
        for position, each in enumerate(references if entry.follows_a_model else ()):
            is_data = not each.entry.follows_a_model if isinstance(each, Made) else not each.tensor.requires_grad
            if is_data:
                name = getattr(entry.function, "__name__", "function")
                self.inputs[f"{name}#{entry.number}.{position}"] = self._tensor_for(each)

    def _tensor_for(self, reference: Made | Given) -> Any:
        if isinstance(reference, Made):
            return self._results[reference.entry][reference.position]
        tensor = reference.tensor
        if isinstance(tensor, torch.nn.Parameter):
            return tensor
        if tensor.grad_fn:
            self.obstacle = "a tensor came by a way that is not recorded, such as a hook or a module's attribute"
        elif private.version_of(tensor) != reference.version:
            self.obstacle = "the program has overwritten an input"
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = self._copy(reference)
        return self._copies[id(tensor)]

    def _copy(self, given: Given) -> Any:
        """With the trails that the tensor has from the time before the first step."""
        with private.unobserved():
            copy = given.tensor.detach().clone().requires_grad_(given.tensor.requires_grad)
            latest = self._blame.latest if given.tensor.grad_fn and has_nonfinite([copy]) else None
            if latest:  # The replay of the model has just made it again, as with an auxiliary loss in an attribute.
                self._blame.adopt(TorchValues(copy), latest)
                return copy
            with self._standing_at(given.site or self._blame.sites.here()):
                for found in self._blame.look_into(TorchValues(given.tensor), "new tensor"):
                    self._blame.adopt(TorchValues(copy), found)
        return copy

    @contextmanager
    def _standing_at(self, site: Site) -> Iterator[None]:
        sites = self._blame.sites
        before, sites.replayed = sites.replayed, site
        try:
            yield
        finally:
            sites.replayed = before


def _leading_to(last: Entry) -> list[Entry]:
    entries, seen = [last], {last}
    for entry in entries:
        entries += [source for source in dict.fromkeys(entry.sources) if source not in seen]
        seen.update(entry.sources)
    return sorted(entries, key=lambda entry: entry.number)


@contextmanager
def _in_mode(model: Any, *, is_training: bool) -> Iterator[None]:
    before = [(each, each.training) for each in model.modules()]
    if model.training != is_training:
        model.train(is_training)
    try:
        yield
    finally:
        for each, was_training in before:
            each.training = was_training


@contextmanager
def leaving_no_trace(
    models: Sequence[Any], parameters: Iterable[Any], spoiled: Iterable[Any], generators: Sequence[Any]
) -> Iterator[None]:
    """Restores gradients, buffers and random state. The `spoiled` buffers are made finite for the time being."""
    with private.unobserved():
        random_state = RandomState.now(generators)
        gradients = {id(each): (each, each.grad) for each in parameters}
        owners = [each for model in models for each in model.modules()]
        buffers = [(owner, name, buffer) for owner in owners for name, buffer in owner.named_buffers(recurse=False)]
        kept = [buffer.clone() for _, _, buffer in buffers]
        for parameter, _ in gradients.values():
            parameter.grad = None
        for buffer in spoiled:
            buffer.data.nan_to_num_(1, 1, 1)
    try:
        yield
    finally:
        with private.unobserved():
            random_state.restore()
            for parameter, gradient in gradients.values():
                parameter.grad = gradient
            for (owner, name, buffer), before in zip(buffers, kept, strict=True):
                buffer.data.copy_(before)  # Through `data`, so that a graph which has saved it stays valid.
                setattr(owner, name, buffer)
