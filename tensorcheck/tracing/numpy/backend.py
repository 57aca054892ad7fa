"""Finds where the NaN and Inf in the results of the user's operators and calls come from."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.tracing.backend import Backend, shielded
from tensorcheck.tracing.events import Cause, Found, Kind, Priority, Trail, Unseen, Where
from tensorcheck.tracing.host.arrays import Held, arrays_in, is_finite, is_jax_array, package_of
from tensorcheck.tracing.host.blame import HostBlame, Operand, Operation
from tensorcheck.tracing.host.labels import Labels
from tensorcheck.tracing.host.routes import anywhere
from tensorcheck.tracing.numpy import hooks, library
from tensorcheck.tracing.numpy.hooks import CallStart, Hook
from tensorcheck.tracing.numpy.indexing import Indexing
from tensorcheck.tracing.numpy.library import Function, Shape
from tensorcheck.tracing.numpy.loading import loading_with_hooks, without_hooks
from tensorcheck.tracing.numpy.routes import are_aligned, operands_in, route_of_call
from tensorcheck.tracing.numpy.uses import Uses
from tensorcheck.tracing.patches import once_imported, wrapped
from tensorcheck.tracing.sites import is_users
from tensorcheck.tracing.tracer import Tracer

_SETTINGS = ("out", "axis", "keepdims", "ddof", "where")  # Keywords that are no operands.
_FRAMES_SEARCHED = 3  # Of a library that raises. Decorators may stand before the function that has the arguments.


class _Call(NamedTuple):
    """An operator is a call of NumPy's function."""

    hook: Hook
    function: Function
    callee: Any
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]

    @property
    def given(self) -> list[Any]:
        return [self.function.owner, *self.arguments, *self.keywords.values()]

    @property
    def computes(self) -> bool:
        """Or else it only fetches or converts a value, which keeps its trail."""
        return self.function.package != "builtins"

    def operands(self, result: Any) -> list[Any]:
        owner = [] if result is self.function.owner else [self.function.owner]  # What `fit` returns is its result.
        given = [*owner, *self.arguments, *(value for key, value in self.keywords.items() if key not in _SETTINGS)]
        given += [result] if "where" in self.keywords and self.writes_to(result) else []  # It keeps the other values.
        has_axis = self.function.shape is Shape.REDUCED
        return [each for each in given if not (has_axis and type(each) is int)]

    def writes_to(self, result: Any) -> bool:
        has_positional_out = isinstance(self.callee, np.ufunc) and len(self.arguments) > self.callee.nin
        return result is not None and (has_positional_out or result is self.keywords.get("out"))


class NumPy(Backend):
    def __init__(self, tracer: Tracer, blame: HostBlame, *, is_late: bool) -> None:
        """It `is_late` if some of the program was compiled before the trace began."""
        super().__init__()
        self.tracer, self.blame, self._is_late = tracer, blame, is_late
        self.uses = Uses(blame)
        self.indexing = Indexing(blame, self.uses)

    @property
    def is_alert(self) -> bool:
        """Whether the program has had a NaN or Inf, so that it matters where values go."""
        return self.blame.has_labels or self.tracer.blame.nonfinite_count > 0 or self.tracer.hand_overs > 0

    def attach(self) -> None:
        self.undo.enter_context(loading_with_hooks())
        self.undo.enter_context(once_imported("torch.export", self._hide_hooks_from))
        if self._is_late:
            self.tracer.missed(Unseen.EARLIER_CODE)
            self.undo.enter_context(self.uses.watching_code_without_hooks())
        hooks.backend = self
        self.undo.callback(setattr, hooks, "backend", None)

    def _hide_hooks_from(self, export: ModuleType) -> None:
        self.undo.enter_context(wrapped(export, "export", without_hooks))

    def as_model_call(self, method: Any) -> Any:
        for backend in self.tracer.backends:
            method = method if backend is self else backend.as_model_call(method)
        return method

    def behind(self, error: BaseException) -> list[Found] | None:
        """What the library's function was given that the user called last."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        last = max((at for at, frame in enumerate(frames) if is_users(frame.f_code.co_filename)), default=len(frames))
        given = [list(frame.f_locals.values()) for frame in frames[last + 1 :][:_FRAMES_SEARCHED]]
        return [found for found, _ in self.uses.found_in(given) if found.trail.priority > Priority.HARMLESS] or None

    @shielded
    def after_operator(self, hook: Hook, operands: Sequence[Any], result: Any) -> None:
        name = library.OPERATORS.get(hook.name) or library.OPERATORS[hook.name.removeprefix("i")]
        function = Function(name, "numpy", None, Shape.UNKNOWN if name == "matmul" else Shape.POINTWISE)
        self._explain(_Call(hook, function, None, operands, {}), result, is_in_place=result is operands[0])

    @shielded
    def after_call(
        self, start: CallStart, callee: Any, arguments: Any, keywords: Any, result: Any, *, is_sound: bool
    ) -> None:
        """A result that `is_sound` has no NaN or Inf of its own."""
        (hook, hand_overs, latest), function, tracer = start, Function.of(callee), self.tracer
        yielded = []
        if any(isinstance(each, Iterator) for each in arguments):  # Its values cannot be seen, as those of `map`.
            yielded = [Found(*each) for each in tracer.handed_over.items() if tracer.hand_overs > hand_overs]
            function = function._replace(shape=Shape.UNKNOWN)
            if tracer.blame.latest and tracer.blame.latest is not latest and not is_sound:
                tracer.hand_over(tracer.blame.latest)
        call = _Call(hook, function, callee, arguments, keywords)
        if self.is_alert:
            self.uses.given_to(function, call.given, result, yielded)
        self._follow(call, result, is_sound=is_sound)
        tracer.library_returned(hand_overs)
        if function.name in library.SENDING and tracer.program.is_child:
            self.uses.hand_over(hook, arguments)

    def _follow(self, call: _Call, result: Any, *, is_sound: bool) -> None:
        function = call.function
        if result is None and function.name in library.WRITING and function.package == "numpy":
            target = next((each for each in call.given if isinstance(each, np.ndarray)), None)
            writing = _Call(call.hook, function._replace(owner=None), call.callee, call.given, {})
            self._explain(writing, target, is_in_place=True)
        elif function.name in library.ENTERING and package_of(result) in ("torch", "jaxlib", "jax"):
            (self._enter_jax if is_jax_array(result) else self._enter_pytorch)(call, result)
        elif not is_sound:
            if function.name != "PjitFunction":  # JAX's back end has screened the results of that.
                self._explain(call, result, is_in_place=call.writes_to(result))
            self._note_gradients(result)

    def _explain(self, call: _Call, result: Any, *, is_in_place: bool) -> None:
        if package_of(result) in library.WITHOUT_BACKEND:
            self.tracer.missed(Unseen.FRAMEWORK)
        self.ops += package_of(result) in library.TABLES
        if not (unexplained := self.blame.unexplained(result, is_overwritten=is_in_place, is_new=call.computes)):
            return
        if is_in_place and "where" in call.keywords and (kept := self.blame.store.get(result)):
            self.blame.label(result, Labels(kept.codes * ~np.asarray(call.keywords["where"]), list(kept.trails)))
        function, given = call.function, call.operands(result)
        is_plain = function.shape is Shape.POINTWISE and type(result) is np.ndarray and not is_in_place
        if is_plain and self.blame.passed_on_gaps(list(arrays_in(given)), unexplained[0]):
            return
        at, by_column = self.blame.situation(call.hook.place, function.name), dict[Any, Operation]()
        for held in unexplained:
            if is_in_place or held.column not in by_column:
                found = list(operands_in(given, held.column))
                operands = self.blame.operands(found, at, held.holder if is_in_place else None)
                by_column[held.column] = self._operation(call, result, found, operands)
            self.blame.label(held.holder, self.blame.explain(by_column[held.column], held.values))

    def _operation(self, call: _Call, result: Any, found: Sequence[Held], operands: Sequence[Operand]) -> Operation:
        function, given = call.function, call.operands(result)
        has_tables = any(package_of(each) in library.TABLES for each in given)
        has_arrays = has_tables or any(each.values.dtype.kind in "fc" for each in operands)
        return Operation(
            self.blame.situation(call.hook.place, function.name),
            function.name,
            operands,
            route_of_call(function, call.callee, call.arguments, call.keywords, found, result),
            makes=partial(_cause_if_no_arithmetic, function, has_arrays, are_aligned(given)),
            inherited=partial(self._inherited, function, has_arrays),
            skips_nan=function.name.startswith("nan"),
            is_expected=np.geterr()["divide"] == "ignore",
        )

    def _inherited(self, function: Function, has_arrays: bool, kind: Kind) -> Trail | None:
        """A solver's NaN may be its callback's, and a pool's that of a worker."""
        if function.shape is not Shape.UNKNOWN:
            return None
        may_pass_on = self.tracer.handed_over or not function.computes(kind, has_arrays=has_arrays)
        return self.tracer.trail_from_outside(kind) if may_pass_on else None

    def _enter_jax(self, call: _Call, result: Any) -> None:
        """A computed value keeps its trail. A gap becomes an input here, where the framework gets it."""
        blame, at = self.blame, self.blame.situation(call.hook.place, call.function.name)
        for held in arrays_in(result):
            if not blame.store.get(result) and not is_finite(held.values):
                operands = [blame.entering(blame.operand(each, at), at) for each in operands_in(call.given, None)]
                operation = Operation(at, at.op, operands, anywhere, lambda kind: Cause.INPUT, extends=False)
                blame.label(result, blame.explain(operation, held.values))

    def _enter_pytorch(self, call: _Call, result: Any) -> None:
        for found, _ in reversed(self.uses.found_in(call.given, with_tensors=False)):
            if found.trail.priority is Priority.COMPUTED:
                for backend in self.tracer.backends:
                    backend.adopt(result, found)

    def _note_gradients(self, result: Any) -> None:
        """JAX has no place for gradients and parameters but the results of the calls that the user makes."""
        for held in arrays_in(result) if self.blame.has_labels else ():
            for found in self.blame.found_in(held) if is_jax_array(held.holder) else ():
                if found.trail.has_reached_gradient:
                    self.tracer.doubt(self.tracer.sighting(found, Where.GRADIENT))


def _cause_if_no_arithmetic(function: Function, has_arrays: bool, are_labels_aligned: bool, kind: Kind) -> Cause | None:
    is_arithmetic = function.computes(kind, has_arrays=has_arrays) and (are_labels_aligned or kind != "nan")
    return None if is_arithmetic else Cause.INPUT
