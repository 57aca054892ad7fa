"""All that the tracer takes from JAX beyond its public interface."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import jax

from tensorcheck.core.errors import UsageError

try:
    from jax._src import api, array, core, pjit, source_info_util
    from jax._src.interpreters import ad

    _after_each_call, _source_context = api._post_hook_state, source_info_util._source_info_context
    eagerly, is_outermost, current_source = core.eval_context, core.trace_state_clean, source_info_util.current
    # Each is an owner and the name of its function.
    RUN_JAXPR, MAKE_JIT = (pjit, pjit._pjit_call_impl_python.__name__), (pjit, pjit.make_jit.__name__)
    BACKWARD_PASS = ad, ad.backward_pass3.__name__
    # A compiled function refuses to be called during its own first call. In this context it counts as another.
    _replaying = jax.make_user_context(False)
    ARRAY = array.ArrayImpl
except (ImportError, AttributeError) as error:
    raise UsageError(f"JAX {jax.__version__} cannot be traced: {error}. The tracer is tested with 0.10") from error

FOLDER = os.path.dirname(jax.__file__) + os.sep


@contextmanager
def after_cached_calls(hook: Callable[..., None]) -> Iterator[None]:
    """A compiled function's first call goes through RUN_JAXPR. Later ones stay in C++, which then calls the hook."""
    before = _after_each_call.get_global()

    def or_ours(install: Callable[[Any], None]) -> Callable[[Any], None]:
        return lambda theirs: install(theirs or hook)

    # JAX resets the hook at each `with jax.debug_nans(False)`, and its own functions use that.
    guarded = SimpleNamespace(
        set_global=or_ours(_after_each_call.set_global), set_local=or_ours(_after_each_call.set_local)
    )
    api._post_hook_state = guarded
    guarded.set_global(before)
    guarded.set_local(before)
    try:
        yield
    finally:
        api._post_hook_state = _after_each_call
        _after_each_call.set_global(before)
        _after_each_call.set_local(before)


def call_through_python(function: Any, arguments: Any, keywords: Any) -> None:
    function._cache_miss(*arguments, **keywords)


def is_users_function(function: Any) -> bool:
    """Whether a compiled function is neither one of JAX's own nor a single primitive."""
    inner = getattr(function, "_fun", None)
    return inner is not None and not str(getattr(inner, "__module__", "")).startswith("jax.")


@contextmanager
def with_own_lines() -> Iterator[None]:
    """In a backward pass, JAX gives every op the lines of its forward op, even those of a user's own rule."""
    outer = _source_context.context
    _source_context.context = source_info_util.SourceInfo(None, outer.name_stack)
    try:
        yield
    finally:
        _source_context.context = outer


def bind(equation: Any, operands: Any) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager, _replaying(True):
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]
