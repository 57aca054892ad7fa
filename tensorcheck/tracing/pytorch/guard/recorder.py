"""Shows the tape each of PyTorch's functions that is called outside of a module."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tensorcheck.tracing.pytorch import private


class _State(threading.local):
    paused_at: int | None = None  # Its position on the stack, until `resume`.


class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Where it is not needed it is taken off PyTorch's stack, so that it costs nothing and fast paths stay open."""

    def __init__(self, record: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._record, self._state = record, _State()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or private.is_capturing():
            return func(*args, **(kwargs or {}))
        return self._record(func, args, kwargs or {})

    @property
    def is_on(self) -> bool:
        return self in private.FUNCTION_MODES.listed()

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        private.FUNCTION_MODES.add(self, private.FUNCTION_MODES.size())
        try:
            yield
        finally:
            self._state.paused_at = None
            private.FUNCTION_MODES.remove(self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        position = private.FUNCTION_MODES.remove(self)
        try:
            yield
        finally:
            if position is not None:
                private.FUNCTION_MODES.add(self, position)

    def pause(self) -> None:
        if self._state.paused_at is None:
            self._state.paused_at = private.FUNCTION_MODES.remove(self)

    def resume(self) -> None:
        if (position := self._state.paused_at) is not None:
            self._state.paused_at = None
            private.FUNCTION_MODES.add(self, position)
