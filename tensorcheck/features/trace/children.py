"""Has every Python that a traced process starts load the tracer too."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing import util
from typing import Any

from tensorcheck.tracing.patches import once_imported, wrapped

_VARIABLE = "TENSORCHECK_JOURNALS"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_LOKY = "joblib.externals.loky.backend.fork_exec"
_ENVIRONMENT_AT = 6  # The position of `env` among the arguments of Popen._execute_child, after `self`.
# These flags keep the tracer out, and code after -c gets no hooks.
_ISOLATED = re.compile(r"python[\d.]*( -\w+)* -[A-Za-z]*[IES][A-Za-z]* (?!-c )")
_NUMERICAL_COMMAND = re.compile(r"python[\d.]*( -\w+)* -c .*\b(import|from) (numpy|scipy|pandas)", re.DOTALL)


def traced_environment(environment: Mapping[Any, Any], folder: str) -> dict[str, str]:
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    if _VARIABLE in own:  # The program is tracing a program of its own.
        return own
    path = _STARTUP + os.pathsep + own["PYTHONPATH"] if "PYTHONPATH" in own else _STARTUP
    return own | {_VARIABLE: folder, "PYTHONPATH": path}


@contextmanager
def following_children(folder: Callable[[], str], on_untraced: Callable[[], None]) -> Iterator[None]:
    """`folder` gives that of the journals. `os.environ` never shows the variables that the children get."""

    def note_command(command: Any) -> None:
        text = (
            os.fsdecode(command)
            if isinstance(command, str | bytes | os.PathLike)
            else " ".join(map(os.fsdecode, command))
        )
        if _ISOLATED.search(text) or _NUMERICAL_COMMAND.search(text):
            on_untraced()

    def execute_child(execute: Callable[..., Any], process: Any, /, *arguments: Any) -> Any:
        given = list(arguments)
        given[0] = given[0] if isinstance(given[0], str | bytes | os.PathLike) else list(given[0])
        note_command(given[0])
        own = given[_ENVIRONMENT_AT]
        given[_ENVIRONMENT_AT] = traced_environment(os.environ if own is None else own, folder())
        return execute(process, *given)

    def inheriting(start: Callable[..., Any], /, *arguments: Any) -> Any:
        """For the functions that take no environment."""
        traced = traced_environment(os.environ, folder())
        for name in (_VARIABLE, "PYTHONPATH"):
            os.putenv(name, traced[name])
        try:
            return start(*arguments)
        finally:
            for name in (_VARIABLE, "PYTHONPATH"):
                os.unsetenv(name)
                if name in os.environ:
                    os.putenv(name, os.environ[name])

    def system(run: Callable[..., Any], command: Any) -> Any:
        note_command(command)
        return inheriting(run, command)

    def loky(start: Callable[..., Any], command: Any, descriptors: Any, env: Any = None) -> Any:
        """joblib starts its workers in a way of its own."""
        return start(command, descriptors, env=traced_environment({**os.environ, **(env or {})}, folder()))

    with ExitStack() as undo:
        undo.enter_context(wrapped(subprocess.Popen, "_execute_child", execute_child))
        undo.enter_context(wrapped(util, "spawnv_passfds", inheriting))
        undo.enter_context(wrapped(os, "execv", inheriting))
        undo.enter_context(wrapped(os, "system", system))
        undo.enter_context(once_imported(_LOKY, lambda module: undo.enter_context(wrapped(module, "fork_exec", loky))))
        yield
