"""Records how the tensors outside of modules were made, and looks at no value. A module's call is one entry.

An entry lives only as long as a tensor that came of it. So the tape holds a step's inputs, and no activations.
"""

import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorcheck.tracing.events import Site
from tensorcheck.tracing.functions import names_in
from tensorcheck.tracing.identity import ByIdentity
from tensorcheck.tracing.pytorch import private, values

_LONGEST_CHAIN = 2000  # Of entries that lead to one tensor. Without it, a running total would keep every input alive.
_RANDOM = re.compile(
    "rand|dropout|bernoulli|multinomial|normal_?$|uniform|poisson|gumbel|gamma|dirichlet|exponential|cauchy|geometric"
    "|binomial|rrelu|attention"
)
_LOADING = names_in("tensor as_tensor asarray from_numpy")
_IN_PLACE = re.compile(r"[a-z].*[^_]_|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)__|__setitem__|register_hook")


class RandomState(NamedTuple):
    """Of every generator that a call may draw from."""

    restorers: Sequence[tuple[Callable[[Any], object], Any]]

    @staticmethod
    def now(generators: Sequence[Any], *, runs_python: bool = True) -> "RandomState":
        saved: list[tuple[Callable[[Any], object], Any]] = [(torch.set_rng_state, torch.get_rng_state())]
        if runs_python:
            saved += [(random.setstate, random.getstate()), (np.random.set_state, np.random.get_state())]
        if device := _accelerator():
            saved.append((device.set_rng_state, device.get_rng_state()))
        saved += [(each.set_state, each.get_state()) for each in generators if isinstance(each, torch.Generator)]
        return RandomState(saved)

    def restore(self) -> None:
        for restore, state in self.restorers:
            restore(state)


def _accelerator() -> Any:
    """Its module, once the program uses it."""
    module = torch.get_device_module()
    is_used = getattr(module, "is_initialized", lambda: True)
    return module if hasattr(module, "get_rng_state") and is_used() else None


@cache
def _device_types() -> list[str]:
    return list({"cpu", torch.get_device_module().__name__.rpartition(".")[2]})


class Modes(NamedTuple):
    has_gradients: bool
    autocasts: Sequence[tuple[str, Any]]

    @staticmethod
    def now() -> "Modes":
        casting = [device for device in _device_types() if torch.is_autocast_enabled(device)]
        return Modes(torch.is_grad_enabled(), [(device, torch.get_autocast_dtype(device)) for device in casting])

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            for device in _device_types():
                dtype = dict(self.autocasts).get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=bool(dtype), cache_enabled=False))
            yield


@dataclass(eq=False, slots=True)
class Entry:
    number: int
    function: Any
    arguments: Any  # Its args and kwargs, with a `Made` or a `Given` for each tensor.
    sources: Sequence["Entry"]  # The entries that must run before it.
    depth: int
    since: int  # The step of the oldest entry that leads to it, or -1 if a model does.
    site: Site
    modes: Modes
    random_state: RandomState | None
    is_training: bool  # Of a module.

    @property
    def follows_a_model(self) -> bool:
        return self.since < 0


class Made(NamedTuple):
    """A tensor among the results of an entry."""

    entry: Entry
    position: int
    written_by: Entry | None = None  # The latest entry that has changed it through a view.


class Given(NamedTuple):
    """A tensor from outside of the tape: data, a parameter, or what an earlier step has left."""

    tensor: Any
    version: int
    site: Site | None  # Where it was loaded.


def with_leaves(value: Any, kinds: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested containers in which each leaf of some kinds is replaced."""
    if isinstance(value, kinds):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([with_leaves(each, kinds, replace) for each in value])
    if type(value) is dict:
        return {key: with_leaves(each, kinds, replace) for key, each in value.items()}
    return private.map_registered(value, kinds, replace) if isinstance(value, tuple | Mapping) else value


def tensors_of(result: Any) -> list[Any]:
    return [tensor for _, tensor in values.named_tensors(result)]


class Tape(threading.local):
    def __init__(self, here: Callable[[], Site], generators: Sequence[Any]) -> None:
        self._generators = generators
        self._here, self._numbers, self._generation = here, count(), 0
        self._made, self._loaded_at = ByIdentity[Made](), ByIdentity[Site]()
        self.latest: Entry | None = None
        self.latest_differentiable: Entry | None = None  # In a step that is skipped before backward, that is the loss.

    def forget_old_entries(self) -> None:
        """When a step ends. Only a batch that has been prepared for the next one stays."""
        before, self._made = self._made, ByIdentity()
        for tensor in before:
            if before[tensor].entry.since == self._generation:
                self._made[tensor] = before[tensor]
        self._generation += 1
        self.latest = None

    def entry_for(
        self, function: Any, args: Any, kwargs: Any, *, is_model: bool = True, is_random: bool = True
    ) -> Entry:
        """Before the call."""
        sources: list[Entry] = []

        def reference(tensor: Any) -> Made | Given:
            if (made := self._made.get(tensor)) and made.entry.depth < _LONGEST_CHAIN:
                sources.extend(filter(None, (made.entry, made.written_by)))
                return made
            return Given(tensor, private.version_of(tensor), self._loaded_at.get(tensor))

        arguments = with_leaves((args, kwargs), torch.Tensor, reference)
        self.latest = Entry(
            next(self._numbers),
            function,
            arguments,
            sources,
            1 + max((each.depth for each in sources), default=0),
            -1 if is_model else min((each.since for each in sources), default=self._generation),
            self._here(),
            Modes.now(),
            RandomState.now([kwargs.get("generator"), *self._generators], runs_python=is_model) if is_random else None,
            getattr(function, "training", False) is True,
        )
        return self.latest

    def made(self, entry: Entry, result: Any) -> None:
        for position, tensor in enumerate(tensors_of(result)):
            if not isinstance(tensor, torch.nn.Parameter):
                self._made[tensor] = Made(entry, position)
                if tensor.requires_grad and entry.follows_a_model:
                    self.latest_differentiable = entry

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs and records one of PyTorch's functions."""
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._access(function, args)
        is_in_place, is_random = _traits_of(name)
        target = args[0] if is_in_place and args else kwargs.get("out")
        if name in _LOADING and not any(isinstance(each, torch.Tensor) for each in args):
            return self._loaded(function(*args, **kwargs), self._here())
        if target is not None and target not in self._made:  # A replay must not change what the program keeps.
            return function(*args, **kwargs)
        entry = self.entry_for(function, args, kwargs, is_model=False, is_random=is_random)
        result = function(*args, **kwargs)
        if target is not None:
            self._note_write(target, entry)
        elif entry.sources or not self._is_still_given(args, result):
            self.made(entry, result)
        return result

    def _access(self, function: Any, args: Any) -> Any:
        """To an attribute. Few are tensors, as `T` is."""
        result = function(*args)
        if function == torch.Tensor.requires_grad.__set__ and args[0] in self._made:
            self._note_write(args[0], self.entry_for(function, args, {}, is_model=False, is_random=False))
        elif isinstance(result, torch.Tensor) and (result.grad_fn or args[0] in self._made):
            self.made(self.entry_for(function, args, {}, is_model=False, is_random=False), result)
        return result

    def _loaded(self, tensor: Any, site: Site | None) -> Any:
        if site:
            self._loaded_at[tensor] = site
        return tensor

    def _note_write(self, target: Any, entry: Entry) -> None:
        for tensor in (target, private.base_of(target)):
            if made := self._made.get(tensor):
                self._made[tensor] = made._replace(written_by=entry)

    def _is_still_given(self, args: Any, result: Any) -> bool:
        """Whether a result is a view of a given tensor, which the program could change through it."""
        tensors = tensors_of(result)
        if not (args and isinstance(args[0], torch.Tensor) and tensors) or tensors[0].grad_fn:
            return False
        if is_view := tensors[0] is args[0] or private.is_alias(tensors[0], args[0]):
            for tensor in tensors:
                self._loaded(tensor, self._loaded_at.get(args[0]))
        return is_view


@cache
def _traits_of(name: str) -> tuple[bool, bool]:
    return bool(_IN_PLACE.fullmatch(name)), bool(_RANDOM.search(name))
