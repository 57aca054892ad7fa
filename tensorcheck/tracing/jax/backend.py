"""Screens the results of each compiled call. In JAX every op is one, whether it comes from the user or a library."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorcheck.tracing.backend import Backend, shielded
from tensorcheck.tracing.events import Found, Priority, Where
from tensorcheck.tracing.functions import tested_by
from tensorcheck.tracing.host.arrays import arrays_in, has_floats, is_finite, is_jax_array
from tensorcheck.tracing.host.blame import HostBlame
from tensorcheck.tracing.identity import ByIdentity
from tensorcheck.tracing.jax import private
from tensorcheck.tracing.jax.equations import (
    casts_to_integer,
    has_backward_pass,
    is_the_programs_test,
    may_repeat,
    returning_what_it_tests,
)
from tensorcheck.tracing.jax.replay import Replay, Value, is_bad
from tensorcheck.tracing.jax.scope import Scope
from tensorcheck.tracing.patches import wrapped
from tensorcheck.tracing.sites import is_users
from tensorcheck.tracing.tracer import Tracer

Function = Callable[..., Any]
# From a primitive that cannot run on its own, such as a collective.
_CANNOT_REPLAY = (TypeError, ValueError, NameError, RuntimeError, AttributeError, LookupError)
_STEPS_ALL_PROBED, _PROBE_INTERVAL = 100, 5  # A probe costs as much as a step, so later steps are sampled.


class _Captured(BaseException):
    """Carries a call's jaxpr and flat arguments out of JAX, before it runs them a second time."""

    def __init__(self, jaxpr: Any, arguments: Sequence[Any]) -> None:
        self.jaxpr, self.arguments = jaxpr, arguments


class _State(threading.local):
    is_ours = False  # Whether it is we who call JAX.
    is_capturing = False


class Jax(Backend):
    def __init__(self, tracer: Tracer, blame: HostBlame) -> None:
        super().__init__()
        self.tracer, self.blame, self._replay, self._state = tracer, blame, Replay(blame), _State()
        self._is_training_step = ByIdentity[bool]()  # For each compiled function.
        self._probes, self._unguarded = ByIdentity[Any](), ByIdentity[None]()

    def attach(self) -> None:
        self._is_attached = True
        self.undo.callback(setattr, self, "_is_attached", False)
        self.undo.enter_context(private.after_cached_calls(self._after_cached_call))
        self.undo.enter_context(wrapped(*private.RUN_JAXPR, self._run_jaxpr))
        self.undo.enter_context(wrapped(*private.MAKE_JIT, _without_donation))
        self.undo.enter_context(wrapped(*private.BACKWARD_PASS, self._backward_pass))
        self.undo.enter_context(wrapped(jax.custom_vjp, "defvjp", _define_rules))
        self.undo.enter_context(wrapped(jax.custom_jvp, "defjvp", _define_rules))
        for name in ("__repr__", "__str__", "__format__"):
            self.undo.enter_context(wrapped(private.ARRAY, name, self._format))
        for name in ("__float__", "item", "tolist"):
            self.undo.enter_context(wrapped(private.ARRAY, name, self._convert))

    def _found_in(self, value: Any) -> list[Found]:
        if not (self.blame.has_labels and self.tracer.is_checking) or self._state.is_ours:
            return []
        return [found for held in arrays_in(value) for found in self.blame.found_in(held)]

    def _format(self, function: Function, array: Any, /, *arguments: Any) -> Any:
        for found in self._found_in(array):
            self.tracer.sighted(self.tracer.sighting(found, Where.PRINTED, is_in_array=array.size > 1))
        return function(array, *arguments)

    def _convert(self, function: Function, array: Any, /, *arguments: Any) -> Any:
        """Into Python's numbers, where the trails go on."""
        result = function(array, *arguments)
        if found := self._found_in(array):
            self.blame.label_converted(result, found)
        return result

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        self._state.is_ours = True
        try:
            with private.eagerly(), np.errstate(all="ignore"):
                yield
        finally:
            self._state.is_ours = False

    def _run_jaxpr(self, run: Function, /, *arguments: Any, jaxpr: Any, **parameters: Any) -> Any:
        if self._state.is_capturing:
            raise _Captured(jaxpr, arguments)
        outcome = run(*arguments, jaxpr=jaxpr, **parameters)
        if not self._state.is_ours:
            is_step = private.is_outermost() and not self._is_in_backward_pass() and has_backward_pass(jaxpr.jaxpr)
            call = _Captured(jaxpr, arguments)
            self._after_call(
                parameters["name"], jaxpr, arguments, outcome[0], lambda: call, is_step=is_step, is_first=True
            )
        return outcome

    def _after_cached_call(self, function: Any, arguments: Any, keywords: Mapping[str, Any], result: Any) -> None:
        if self._state.is_ours or not self._is_attached:  # Another thread may have kept the hook.
            return
        capture = functools.partial(self._capture, function, arguments, keywords)
        is_step = self._is_training_step.get(function) if private.is_users_function(function) else False
        if is_step is None:
            call = capture()
            is_step = self._is_training_step[function] = call is not None and has_backward_pass(call.jaxpr.jaxpr)
        name, results = getattr(function, "__name__", ""), jax.tree.leaves(result)
        self._after_call(name, function, (arguments, keywords), results, capture, is_step=is_step, is_first=False)

    def _capture(self, function: Any, arguments: Any, keywords: Mapping[str, Any]) -> _Captured | None:
        """JAX has the jaxpr in a cache, so the user's Python does not run again."""
        self._state.is_capturing = True
        try:
            with self._unobserved():
                private.call_through_python(function, arguments, keywords)
        except _Captured as captured:
            return captured.with_traceback(None)
        except Exception:  # Its arguments have been donated, by a function from before the trace.
            pass
        finally:
            self._state.is_capturing = False
        return None

    @shielded
    def _after_call(
        self,
        name: str,
        function: Any,
        arguments: Any,
        results: Sequence[Any],
        capture: Callable[[], _Captured | None],
        *,
        is_step: bool,
        is_first: bool,
    ) -> None:
        tracer = self.tracer
        if is_step:
            tracer.learning.backward_began()
        if tracer.is_checking:
            self.ops += 1
            if self.ops == 1:
                tracer.program.changed()
            self._note_arguments(name, arguments, is_step=is_step)
            if is_step:
                self._look_behind_guard(name, function, capture)
            if not self._are_finite(results):
                self._explain(name, results, capture())
                if is_step:
                    self._note_loss(results)
            elif not is_step and any(map(_is_integer, results)) and (is_first or self._found_in(arguments)):
                self._check_casts(name, capture())
        if is_step:
            tracer.backward_ended()

    def _are_finite(self, results: Sequence[Any]) -> bool:
        floats = [each for each in results if is_jax_array(each) and has_floats(each.dtype)]
        if _is_on_cpu():
            return all(is_finite(np.asarray(each)) for each in floats if each.is_fully_addressable)
        with self._unobserved():
            return not floats or bool(_all_finite(floats))

    def _explain(self, name: str, results: Sequence[Any], call: _Captured | None) -> None:
        scope, inputs = _scope_of_call(name), list[Value]()
        explained: Sequence[Value] = ()
        with self._unobserved():
            with suppress(*_CANNOT_REPLAY):
                inputs = self._replay.values_of(call.arguments, scope) if call else []
                if call and may_repeat(call.jaxpr):
                    explained = self._replay.explain(call.jaxpr, inputs, results, scope)
            for position, result in enumerate(results):
                if is_bad(result):
                    labels = explained[position].labels if explained else None
                    self.blame.label(result, labels or self._replay.as_a_whole(inputs, np.asarray(result), scope))

    def _note_arguments(self, name: str, arguments: Any, *, is_step: bool) -> None:
        test = tested_by(name)
        for found in self._found_in(arguments) if test or is_step else ():
            if test and is_the_programs_test(_scope_of_call(name)):
                self.tracer.value_tested(found, test)
            elif is_step and found.trail.has_reached_gradient:  # An earlier step has put it into the weights.
                self.tracer.sighted(self.tracer.sighting(found, Where.PARAMETER))

    def _look_behind_guard(self, name: str, function: Any, capture: Callable[[], _Captured | None]) -> None:
        """A step that skips or replaces bad gradients returns no NaN. So what it tests is computed once more."""
        learning, steps = self.tracer.learning, self.tracer.clock.steps
        is_due = steps < _STEPS_ALL_PROBED or learning.wasted.has_begun or not steps % _PROBE_INTERVAL
        if not is_due or function in self._unguarded or not (call := capture()):
            return
        if call.jaxpr not in self._probes:
            self._probes[call.jaxpr] = returning_what_it_tests(call.jaxpr)
        if (probe := self._probes[call.jaxpr]) is None:
            self._unguarded[function] = None
            return
        scope = _scope_of_call(name)
        with self._unobserved(), suppress(*_CANNOT_REPLAY):
            tested = self._replay.call(probe, self._replay.values_of(call.arguments, scope), scope)
            for found in self._replay.found_in(tested):
                if found.trail.priority is Priority.COMPUTED or found.trail.has_reached_gradient:
                    learning.gradients_spoiled(self.tracer.sighting(found, Where.WASTED_STEPS))

    def _note_loss(self, results: Sequence[Any]) -> None:
        """A number that the differentiated function has made. Its gradient may be finite, as that of log(-1) is."""
        for found in self._found_in([each for each in results if not np.ndim(each)]):
            if found.trail.birth.identity in self._replay.differentiated and not found.trail.has_reached_gradient:
                self.tracer.doubt(self.tracer.sighting(found, Where.LOSS))

    def _check_casts(self, name: str, call: _Captured | None) -> None:
        """An integer shows no NaN that it was made of. To replay every call for that would cost too much."""
        if call and may_repeat(call.jaxpr) and casts_to_integer(call.jaxpr.jaxpr):
            scope = _scope_of_call(name)
            with self._unobserved(), suppress(*_CANNOT_REPLAY):
                self._replay.interpret(call.jaxpr, self._replay.values_of(call.arguments, scope), scope)

    def _is_in_backward_pass(self) -> bool:
        return "transpose(" in str(private.current_source().name_stack)

    def _backward_pass(self, run: Function, jaxpr: Any, is_whole_pass: bool, /, *arguments: Any) -> Any:
        """Outside of jit, it is a step of its own."""
        is_step = is_whole_pass and private.is_outermost() and not self._state.is_ours
        if is_step:
            self.tracer.learning.backward_began()
        result = run(jaxpr, is_whole_pass, *arguments)
        if is_step:
            self.tracer.backward_ended()
        return result


def _scope_of_call(name: str) -> Scope:
    return Scope().within(private.current_source(), name)


@functools.cache
def _is_on_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")


@jax.jit  # type: ignore[untyped-decorator]
def _all_finite(arrays: Sequence[Any]) -> Any:
    return jnp.stack([jnp.isfinite(each).all() for each in arrays]).all()


def _is_integer(result: Any) -> bool:
    return getattr(getattr(result, "dtype", None), "kind", "") in ("i", "u")


def _without_donation(make_jit: Function, /, *arguments: Any, **keywords: Any) -> Any:
    """A replay needs the arguments. The results are the same, and only take memory of their own."""
    return make_jit(*arguments, **keywords | {"donate_argnums": None, "donate_argnames": None})


def _define_rules(define: Function, /, *arguments: Any, **keywords: Any) -> Any:
    def with_own_lines(rule: Any) -> Any:
        code = getattr(rule, "__code__", None)
        return private.with_own_lines()(rule) if code and is_users(code.co_filename) else rule

    return define(*map(with_own_lines, arguments), **{key: with_own_lines(value) for key, value in keywords.items()})
