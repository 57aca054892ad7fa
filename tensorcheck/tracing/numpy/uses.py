"""What a program does with a NaN or Inf besides computing: it tests, prints, saves, converts or returns it."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from tensorcheck.tracing.backend import shielded
from tensorcheck.tracing.events import Found, Kind, Where
from tensorcheck.tracing.functions import tested_by
from tensorcheck.tracing.host.arrays import arrays_in, is_integer
from tensorcheck.tracing.host.blame import HostBlame
from tensorcheck.tracing.numpy import hooks, library
from tensorcheck.tracing.numpy.hooks import Hook
from tensorcheck.tracing.numpy.library import Function
from tensorcheck.tracing.patches import wrapped

_NOT_FINITE = re.compile(r"\bnan\b|-?\binf\b")
_KIND_OF_WORD: dict[str, Kind] = {"nan": "nan", "inf": "+inf", "-inf": "-inf"}


class Uses:
    def __init__(self, blame: HostBlame) -> None:
        self.tracer, self.blame = blame.tracer, blame

    def found_in(self, values: Sequence[Any], *, with_tensors: bool = True) -> list[tuple[Found, bool]]:
        """Each trail, the likeliest cause first, with whether its value is one of several in an array."""
        found = [(each, np.size(held.holder) > 1) for held in arrays_in(values) for each in self.blame.found_in(held)]
        for backend in self.tracer.backends if with_tensors else ():
            found += backend.look_into(values)
        return sorted(found, key=lambda pair: -pair[0].trail.priority)

    def sight(self, values: Sequence[Any], where: Where, name: str, *, with_tensors: bool = True) -> None:
        for found, is_in_array in self.found_in(values, with_tensors=with_tensors):
            self.tracer.sighted(self.tracer.sighting(found, where, name, is_in_array=is_in_array))

    @shielded
    def printed(self, values: Sequence[Any]) -> None:
        """PyTorch's back end sees its own tensors being formatted."""
        self.sight(values, Where.PRINTED, "", with_tensors=False)

    @shielded
    def tested(self, function: str, values: Sequence[Any]) -> None:
        for found, _ in self.found_in(values):
            self.tracer.value_tested(found, tested_by(function))

    def given_to(self, function: Function, given: Sequence[Any], result: Any, yielded: Sequence[Found]) -> None:
        """`yielded` is what iterators among the arguments have given to it."""
        name = function.name
        is_pytorchs = function.package in ("torch", "safetensors")  # Its back end sees what these do with tensors.
        if test := tested_by(name):
            for found in (*yielded, *(found for found, _ in self.found_in(given))):
                self.tracer.value_tested(found, test)
        elif library.prints(name, result) or library.saves(name):
            where = Where.SAVED if library.saves(name) else Where.PRINTED
            is_saved = where is Where.SAVED
            self.sight(
                list(map(_contents, given)) if is_saved else given,
                where,
                name,
                with_tensors=is_saved and not is_pytorchs,
            )
            for found in yielded:
                self.tracer.sighted(self.tracer.sighting(found, where, name, is_in_array=True))
        elif name in library.RANKING and not is_pytorchs:
            self.sight(given[:2], Where.PYTHON, name)
        elif is_integer(result) and (name in library.CONVERTING or name == result.dtype.name):
            self.sight(given, Where.INTEGER, result.dtype.name)

    @shielded
    def hand_over(self, hook: Hook, value: Any) -> None:
        """The user's code gives a value to the library that called it."""
        at = self.blame.situation(hook.place, "return")
        for held in arrays_in(value):
            for found in self.blame.found_in(held) or self.blame.found_in_operand(self.blame.operand(held, at)):
                self.tracer.hand_over(found)
        if self.tracer.program.is_child:  # A tensor loses its marks only on its way to another process.
            for found, _ in self.found_in([value]):
                self.tracer.hand_over(found)

    @contextmanager
    def watching_code_without_hooks(self) -> Iterator[None]:
        """Such code can still be seen to print or save the values of another framework."""
        with ExitStack() as undo:
            for name in ("save", "savez", "savez_compressed", "savetxt"):
                undo.enter_context(wrapped(np, name, self._save))
            if hasattr(sys.stdout, "__dict__"):
                undo.enter_context(wrapped(sys.stdout, "write", self._write))
            yield

    def _save(self, save: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.sight([*arguments, *keywords.values()], Where.SAVED, save.__name__)
        return save(*arguments, **keywords)

    def _write(self, write: Callable[[str], Any], text: str) -> Any:
        """A "nan" on the screen is taken for the number that was last taken out of a tensor."""
        if self.tracer.handed_over and not hooks.is_caller_rewritten():
            for kind in map(_KIND_OF_WORD.__getitem__, _NOT_FINITE.findall(text)):
                if trail := self.tracer.handed_over.get(kind):
                    self.tracer.sighted(self.tracer.sighting(Found(kind, trail), Where.PRINTED))
        return write(text)


def _contents(value: Any) -> Any:
    """An object of the user's own class is saved with its attributes."""
    return getattr(value, "__dict__", value) if hooks.is_users_class(value) and not isinstance(value, type) else value
