"""What a PyTorch program does with a NaN or Inf besides computing: it tests, prints, converts or takes it out."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tensorcheck.tracing.events import Cause, Found, Priority, Where
from tensorcheck.tracing.functions import Test, tested_by
from tensorcheck.tracing.host.blame import HostBlame
from tensorcheck.tracing.pytorch import private, values
from tensorcheck.tracing.pytorch.ops import Op
from tensorcheck.tracing.pytorch.values import TorchValues
from tensorcheck.tracing.tracer import Tracer

Function = Callable[..., Any]


class _State(threading.local):
    is_formatting = False  # Then the tests and conversions are the formatter's own.


class Uses:
    def __init__(self, tracer: Tracer, host: HostBlame) -> None:
        self.tracer, self.blame, self.host, self._state = tracer, tracer.blame, host, _State()

    def suspects_in(self, tensors: Iterable[Any], reader: str) -> list[Found]:
        """The likeliest cause comes first."""
        return [each for each in self._found_in(tensors, reader) if each.trail.priority > Priority.HARMLESS]

    def _found_in(self, tensors: Iterable[Any], reader: str) -> list[Found]:
        if not (self.blame.marks.any_alive() and self.tracer.is_checking):
            return []
        with private.unobserved():
            marked = [tensor for tensor in tensors if values.may_be_marked(tensor, self.blame.marks)]
            found = [each for tensor in marked for each in self.blame.look_into(TorchValues(tensor), reader)]
        return sorted(found, key=lambda each: -each.trail.priority)

    def _sight(self, tensor: Any, where: Where, name: str) -> None:
        for found in self.suspects_in([tensor], name):
            self.tracer.sighted(self.tracer.sighting(found, where, name, is_in_array=tensor.numel() > 1))

    def op_began(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """For an op whose result may hide a NaN or Inf of its operand."""
        if self._state.is_formatting or not isinstance(args[0], torch.Tensor):
            return
        if op.function in ("reciprocal", "div"):
            self._note_division_by(args[-1] if op.function == "div" else args[0])
        elif op.function in ("ne", "eq"):
            self._note_comparison(*args[:2])
        elif test := tested_by(op.function):
            self._note_test(args[0], test)
        elif not op.is_batched:
            self._note_conversion(op, args, kwargs)

    def _note_test(self, tensor: Any, test: Test) -> None:
        for found in self.suspects_in([tensor], "test"):
            self.tracer.value_tested(found, test)

    def _note_comparison(self, tensor: Any, other: Any) -> None:
        """`isfinite` is made of these two."""
        if other is tensor:
            self._note_test(tensor, Test.NAN)
        elif isinstance(other, float) and abs(other) == float("inf"):
            self._note_test(tensor, Test.INF)

    def _note_conversion(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        source = args[1] if op.function == "copy" else args[0]
        named = next((each for each in (kwargs.get("dtype"), *args) if isinstance(each, torch.dtype)), None)
        target = args[0].dtype if op.function == "copy" else named
        is_integer = target and not (target.is_floating_point or target.is_complex or target is torch.bool)
        if is_integer and isinstance(source, torch.Tensor):
            self._sight(source, Where.INTEGER, str(target).removeprefix("torch."))

    def _note_division_by(self, divisor: Any) -> None:
        """A clip by a norm that has overflowed turns every gradient into zero."""
        if isinstance(divisor, torch.Tensor) and not divisor.ndim and not divisor.requires_grad:
            for found in self.suspects_in([divisor], "div"):
                birth = found.trail.birth
                if birth.cause is Cause.OVERFLOW and "norm" in birth.function and self.tracer.clock.has_backward:
                    self.tracer.learning.gradients_spoiled(self.tracer.sighting(found, Where.WASTED_STEPS))

    def leaves(self, tensor: Any, how: str) -> None:
        """Through a choice that a NaN wins, such as argmax."""
        if not self._state.is_formatting:
            self._sight(tensor, Where.PYTHON, how)

    def convert(self, function: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Into Python's numbers or NumPy's array, where the trails go on."""
        result, name = function(tensor, *args, **kwargs), function.__name__.strip("_")
        is_programs = private.modes_in_this_thread() and not self._state.is_formatting  # Or it is we who ask.
        if is_programs and (found := self._found_in([tensor], name)):
            self.leaves(tensor, name)
            self.host.label_converted(result, found)
        return result

    def format(self, function: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._state.is_formatting or not private.modes_in_this_thread():
            return function(tensor, *args, **kwargs)
        self._sight(tensor, Where.PRINTED, function.__name__.strip("_"))
        self._state.is_formatting = True
        try:
            return function(tensor, *args, **kwargs)
        finally:
            self._state.is_formatting = False
