"""What can be told of a compiled function from its equations alone."""

from typing import Any

from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

from tensorcheck.tracing.functions import Test, tested_by
from tensorcheck.tracing.host.arrays import has_floats
from tensorcheck.tracing.jax.scope import Scope

# The primitives that call a jaxpr once, with the parameter that holds it.
CALLING = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_COMPARISONS = ("", "ne", "eq", "not_equal", "equal")


def has_backward_pass(jaxpr: Any) -> bool:
    return any(
        "transpose(" in str(each.source_info.name_stack) or any(map(has_backward_pass, jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )


def may_repeat(closed: Any) -> bool:
    return not any(type(each).__name__.endswith("IOEffect") for each in closed.effects)


def is_cast_to_integer(equation: Any) -> bool:
    is_cast = equation.primitive.name == "convert_element_type"
    return is_cast and has_floats(equation.invars[0].aval.dtype) and equation.params["new_dtype"].kind in "iu"


def casts_to_integer(jaxpr: Any) -> bool:
    """Outside of its loops and branches."""
    called = (inner for each in jaxpr.eqns if each.primitive.name in CALLING for inner in jaxprs_in_params(each.params))
    return any(map(is_cast_to_integer, jaxpr.eqns)) or any(map(casts_to_integer, called))


def tested_in(equation: Any) -> Test:
    compares_with_itself = equation.primitive.name in ("ne", "eq") and equation.invars[0] is equation.invars[1]
    return tested_by("isnan" if compares_with_itself else str(equation.params.get("name", equation.primitive.name)))


def is_the_programs_test(scope: Scope) -> bool:
    """JAX's own functions test their operands too, as logsumexp does. That is no test by the program."""
    return scope.site.called in _COMPARISONS or bool(tested_by(scope.site.called))


def returning_what_it_tests(closed: Any) -> Any:
    """For a training step that tests its loss or gradients, and may so hide that they are bad. Otherwise None."""
    derived, tested = set[Any](), dict[Any, None]()
    for equation in closed.jaxpr.eqns:
        operands = [each for each in equation.invars if not isinstance(each, Literal) and each in derived]
        is_differentiated = "jvp(" in str(equation.source_info.name_stack)
        if operands and not is_differentiated and tested_in(equation):
            scope = Scope().within(equation.source_info, equation.params.get("name", ""))
            tested |= dict.fromkeys(operands[:1] if is_the_programs_test(scope) else ())
        if operands or is_differentiated or any(map(has_backward_pass, jaxprs_in_params(equation.params))):
            derived.update(equation.outvars)
    if not tested or closed.effects:
        return None
    names = closed.jaxpr.debug_info.with_unknown_names()
    return ClosedJaxpr(closed.jaxpr.replace(outvars=list(tested), debug_info=names), closed.consts)
