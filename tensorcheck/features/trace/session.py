"""The trace of one process: it attaches the back ends, follows threads and children, and keeps the journal."""

import linecache
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from tensorcheck.core.errors import TensorcheckError, UsageError
from tensorcheck.features.trace import debugger
from tensorcheck.features.trace.capture import Capture
from tensorcheck.features.trace.children import following_children
from tensorcheck.features.trace.dump import Dump
from tensorcheck.features.trace.journal import Journal, Journals
from tensorcheck.features.trace.ranges import Ranges
from tensorcheck.features.trace.request import Request, fit_types, rank
from tensorcheck.policy import Policy, judge
from tensorcheck.tracing.backend import Backend
from tensorcheck.tracing.events import Found, Sighting, Traced, Unseen, Where
from tensorcheck.tracing.harm import severity_of
from tensorcheck.tracing.host.blame import HostBlame
from tensorcheck.tracing.numpy.backend import NumPy
from tensorcheck.tracing.patches import once_imported, wrapped
from tensorcheck.tracing.tracer import Tracer

# An exception, or the test that raises it, speaks of such things if a NaN is behind it.
_ABOUT_NUMBERS = re.compile(
    r"(?<![a-z])(is)?(nans?|infs?|infinity|(non)?finite)(?![a-z])"
    r"|invalid values|between 0 and 1|positive.definite|diverge|did not converge",
    re.IGNORECASE,
)
_LINES_BEFORE_RAISE = 2  # So far above a `raise`, the test that leads to it is looked for.


class Settings(NamedTuple):
    """What all processes of a program are told."""

    request: Request
    policy: Policy
    folder: str  # The working directory in which the program began. Files are named from there.
    capture: Capture | None = None


class Session:
    current: "Session | None" = None  # The hooks change the whole process, so there can be only one.

    def __init__(
        self,
        settings: Settings,
        journals: Callable[[], Journals],
        stop: Callable[[], None],
        dump: Dump | None = None,
        *,
        is_main: bool,
    ) -> None:
        """`journals` may make their folder when it is first called. `stop` is called at a harm, and may raise."""
        self.settings, self._journals, self._stop, self._dump = settings, journals, stop, dump
        self.rank, self.is_child, self.writes_journal = rank(), not is_main, False
        request = settings.request
        self._ranges = Ranges(fit_types(request.fits))
        self.tracer = Tracer(self, request.steps, [each for each in (self._ranges, dump) if each], request.first_step)
        self.tracer.folder = settings.folder
        self._host, self._undo, self._lock = HostBlame(self.tracer), ExitStack(), threading.RLock()
        self._has_children = self._has_debugged = False
        self._begin_journal()

    def _begin_journal(self) -> None:
        self.name, self.outcome = (
            f"{time.time_ns()}-{os.getpid()}",
            Journal(os.getpid(), not self.is_child, session=os.getsid(0)),
        )

    def start(self, *, is_late: bool) -> None:
        """It `is_late` if the program is running already."""
        if Session.current:
            raise UsageError("a trace is running already")
        Session.current = self
        self._undo.callback(setattr, Session, "current", None)
        try:
            enter = self._undo.enter_context
            if not self.settings.request.guard:
                self._attach(NumPy(self.tracer, self._host, is_late=is_late))
                enter(once_imported("jax", self._attach_jax))
            enter(once_imported("torch", partial(self._attach_pytorch, is_late="torch" in sys.modules)))
            enter(wrapped(threading.Thread, "start", self._start_thread))
            enter(wrapped(os, "_exit", self._exit_at_once))
            enter(following_children(self._folder_for_child, partial(self.tracer.missed, Unseen.PROCESS)))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._undo.close()

    def _attach(self, backend: Backend) -> None:
        self._undo.push(backend.undo)
        backend.attach()
        self.tracer.backends.append(backend)

    def _attach_pytorch(self, torch: ModuleType, *, is_late: bool) -> None:
        request = self.settings.request
        if request.guard:
            from tensorcheck.tracing.pytorch.guard.backend import Guard

            self._attach(Guard(self.tracer, self._host, is_late=is_late))
        else:
            from tensorcheck.tracing.pytorch.backend import PyTorch

            self._attach(PyTorch(self.tracer, self._host, fill_empty=request.fill_empty, is_late=is_late))

    def _attach_jax(self, jax: ModuleType) -> None:
        from tensorcheck.tracing.jax.backend import Jax

        self._attach(Jax(self.tracer, self._host))

    # Threads and processes

    def _start_thread(self, start: Callable[[Any], None], thread: threading.Thread) -> None:
        run = thread.run

        def run_traced() -> None:
            del thread.run
            with ExitStack() as stack:
                for backend in list(self.tracer.backends):
                    stack.enter_context(backend.in_new_thread())
                run()

        thread.run = run_traced  # type: ignore[method-assign]
        start(thread)

    def _exit_at_once(self, leave: Callable[[int], None], status: int) -> None:
        """A forked process always ends so."""
        try:
            self.finish(is_whole=not status)
        finally:
            leave(status)

    def _folder_for_child(self) -> str:
        self._has_children = True
        return str(self._journals().folder)

    def forked(self) -> None:
        """In the child. It keeps the trails, and finds its own origins."""
        self.is_child = self.writes_journal = True
        self._lock, self._dump = threading.RLock(), None
        self.tracer.forget_findings()
        self._begin_journal()

    # What the tracer asks

    def is_accepted(self, traced: Traced) -> bool:
        return all(map(self.settings.policy.accepts, judge([traced], self.settings.policy)))

    def harm_seen(self, traced: Traced, *, is_certain: bool) -> None:
        if self.settings.request.pdb and not self._has_debugged:
            self._has_debugged = True
            debugger.enter(traced, self.tracer)
        if is_certain and not self.settings.request.keep_going:
            self._stop()

    def changed(self) -> None:
        if self.writes_journal:
            with self._lock:
                self._journals().write(self.name, self.journal())

    def step_failed(self, inputs: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        if capture := self.settings.capture:
            self.outcome.is_capturing = True
            self.changed()
            try:
                capture.add({"inputs": inputs, "weights": weights}, self.rank)
                self.outcome.is_capturing = False
            except TensorcheckError as failure:
                self.outcome.errors = [*self.outcome.errors, str(failure)]
        self.changed()

    def handed_over_by_others(self) -> Sequence[Found]:
        return [found for journal in self.others() for found in journal.handed_over]

    def others(self) -> list[Journal]:
        return self._journals().read(but=self.name) if self._has_children else []

    def journal(self) -> Journal:
        tracer = self.tracer
        return replace(
            self.outcome,
            rank=self.rank,
            origins=list(tracer.origins.values()),
            doubts=dict(tracer.doubts),
            tested=set(tracer.tested),
            handed_over=[Found(*each) for each in list(tracer.handed_over.items())],
            unseen=set(tracer.unseen),
            errors=[*self.outcome.errors, *tracer.errors],
            ops=sum(backend.ops for backend in tracer.backends),
            steps=tracer.clock.steps,
            skips=tracer.skips,
            idle=list(tracer.idle),
            replayed=tracer.replayed,
            ranges=self._ranges.listed(),
            overflowing=self._ranges.overflowing(),
        )

    # The end

    def explain(self, error: BaseException) -> bool:
        """Records the NaN or Inf behind the exception that ended the program, and says whether there is one."""
        if isinstance(error, KeyboardInterrupt) or not _ABOUT_NUMBERS.search(_words_of(error)):
            return False
        tracer = self.tracer
        tracer.note_end()
        answers = (found for backend in reversed(tracer.backends) if (found := backend.behind(error)) is not None)
        is_recent = tracer.step - tracer.blame.latest_step <= 1
        found = next(answers, [tracer.blame.latest] if tracer.blame.latest and is_recent else [])
        if not found:
            return False
        site = tracer.blame.sites.of_traceback(error.__traceback__)
        sighting = Sighting(found[0].trail, found[0].kind, Where.EXCEPTION, type(error).__name__, site, tracer.step)
        if not severity_of(sighting._replace(where=Where.OUTPUT)):
            return False
        tracer.record(sighting, "error")
        return True

    def finish(self, *, is_whole: bool) -> None:
        """After the program has ended. It `is_whole` unless it broke off."""
        if self.outcome.has_ended:
            return
        self.outcome.has_ended = True
        self.tracer.program_ended(is_whole=is_whole)
        for backend in [] if self.outcome.was_stopped else self.tracer.backends:
            backend.finish(is_whole=is_whole)
        if self._dump:
            try:
                self.outcome.written = [str(self.settings.request.dump)] if self._dump.write() else []
            except TensorcheckError as failure:
                self.outcome.errors = [*self.outcome.errors, str(failure)]
        self.changed()


def _words_of(error: BaseException) -> str:
    """Its message, and the lines that lead to it if the program has raised it on purpose."""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or not (
        isinstance(error, SystemExit | AssertionError) or (frames[-1].line or "").startswith("raise")
    ):
        return str(error)
    last = frames[-1].lineno or 0
    lines = (linecache.getline(frames[-1].filename, line) for line in range(last - _LINES_BEFORE_RAISE, last + 1))
    return " ".join([str(error), *lines])


def _before_fork() -> None:
    if Session.current:
        Session.current._folder_for_child()


def _after_fork() -> None:
    if Session.current:
        Session.current.forked()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
