"""Gives a backward op the line and the module of its forward op, by the numbers of autograd's nodes."""

import sys
from collections import deque
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from tensorcheck.tracing.events import Site
from tensorcheck.tracing.pytorch import private
from tensorcheck.tracing.sites import Sites, Situation

_NODES_KEPT = 1 << 18
GRAPHS_KEPT = 16  # Those of the latest threads that have built one.
_SLICES = "CopySlices"


class _Forward(NamedTuple):
    op: str = ""
    site: Site = Site()

    @property
    def written(self) -> Site:
        """The site, with the name of what the user wrote there, which its backward ops do not tell."""
        return self.site._replace(called=self.site.called or self.op)


class _Nodes:
    """The forward ops of one thread, in rings by the number of each graph node. Each thread counts its own nodes."""

    def __init__(self) -> None:
        self.stop = 0  # The number after the last.
        self.forwards = [_Forward()] * _NODES_KEPT  # Equal entries are one object, so the rings do not grow.
        self.slices = self.forwards.copy()

    def forward_of(self, node: Any) -> _Forward | None:
        number = private.number_of(node)
        if node.name().endswith(_SLICES):
            return self.slices[number % _NODES_KEPT]
        return self.forwards[number % _NODES_KEPT] if 0 < self.stop - number <= _NODES_KEPT else None


class GraphSites(Sites):
    def __init__(self, module_call: CodeType, graphs: deque[_Nodes]) -> None:
        """All threads share `graphs`, since a device's thread runs the backward pass of another's graph."""
        super().__init__(private.FOLDER, module_call, private.ENGINE_CALL)
        self.next_node = private.next_node_number()
        self._graphs = graphs
        self._interned: dict[tuple[str, Site], _Forward] = {}
        self._own: _Nodes | None = None

    def here(self, depth: int = 1) -> Site:
        return self._walk(sys._getframe(depth)) or self._forward().site

    def _forward(self) -> _Forward:
        if (node := private.current_node()) is None:
            return _Forward()
        graphs = [*filter(None, [self._own]), *reversed(self._graphs)]
        found = [forward for graph in graphs if (forward := graph.forward_of(node)) and forward.op]
        name = node.name().rpartition("::")[2].lower()
        alike = (each for each in found if name.startswith(each.op.replace("_", "")))
        return next(alike, found[0]) if found else _Forward()

    def _nodes(self) -> _Nodes:
        if self._own is None:
            self._own = _Nodes()
            self._graphs.append(self._own)
        return self._own

    def note_nodes(self, op: str, upcoming: int) -> None:
        """Autograd has made nodes since the last op, and they are this op's."""
        forward, nodes = self._intern(op), self._nodes()
        first = self.next_node if 0 < upcoming - self.next_node < _NODES_KEPT else upcoming - 1
        for number in range(first, upcoming):
            nodes.forwards[number % _NODES_KEPT] = forward
        self.next_node = nodes.stop = upcoming

    def note_write_to_view(self, op: str) -> None:
        """Autograd makes that op's node, a CopySlices, only after it, and nobody can tell whether it will."""
        self._nodes().slices[private.next_node_number() % _NODES_KEPT] = self._intern(op)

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
            return Situation("backward", f"{forward.op} backward" if name == _SLICES else name, forward.written)
        site = Site(
            site.user or forward.site.user, site.library, site.module or forward.site.module, forward.site.called
        )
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
