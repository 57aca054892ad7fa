"""Runs a program in a Python of its own, waits for it, and reports on all of its processes.

So the report survives whatever ends the program: `os._exit`, a signal or a crash.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import uuid4

from tensorcheck.core.errors import UsageError, require_local
from tensorcheck.features.trace import ranks, script
from tensorcheck.features.trace.capture import Capture
from tensorcheck.features.trace.children import traced_environment
from tensorcheck.features.trace.journal import Journal, Journals
from tensorcheck.features.trace.request import Request, fit_types, for_this_rank
from tensorcheck.features.trace.results import Trace
from tensorcheck.features.trace.session import Settings
from tensorcheck.features.trace.verdict import report_of
from tensorcheck.files.storage import opened
from tensorcheck.inspection import saving
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # After a harm, the program has this long for its exit handlers, and as long again after SIGTERM.
_CAPTURE_SECONDS = 600  # Another process that is still writing its weights gets this long.
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Program(NamedTuple):
    target: str
    arguments: Sequence[str]
    is_module: bool = False
    prints_to_stderr: bool = False  # Then stdout holds only the report.
    reports_alone: bool = True  # Under torchrun, whether each rank has a report of its own.


def run(request: Request, program: Program, runtime: Runtime) -> Report[Trace] | None:
    """None for a rank whose findings are in another rank's report."""
    require_local(program.target, "a script")
    if not program.is_module and not os.path.exists(program.target):
        raise UsageError(f"{program.target}: no such file")
    opened.note(program.target)
    shared = None if program.reports_alone else ranks.shared_folder()
    settings = settings_of(request, shared)
    journals = Journals(shared or tempfile.mkdtemp(prefix="tensorcheck-"))
    try:
        journals.save(script.SETTINGS, settings)
        journals.save(script.settings_for(os.getpid()), settings)
        ending = _run_program(program, journals)
        if shared and not ranks.is_the_one_to_report(journals, ending):
            return None
        found = journals.read()
        report = report_of(found, settings, ranks.endings(journals) if shared else list(filter(None, [ending])))
        report = with_capture(report, settings, found)
        return replace(report, interrupted=any(journal.was_interrupted for journal in found if journal.is_main))
    finally:
        if not shared or ranks.is_the_last_to_leave(journals):
            shutil.rmtree(journals.folder, ignore_errors=True)


def with_capture(report: Report[Trace], settings: Settings, journals: Sequence[Journal]) -> Report[Trace]:
    is_whole = not any(journal.is_capturing for journal in journals)
    return settings.capture.complete(report, is_whole=is_whole) if settings.capture else report


def settings_of(request: Request, shared: str | None = None) -> Settings:
    """Refuses a bad request before the program starts. What the processes get can be pickled.

    `shared` is the folder of journals, if the ranks of this machine have one report.
    """
    request.check()
    capture = None
    if request.capture is not None:
        named = os.fspath(request.capture)
        capture = Capture.of(for_this_rank(named, is_shared=bool(shared)), os.path.basename(shared or str(uuid4())))
    dump = None if request.dump is None else for_this_rank(os.fspath(request.dump))
    if dump:
        saving.format_for(dump, force=request.force)
    fits = [dtype.name for dtype in fit_types(request.fits)]
    plain = replace(request, fits=fits, dump=dump, allow=(), config=None)
    return Settings(plain, request.policy(), os.getcwd(), capture)


def _run_program(program: Program, journals: Journals) -> str:
    """How it broke off, if it did and no NaN or Inf explains that."""
    command = [sys.executable, *(["-m"] if program.is_module else []), program.target, *program.arguments]
    environment = traced_environment(os.environ, str(journals.folder))
    sys.stdout.flush()
    process = subprocess.Popen(
        command, env=environment, stdout=2 if program.prints_to_stderr else None, close_fds=False
    )
    with _passing_on_signals(process):
        _wait(process, journals)
    found = journals.read()
    own = [journal for journal in found if journal.process == process.pid]
    if not own:
        return "the tracer could not be loaded into the program"
    main, status = own[-1], process.returncode
    if any(journal.was_stopped for journal in found) or main.was_explained:
        return ""
    if main.was_interrupted:
        return "the program was interrupted"
    if main.ending or not status:
        return main.ending and f"the program {main.ending}"
    return (
        f"the program exited with {status}"
        if status > 0
        else f"the program was ended by {signal.Signals(-status).name}"
    )


def _wait(process: "subprocess.Popen[bytes]", journals: Journals) -> None:
    """Once any process has stopped at a harm, all others are ended: they may be waiting for it."""
    stopped_at: float | None = None
    while process.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        found = journals.read()
        if stoppers := [journal.process for journal in found if journal.was_stopped]:
            stopped_at = stopped_at or time.monotonic()
            waited = time.monotonic() - stopped_at
            if any(journal.is_capturing for journal in found) and waited < _CAPTURE_SECONDS:
                continue
            if waited > _GRACE_SECONDS or process.pid not in stoppers:
                process.send_signal(signal.SIGKILL if waited > 2 * _GRACE_SECONDS else signal.SIGTERM)
            _end_children(found)
    if process.returncode:
        _end_children(journals.read())


def _end_children(journals: Sequence[Journal]) -> None:
    for journal in journals:
        if journal.process and not (journal.is_main or journal.has_ended):
            with suppress(OSError):
                if os.getsid(journal.process) == journal.session:  # Or its number has gone to another process.
                    os.kill(journal.process, signal.SIGTERM)


@contextmanager
def _passing_on_signals(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    def pass_on(number: int, frame: Any) -> None:
        if number != signal.SIGINT or not _is_in_foreground():  # A terminal sends Ctrl-C to the program itself.
            process.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
