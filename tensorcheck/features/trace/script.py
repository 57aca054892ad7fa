"""Traces a Python from its start: the one that `trace` has started, or one that the program has."""

import atexit
import os
import pkgutil
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from typing import Any

import tensorcheck
from tensorcheck.core.errors import UsageError, cause_of
from tensorcheck.features.trace.dump import Dump
from tensorcheck.features.trace.journal import Journals
from tensorcheck.features.trace.session import Session, Settings
from tensorcheck.runtime import Runtime
from tensorcheck.tracing.numpy.rewrite import compile_with_hooks
from tensorcheck.tracing.sites import is_users

SETTINGS = "settings"  # The name of the file with those of all other processes.
_OURS = (os.path.dirname(tensorcheck.__file__) + os.sep, "<frozen runpy>")
_RUN_AS_MAIN = "_run_module_as_main"  # The function of runpy that Python itself calls for -m, a folder or a zip.
_ANY_IMPORTER: Any = object()


class Stopped(BaseException):
    """Ends the program at the harm. Its own `except Exception` does not catch this."""


def settings_for(process: int) -> str:
    """The name under which a `trace` command keeps the settings for the main process that it starts."""
    return f"settings-{process}"


def start(folder: str) -> None:
    journals = Journals(folder)
    is_main = (journals.folder / settings_for(os.getppid())).exists()
    settings: Settings = journals.load(settings_for(os.getppid()) if is_main else SETTINGS)
    request, dump = settings.request, None
    if is_main and request.dump is not None:
        # Python starts no threads while it exits.
        dump = Dump(os.path.abspath(request.dump), request.dumped_steps, Runtime(threads=1), force=request.force)
    session: Session = Session(settings, lambda: journals, lambda: _stop(session), dump, is_main=is_main)
    session.writes_journal = True
    session.start(is_late=False)
    session.changed()
    atexit.register(_at_exit, session)  # It runs last, after the program's threads and its own exit handlers.
    _take_over_main(session)


def _at_exit(session: Session) -> None:
    outcome = session.outcome
    session.finish(is_whole=not (outcome.ending or outcome.was_stopped or outcome.was_explained))
    session.close()


def _stop(session: Session) -> None:
    """Only the main thread of the main process can end with an exception. Any other would leave the rest waiting."""
    session.outcome.was_stopped = True
    session.changed()
    if not session.is_child and threading.current_thread() is threading.main_thread():
        raise Stopped
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)


def _take_over_main(session: Session) -> None:
    """Python runs a script from C, where it could get no hooks. But it hands a path that has an importer to runpy."""
    script = os.path.abspath(sys.argv[0]) if sys.argv[0] not in ("", "-", "-c", "-m") else ""
    is_script = script.endswith(".py") or (os.path.isfile(script) and pkgutil.get_importer(script) is None)
    if is_script and os.path.isfile(script):
        sys.path_importer_cache[script] = sys.path_importer_cache[os.path.join(os.getcwd(), sys.argv[0])] = (
            _ANY_IMPORTER
        )
    run_as_main = getattr(runpy, _RUN_AS_MAIN)

    def run(*arguments: Any) -> None:
        setattr(runpy, _RUN_AS_MAIN, run_as_main)
        _run(session, partial(_run_script, session) if is_script else partial(run_as_main, *arguments))

    setattr(runpy, _RUN_AS_MAIN, run)


def _run_script(session: Session) -> None:
    file = sys.path.pop(0)  # Python has taken it for a folder.
    for path in [path for path, importer in sys.path_importer_cache.items() if importer is _ANY_IMPORTER]:
        del sys.path_importer_cache[path]
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    loader, names = SourceFileLoader("__main__", file), vars(sys.modules["__main__"])
    names.update(__file__=file, __loader__=loader, __cached__=None)
    source = loader.get_data(file)
    has_hooks = is_users(file) and not session.settings.request.guard
    exec(compile_with_hooks(source, file) if has_hooks else compile(source, file, "exec", dont_inherit=True), names)


def _run(session: Session, program: Callable[[], object]) -> None:
    outcome = session.outcome
    try:
        program()
    except Stopped:
        sys.exit(1)
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            raise
        outcome.was_interrupted = isinstance(error, KeyboardInterrupt)
        outcome.was_explained = session.explain(error)
        if isinstance(error, UsageError):  # A framework's version is not supported.
            outcome.errors, outcome.was_explained = [str(error)], True
        elif not outcome.was_explained:
            outcome.ending = (
                f"exited with {error.code!r}" if isinstance(error, SystemExit) else f"raised {cause_of(error)}"
            )
        session.changed()
        if isinstance(error, SystemExit):
            raise
        _show(error)
        sys.exit(130 if outcome.was_interrupted else 1)


def _show(error: BaseException) -> None:
    """As Python would, without our frames."""
    if sys.excepthook is not sys.__excepthook__:
        sys.excepthook(type(error), error, error.__traceback__)
        return
    shown = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = shown
    while link:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_OURS)]
        link = link.__cause__ or link.__context__
    sys.stderr.writelines(shown.format())
