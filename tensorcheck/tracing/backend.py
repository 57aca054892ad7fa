"""What every back end does for the tracer."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Concatenate, ParamSpec

from tensorcheck.core.errors import NumericsError
from tensorcheck.tracing.events import Found

Arguments = ParamSpec("Arguments")


class Backend:
    """Watches one framework, from `attach` until its `undo` is closed."""

    ops = 0  # How many it has checked.

    def __init__(self) -> None:
        self.undo = ExitStack()

    def attach(self) -> None:
        raise NotImplementedError

    def in_new_thread(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def finish(self, *, is_whole: bool) -> None:
        """Tells the tracer what the program leaves behind. If it broke off, gradients may yet have been tested."""

    def behind(self, error: BaseException) -> list[Found] | None:
        """The values that the op which raised an exception was given. None if it was no op of this framework."""
        return None

    def look_into(self, value: Any) -> list[tuple[Found, bool]]:
        """The NaN and Inf in this framework's tensors within a value, and whether each is one of several values."""
        return []

    def adopt(self, value: Any, found: Found) -> None:
        """One of this framework's tensors has been made of another framework's values, whose trail goes on."""

    def as_model_call(self, method: Any) -> Any:
        """For a method named `forward`: what to call in its place, so that it counts as a call of its model."""
        return method


def shielded(method: Callable[Concatenate[Any, Arguments], None]) -> Callable[Concatenate[Any, Arguments], None]:
    """For a look at the program's objects. If that fails, the trace is incomplete and the program goes on."""

    @functools.wraps(method)
    def look(backend: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            method(backend, *args, **kwargs)
        except NumericsError:  # That is how a `with trace()` block is stopped.
            raise
        except Exception as error:
            backend.tracer.could_not_follow(error)

    return look
