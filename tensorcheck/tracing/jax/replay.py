"""Runs a jaxpr again, equation by equation and into its loops and branches, to give its NaN and Inf their trails."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from tensorcheck.core.dtypes import Array
from tensorcheck.tracing.events import Cause, Found, Kind, Trail, Where
from tensorcheck.tracing.functions import Test, names_in
from tensorcheck.tracing.host import routes
from tensorcheck.tracing.host.arrays import Held, has_floats, is_finite, kinds_in
from tensorcheck.tracing.host.blame import HostBlame, Operand, Operation
from tensorcheck.tracing.host.labels import Labels, same_origin
from tensorcheck.tracing.host.routes import Route
from tensorcheck.tracing.identity import ByIdentity
from tensorcheck.tracing.jax import private
from tensorcheck.tracing.jax.equations import (
    CALLING,
    casts_to_integer,
    is_cast_to_integer,
    is_the_programs_test,
    tested_in,
)
from tensorcheck.tracing.jax.scope import Scope

# A healthy program may return masks or gaps in every step, and cannot pay for a replay each time. So a function's
# trails are kept for as long as its inputs have the same origins, and after this many replays whatever their number.
EXACT_REPLAYS = 8
_FEW_EQUATIONS = 40  # A function this short, as most of jax.numpy's are, is always replayed.

_POINTWISE = names_in(
    "add add_any sub mul div rem neg abs sign max min pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log1p"
    " logistic sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma clamp"
    " floor ceil round real imag conj complex convert_element_type reduce_precision stop_gradient"
)
_MOVING = names_in(
    "select_n broadcast_in_dim reshape transpose squeeze rev slice dynamic_slice dynamic_update_slice gather scatter"
    " concatenate pad copy split stack unstack tile"
)
_LOOPS = ("scan", "while")
_STARTING_AT_INF = ("segment_max", "segment_min")  # An empty segment keeps that.


class Value(NamedTuple):
    array: Any
    labels: Labels | None = None  # None if it is finite.

    @property
    def operand(self) -> Operand:
        return Operand(np.asarray(self.array), self.labels)


class _Outcome(NamedTuple):
    """Of a replay."""

    labels: Sequence[Labels | None]  # For each result.
    tests: Sequence[tuple[Found, Test]]


def is_bad(array: Any) -> bool:
    """A PRNG key has no dtype of NumPy's."""
    dtype = getattr(array, "dtype", np.dtype(float) if isinstance(array, float) else None)
    return isinstance(dtype, np.dtype) and has_floats(dtype) and not is_finite(np.asarray(array))


class Replay:
    def __init__(self, blame: HostBlame) -> None:
        self.blame = blame
        self._compiled = ByIdentity[Any]()
        self._known = ByIdentity[dict[Hashable, _Outcome]]()  # For each jaxpr, by its inputs and outputs.
        self._tests: dict[Hashable, tuple[Found, Test]] = {}  # Those of the replay that is running.
        self.differentiated: set[Hashable] = set()  # The births in forward passes that are being differentiated.

    def value_of(self, array: Any, scope: Scope) -> Value:
        """For an argument or a constant."""
        if not is_bad(array):
            return Value(array)
        store, at = self.blame.store, scope.situation("input")
        if (
            not isinstance(array, float)
            and not store.get(array)
            and (labels := store.of_equal_array(np.asarray(array)))
        ):
            return Value(array, self.blame.entering(Operand(np.asarray(array), labels), at).labels)
        operand = self.blame.operand(Held(array), at)
        return Value(array, (operand if isinstance(array, jax.Array) else self.blame.entering(operand, at)).labels)

    def values_of(self, arguments: Sequence[Any], scope: Scope) -> list[Value]:
        return [self.value_of(each, scope) for each in arguments]

    def found_in(self, values: Sequence[Value]) -> Iterator[Found]:
        return (found for each in values if each.labels for found in self.blame.found_in_operand(each.operand))

    def explain(self, closed: Any, inputs: Sequence[Value], results: Sequence[Any], scope: Scope) -> list[Value]:
        """For the results of a compiled run."""
        are_bad = list(map(is_bad, results))
        if not any(are_bad):
            return list(map(Value, results))
        if (known := self._known.get(closed)) is None:
            known = self._known[closed] = {}
        is_short = len(closed.eqns) <= _FEW_EQUATIONS and not any(each.primitive.name in _LOOPS for each in closed.eqns)
        if is_short and not scope.iteration:
            found: Sequence[Labels | None] = [each.labels for each in self.interpret(closed, inputs, scope)]
        else:
            case = self._case(inputs, results, are_bad, is_exact=len(known) < EXACT_REPLAYS)
            if case not in known:
                known[case] = self._outcome_of(closed, inputs, scope)
            found = known[case].labels
            for tested in known[case].tests:  # Each step that a test makes the program skip counts.
                self._note_test(*tested)
        return [
            Value(result, self._fitted(labels, result, inputs, scope) if bad else None)
            for result, bad, labels in zip(results, are_bad, found, strict=True)
        ]

    def _outcome_of(self, closed: Any, inputs: Sequence[Value], scope: Scope) -> _Outcome:
        outer, self._tests = self._tests, {}
        try:
            return _Outcome([each.labels for each in self.interpret(closed, inputs, scope)], [*self._tests.values()])
        finally:
            self._tests = outer

    def _case(
        self, inputs: Sequence[Value], results: Sequence[Any], are_bad: Sequence[bool], *, is_exact: bool
    ) -> Hashable:
        def described(result: Any) -> Hashable:
            return tuple((kind, is_exact and int(where.sum())) for kind, where in kinds_in(np.asarray(result)).items())

        origins = [frozenset(map(same_origin, each.labels.trails)) if each.labels else None for each in inputs]
        return *origins, *(described(result) if bad else None for result, bad in zip(results, are_bad, strict=True))

    def _fitted(self, labels: Labels | None, result: Any, inputs: Sequence[Value], scope: Scope) -> Labels:
        """The compiled run may be bad in other places than the replay was, since it fuses and reorders operations."""
        values = np.asarray(result)
        if labels is None:
            return self.as_a_whole(inputs, values, scope)
        if (labels.codes[~np.isfinite(values)] > 0).all():
            return labels
        used = np.unique(labels.codes[labels.codes > 0])
        mildest = min(used, key=lambda code: labels.trails[code - 1].priority)
        return Labels(np.where(labels.codes > 0, labels.codes, mildest), labels.trails)

    def as_a_whole(self, inputs: Sequence[Value], result: Array, scope: Scope) -> Labels:
        """For a call whose replay fails, or shows no NaN."""
        name, operands = scope.site.called or "compiled code", [each.operand for each in inputs if each.labels]
        return self.blame.explain(Operation(scope.situation(name), name, operands, routes.anywhere), result)

    def call(self, closed: Any, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        if (compiled := self._compiled.get(closed)) is None:
            compiled = self._compiled[closed] = jax.jit(jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, closed.consts)))
        return self.explain(closed, inputs, compiled(*(each.array for each in inputs)), scope)

    def interpret(self, closed: Any, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        jaxpr = closed.jaxpr
        values = {name: self.value_of(array, scope) for name, array in zip(jaxpr.constvars, closed.consts, strict=True)}
        values |= zip(jaxpr.invars, inputs, strict=True)
        last_use = {name: each for each in jaxpr.eqns for name in each.invars if not isinstance(name, Literal)}
        last_use |= {name: None for name in jaxpr.outvars if not isinstance(name, Literal)}

        def read(atom: Any, own: Callable[[], Scope]) -> Value:
            return self._literal(atom.val, own, inputs) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            if equation.effects and not equation.outvars:  # A debug print must not be repeated.
                continue
            own = partial(scope.within, equation.source_info, equation.params.get("name", ""))
            results = self._run(equation, [read(atom, own) for atom in equation.invars], own)
            values |= zip(equation.outvars, results, strict=True)
            for name in equation.invars:
                if not isinstance(name, Literal) and last_use[name] is equation:
                    values.pop(name, None)
        return [read(atom, lambda: scope) for atom in jaxpr.outvars]

    def _literal(self, number: Any, own: Callable[[], Scope], inputs: Sequence[Value]) -> Value:
        """JAX's own functions say with a literal NaN that their result is not defined, or that an input has one."""
        if not is_bad(number):
            return Value(number)
        scope = own()
        called = scope.site.called

        def cause(kind: Kind) -> Cause:
            if kind == "nan" and scope.is_jaxs_own and not called.startswith("nan"):
                return Cause.INVALID
            return Cause.LITERAL

        def inherited(kind: Kind) -> Trail | None:
            given = self.found_in(inputs)
            passes_on = kind == "nan" and cause(kind) is Cause.INVALID
            return next((found.trail for found in given if passes_on and found.kind == "nan"), None)

        name = called or "literal"
        at = scope.situation(name)
        operation = Operation(at, name, [], routes.anywhere, cause, inherited, iteration=scope.iteration)
        return Value(number, self.blame.explain(operation, np.asarray(number)))

    def _run(self, equation: Any, inputs: Sequence[Value], own: Callable[[], Scope]) -> list[Value]:
        """`own` gives the equation's scope, which is slow to find."""
        name, parameters = equation.primitive.name, equation.params
        if any(each.labels for each in inputs):
            self._note_use(equation, inputs, own)
        if name in CALLING:
            inner = parameters[CALLING[name]]
            if not hasattr(inner, "consts"):
                return self.interpret(ClosedJaxpr(inner, ()), inputs, own())
            return (self.interpret if casts_to_integer(inner.jaxpr) else self.call)(inner, inputs, own())
        if name == "cond":
            branches = parameters["branches"]
            return self.call(branches[int(np.clip(inputs[0].array, 0, len(branches) - 1))], inputs[1:], own())
        results = private.bind(equation, [each.array for each in inputs])
        if not any(map(is_bad, results)):
            return list(map(Value, results))
        if name in _LOOPS:
            return (self._scan if name == "scan" else self._while)(parameters, inputs, own())
        return [self._result(equation, inputs, results, position, own()) for position in range(len(results))]

    def _note_use(self, equation: Any, inputs: Sequence[Value], own: Callable[[], Scope]) -> None:
        """For an equation that is given a NaN or Inf, and may test it or hide it in an integer."""
        test, tracer = tested_in(equation), self.blame.tracer
        if not (is_the_programs_test(own()) if test else is_cast_to_integer(equation)):
            return
        for found in self.found_in(inputs):
            if test:
                self._note_test(found, test)
            elif not (site := own().site).library:
                sighting = tracer.sighting(found, Where.INTEGER, equation.params["new_dtype"].name)
                tracer.sighted(sighting._replace(site=site))

    def _note_test(self, found: Found, test: Test) -> None:
        self._tests[same_origin(found.trail), found.kind, test] = found, test
        self.blame.tracer.value_tested(found, test)

    def _result(
        self, equation: Any, inputs: Sequence[Value], results: Sequence[Any], position: int, scope: Scope
    ) -> Value:
        if not is_bad(result := results[position]):
            return Value(result)
        name = equation.primitive.name
        numbers = [each for each in inputs if not jnp.issubdtype(jnp.result_type(each.array), jax.dtypes.extended)]
        operands = [self._as_derivative(each.operand) if scope.is_backward else each.operand for each in numbers]
        route = _route(equation, numbers, position)
        if scope.site.called in _STARTING_AT_INF and name.startswith("scatter"):
            name, operands[0] = scope.site.called, Operand(operands[0].values)
        operation = Operation(scope.situation(name), name, operands, route, iteration=scope.iteration)
        labels = self.blame.explain(operation, np.asarray(result))
        if scope.is_differentiated and not scope.is_backward:
            self.differentiated.update(trail.birth.identity for trail in labels.trails if not trail.hops)
        return Value(result, labels)

    def _as_derivative(self, operand: Operand) -> Operand:
        """JAX computes a derivative, such as 0.5 / sqrt(x), in the forward pass. Only the backward pass uses it."""

        def dated(trail: Trail) -> Trail:
            birth = trail.birth
            is_unused = all(hop.site.user == birth.site.user for hop in trail.hops)
            return (
                trail._replace(birth=birth._replace(phase="backward"))
                if is_unused and birth.identity in self.differentiated
                else trail
            )

        labels = operand.labels
        return operand._replace(labels=Labels(labels.codes, list(map(dated, labels.trails)))) if labels else operand

    def _scan(self, parameters: Any, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        first, stop = parameters["num_consts"], parameters["num_consts"] + parameters["num_carry"]
        constants, carry, sequences = inputs[:first], list(inputs[first:stop]), inputs[stop:]
        order, rows = list(range(parameters["length"]))[:: -1 if parameters["reverse"] else 1], {}
        for index in order:
            given = [*constants, *carry, *(_row(each, index) for each in sequences)]
            results = self.call(parameters["jaxpr"], given, scope.in_iteration(index))
            carry, rows[index] = results[: len(carry)], results[len(carry) :]
        return [*carry, *(_stacked(each) for each in zip(*(rows[index] for index in sorted(rows)), strict=True))]

    def _while(self, parameters: Any, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        first, stop = parameters["cond_nconsts"], parameters["cond_nconsts"] + parameters["body_nconsts"]
        carry, index = list(inputs[stop:]), 0
        while (
            goes_on := np.asarray(self.call(parameters["cond_jaxpr"], [*inputs[:first], *carry], scope)[0].array)
        ).any():
            results = self.call(parameters["body_jaxpr"], [*inputs[first:stop], *carry], scope.in_iteration(index))
            # Under vmap, each member of the batch stops on its own.
            carry = results if goes_on.all() else [_chosen(goes_on, *pair) for pair in zip(results, carry, strict=True)]
            index += 1
        return carry


def _route(equation: Any, inputs: Sequence[Value], position: int) -> Route:
    name = equation.primitive.name

    def move(ranks: Sequence[Array]) -> Any:
        given = [
            own.astype(np.asarray(each.array).dtype) if has_floats(np.asarray(each.array).dtype) else each.array
            for each, own in zip(inputs, ranks, strict=True)
        ]
        return private.bind(equation, given)[position]

    if name in _POINTWISE:
        return routes.pointwise
    if name in _MOVING:
        return routes.moved(move)
    return (
        routes.reduced(equation.params["axes"])
        if name.startswith("reduce_") and "axes" in equation.params
        else routes.anywhere
    )


def _row(sequence: Value, index: int) -> Value:
    row, labels = sequence.array[index], sequence.labels
    return Value(row, Labels(np.asarray(labels.codes[index]), labels.trails) if labels and is_bad(row) else None)


def _merged_labels(values: Sequence[Value]) -> tuple[list[Array], list[Trail]]:
    """The codes of several values, in one list of trails."""
    trails: list[Trail] = []
    codes = [
        each.labels.recoded(trails) if each.labels else np.zeros(np.shape(each.array), np.uint8) for each in values
    ]
    return codes, trails


def _stacked(rows: Sequence[Value]) -> Value:
    codes, trails = _merged_labels(rows)
    arrays = [each.array for each in rows]
    is_numbers = isinstance(
        arrays[0].dtype, np.dtype
    )  # NumPy stacks thousands of rows far sooner than JAX compiles that.
    stack = jnp.asarray(np.stack(arrays)) if is_numbers else jnp.stack(arrays)
    return Value(stack, Labels(np.stack(codes), trails) if trails else None)


def _chosen(is_new: Array, new: Value, old: Value) -> Value:
    is_new = is_new.reshape(is_new.shape + (1,) * (np.ndim(new.array) - is_new.ndim))
    codes, trails = _merged_labels([new, old])
    array = jnp.where(is_new, new.array, old.array)
    return Value(array, Labels(np.where(is_new, *codes), trails) if is_bad(array) else None)
