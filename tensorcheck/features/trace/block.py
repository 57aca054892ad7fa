"""Traces the body of a `with`, in the process that runs it."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace

from tensorcheck.features.trace import script
from tensorcheck.features.trace.dump import Dump
from tensorcheck.features.trace.job import settings_of, with_capture
from tensorcheck.features.trace.journal import Journal, Journals
from tensorcheck.features.trace.request import Request
from tensorcheck.features.trace.results import Trace
from tensorcheck.features.trace.session import Session
from tensorcheck.features.trace.verdict import report_of
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime


class Block:
    def __init__(self, request: Request, failure: Callable[[], BaseException]) -> None:
        """At a harm, it raises what `failure` returns."""
        self._failure, self._runtime = failure, Runtime()
        with self._runtime.files.in_use():
            self._settings = settings_of(request)
        self._session = Session(self._settings, self._journals, self._stop, is_main=True)
        self._made: Journals | None = None
        self._children: list[Journal] | None = []  # None while they may still be running.
        self._endings: list[str] = []
        self._final: Report[Trace] | None = None

    def begin(self) -> None:
        request, dump = self._settings.request, None
        if request.dump is not None:
            dump = Dump(os.fspath(request.dump), request.dumped_steps, self._runtime, force=request.force)
        self._session = Session(self._settings, self._journals, self._stop, dump, is_main=True)
        self._thread, self._children, self._endings = threading.current_thread(), None, []
        self._final = None
        self._session.start(is_late=True)

    def _journals(self) -> Journals:
        """Most blocks start no process, and need no folder. One that they start is not stopped at a harm."""
        if self._made is None:
            self._made = Journals(tempfile.mkdtemp(prefix="tensorcheck-"))
            request = replace(self._settings.request, keep_going=True, pdb=False)
            self._made.save(script.SETTINGS, self._settings._replace(request=request))
        return self._made

    def _stop(self) -> None:
        """A harm in another thread or process is raised at the end of the block."""
        if threading.current_thread() is self._thread and not self._session.is_child:
            raise self._failure()

    def end(self, error: BaseException | None, *, was_stopped: bool) -> bool:
        """Says whether a NaN or Inf explains the exception that ended the block."""
        session = self._session
        session.outcome.was_stopped = was_stopped
        try:
            is_explained = error is not None and not was_stopped and session.explain(error)
            session.finish(is_whole=error is None)
        finally:
            session.close()
        if error is not None and not (was_stopped or is_explained):
            self._endings = [f"the block raised {type(error).__name__}"]
        self._children = session.others()
        self._final = with_capture(self.report(), self._settings, [session.journal(), *self._children])
        if self._made:
            shutil.rmtree(self._made.folder, ignore_errors=True)
            self._made = None
        return is_explained

    def report(self) -> Report[Trace]:
        children = self._session.others() if self._children is None else self._children
        return self._final or report_of([self._session.journal(), *children], self._settings, self._endings)
