"""Finds the line and the module that an op belongs to, from the Python stack."""

import os
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from enum import Enum, auto
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from tensorcheck.tracing.events import Phase, Place, Site

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RUNNER = os.path.join(_OURS, "features", "trace", "script.py")  # The program's stack ends there.
_REPLAY = os.path.join(_OURS, "tracing", "pytorch", "guard", "replay.py")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD = sysconfig.get_path("stdlib")


_FUNCTIONS = "functional.py"  # PyTorch's functions that are made of several ops stand in files of this name.


class _Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    PLUMBING = auto()


class _Owners(dict[str, _Owner]):
    def __init__(self, framework: str) -> None:
        self._plumbing = (framework, _OURS, "<frozen", "<string>", "<eval_with_key>")

    def __missing__(self, file: str) -> _Owner:
        if file.startswith(self._plumbing):
            owner = _Owner.PLUMBING
        elif file.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in file:
            owner = _Owner.LIBRARY
        else:
            owner = _Owner.PLUMBING if file.startswith(_STANDARD) else _Owner.USER
        return self.setdefault(file, owner)


_OWNERS = _Owners(_OURS)


def is_users(file: str) -> bool:
    """Whether a source file is the user's own, and belongs to no installed library, nor to Python or to us."""
    return _OWNERS[file] is _Owner.USER


def users_frame() -> FrameType | None:
    """The innermost."""
    return next(
        (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame.f_code.co_filename)), None
    )


def site_of(places: Iterable[Place]) -> Site:
    """For a stack, from its innermost line outward."""
    library = None
    for place in places:
        if is_users(place.file):
            return Site(place, library)
        if _OWNERS[place.file] is _Owner.LIBRARY:
            library = library or place
    return Site(None, library)


class Situation(NamedTuple):
    phase: Phase
    op: str
    site: Site


class Sites(threading.local):
    """Each thread has its own."""

    def __init__(self, framework: str = _OURS, module_call: CodeType | None = None, engine_call: str = "") -> None:
        """A framework has a folder, whose lines are never shown, and functions that run a module and backward."""
        self.calls: list[Site] = []  # Of the modules that are running, outermost first.
        self.replayed: Site | None = None  # Where the program stood when it made the call that is being replayed.
        self.updates = 0  # How many optimizers are in their step.
        self._owners, self._module_call, self._engine_call = _Owners(framework), module_call, engine_call

    def situation(self, op: str) -> Situation:
        return Situation("forward", op, self.here())

    def here(self, depth: int = 1) -> Site:
        return self._walk(sys._getframe(depth)) or Site()

    def _walk(self, frame: FrameType | None) -> Site | None:
        """None if it is the autograd engine that calls. A module's call knows the rest of the stack."""
        library, called, owners = None, "", self._owners
        module = self.calls[-1].module if self.calls else None
        while frame:
            code = frame.f_code
            owner = owners[code.co_filename]
            if owner is _Owner.USER:
                return Site(Place(code.co_filename, frame.f_lineno), library, module, called)
            if owner is _Owner.LIBRARY:
                library = library or Place(code.co_filename, frame.f_lineno)
            elif code is self._module_call and self.calls:
                call = self.calls[-1]
                return Site(call.user, library or call.library, module, called) if library or called else call
            elif self.replayed and code.co_filename == _REPLAY:
                return Site(self.replayed.user, library or self.replayed.library, module, called)
            elif not library and code.co_filename.endswith(_FUNCTIONS):
                called = code.co_name
            elif code.co_name == self._engine_call or code.co_filename == _RUNNER:
                break
            frame = frame.f_back
        return Site(None, library, module) if library else None

    def of_traceback(self, trace: TracebackType | None) -> Site:
        places = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(trace)]
        return Site(next((place for place in reversed(places) if self._owners[place.file] is _Owner.USER), None))


def shortened(file: str, folder: str) -> str:
    return file.removeprefix(folder.rstrip(os.sep) + os.sep)


def place_of(site: Site, folder: str) -> tuple[str | None, int | None]:
    place = site.user or site.library
    return (shortened(place.file, folder), place.line) if place else (None, None)
