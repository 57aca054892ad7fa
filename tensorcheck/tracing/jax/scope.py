"""Finds the user's line for an equation of a jaxpr."""

from typing import Any, NamedTuple

from tensorcheck.tracing.events import Place, Site
from tensorcheck.tracing.jax import private
from tensorcheck.tracing.sites import Situation, site_of

# Frames of JAX that only pass a call on.
_PLUMBING = ("reraise_with_filtered_traceback", "deferring_binary_op", "op", "meth", "wrapper", "cache_miss")
_FOLDERS_OF_FUNCTIONS = ("numpy/", "scipy/", "ops/", "nn/")


class Scope(NamedTuple):
    """Where an equation stands. Its traceback reaches only as far as the compiled function that holds it."""

    site: Site = Site()
    is_backward: bool = False
    is_differentiated: bool = False
    is_jaxs_own: bool = False  # Whether it is inside a function of JAX, and has no line of anyone else's.
    iteration: tuple[int, ...] = ()

    def within(self, source: Any, name: str = "") -> "Scope":
        """For an equation's source info. `name` is that of the compiled function which it calls, if it calls one."""
        frames = list(source.traceback.frames) if source.traceback else []
        outside = [frame for frame in frames if not frame.file_name.startswith(private.FOLDER)]
        own = site_of(Place(frame.file_name, frame.line_num) for frame in outside)
        has_line, transformations = bool(own.user or own.library), str(source.name_stack)
        site = self.site
        if has_line:
            site = Site(own.user or site.user, own.library, None, _function_called(frames) or name)
        return Scope(
            site,
            self.is_backward or "transpose(" in transformations,
            self.is_differentiated or "jvp(" in transformations,
            not has_line,
            self.iteration,
        )

    def in_iteration(self, index: int) -> "Scope":
        return self._replace(iteration=(*self.iteration, index))

    def situation(self, op: str) -> Situation:
        return Situation("backward" if self.is_backward else "forward", op, self.site)


def _function_called(frames: list[Any]) -> str:
    """The outermost of JAX's functions below the first line that is someone else's."""
    called = ""
    for frame in frames:
        name = frame.function_name.rpartition(".")[2]
        if not frame.file_name.startswith(private.FOLDER):
            if site_of([Place(frame.file_name, 0)]) != Site():
                break
        elif any(folder in frame.file_name.removeprefix(private.FOLDER) for folder in _FOLDERS_OF_FUNCTIONS):
            called = called if name in _PLUMBING or name.startswith(("_", "<")) else name
    return called
