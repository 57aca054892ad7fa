"""Finds the line and the module that an op belongs to. A backward op belongs to those of its forward op."""

import os
import site
import sys
import sysconfig
import traceback
from enum import Enum, auto
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

import torch

from tensorcheck.core.trails import Phase, Place, Site
from tensorcheck.frameworks.pytorch import private

_NODES_KEPT = 1 << 18
_SLICES = "CopySlices"
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_RUNNER = os.path.join(_OURS, "jobs", "trace", "")  # The program's stack ends there.
_RUNNING = ("_execute", "trace_script")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD = sysconfig.get_path("stdlib")


class _Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    PLUMBING = auto()


class _Owners(dict[str, _Owner]):
    def __missing__(self, file: str) -> _Owner:
        if file.startswith((private.FOLDER, _OURS, "<frozen", "<string>", "<eval_with_key>")):
            owner = _Owner.PLUMBING
        elif file.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in file:
            owner = _Owner.LIBRARY
        else:
            owner = _Owner.PLUMBING if file.startswith(_STANDARD) else _Owner.USER
        return self.setdefault(file, owner)


class _Forward(NamedTuple):
    op: str = ""
    site: Site = Site()


class Situation(NamedTuple):
    phase: Phase
    op: str
    site: Site


class Sites:
    def __init__(self, module_call: CodeType) -> None:
        self.calls: list[Site] = []  # Of the modules that are running, outermost first.
        self.updates = 0  # How many optimizers are in their step.
        self.next_node = private.next_node_number()
        self._module_call = module_call
        self._owners = _Owners()
        # Rings, by the number of each graph node. Equal entries are one object, so they do not grow.
        self._forwards = [_Forward()] * _NODES_KEPT
        self._slices = [_Forward()] * _NODES_KEPT
        self._interned: dict[tuple[str, Site], _Forward] = {}

    def _walk(self, frame: FrameType | None) -> Site | None:
        """None if it is the autograd engine that calls. A module's call knows the rest of the stack."""
        library, owners = None, self._owners
        module = self.calls[-1].module if self.calls else None
        while frame:
            code = frame.f_code
            owner = owners[code.co_filename]
            if owner is _Owner.USER:
                return Site(Place(code.co_filename, frame.f_lineno), library, module)
            if owner is _Owner.LIBRARY:
                library = library or Place(code.co_filename, frame.f_lineno)
            elif code is self._module_call and self.calls:
                call = self.calls[-1]
                return Site(call.user, library, module) if library else call
            elif code.co_name == private.ENGINE_CALL or (
                code.co_name in _RUNNING and code.co_filename.startswith(_RUNNER)
            ):
                break
            frame = frame.f_back
        return Site(None, library, module) if library else None

    def here(self, depth: int = 1) -> Site:
        return self._walk(sys._getframe(depth)) or self._forward().site

    def of_traceback(self, trace: TracebackType | None) -> Site:
        places = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(trace)]
        return Site(next((place for place in reversed(places) if self._owners[place.file] is _Owner.USER), None))

    def _forward(self) -> _Forward:
        node = private.current_node()
        if node is None or not 0 < self.next_node - (number := private.number_of(node)) <= _NODES_KEPT:
            return _Forward()
        return (self._slices if node.name().endswith(_SLICES) else self._forwards)[number % _NODES_KEPT]

    def note_nodes(self, op: str, upcoming: int) -> None:
        """Autograd has made nodes since the last op, and they are this op's."""
        forward = self._intern(op)
        first = self.next_node if 0 < upcoming - self.next_node < _NODES_KEPT else upcoming - 1
        for number in range(first, upcoming):
            self._forwards[number % _NODES_KEPT] = forward
        self.next_node = upcoming

    def note_write_to_view(self, op: str) -> None:
        """Autograd makes that op's node, a CopySlices, only after it, and nobody can tell whether it will."""
        self._slices[private.next_node_number() % _NODES_KEPT] = self._intern(op)

    def _intern(self, op: str) -> _Forward:
        key = op, self.here(4)
        return self._interned.get(key) or self._interned.setdefault(key, _Forward(*key))

    def situation(self, op: str) -> Situation:
        site, node = self._walk(sys._getframe(1)), private.current_node()
        if node is None:
            is_updating = self.updates and not self.calls and not torch.is_grad_enabled()  # Or it is in a closure.
            return Situation("optimizer" if is_updating else "forward", op, site or Site())
        forward = self._forward()
        if site is None:
            name = node.name().rpartition("::")[2]
            return Situation("backward", f"{forward.op} backward" if name == _SLICES else name, forward.site)
        site = Site(site.user or forward.site.user, site.library, site.module or forward.site.module)
        if _is_recomputing():
            return Situation("forward", op, site)
        return Situation("backward", f"{op} in {node.name().rpartition('::')[2]}", site)


def _is_recomputing() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != private.ENGINE_CALL:
        if frame.f_code.co_filename == private.RECOMPUTING_FILE:
            return True
        frame = frame.f_back
    return False
