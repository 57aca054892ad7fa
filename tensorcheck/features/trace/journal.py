"""What each process of a traced program has found. It writes that down as it goes, so that no ending can lose it."""

import os
import pickle
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorcheck.features.trace.results import Range
from tensorcheck.features.trace.rules import Overflowing
from tensorcheck.tracing.events import Found, NoGradient, Replayed, Stalled, Traced, Unseen
from tensorcheck.tracing.functions import Test

_SUFFIX = ".journal"
UNTRACED = "untraced"  # The name of a file that a Python leaves which could not load the tracer, and used NumPy.


@dataclass
class Journal:
    process: int
    is_main: bool  # Whether it is the process that the user started.
    rank: int | None = None
    session: int = 0  # The operating system's.
    origins: Sequence[Traced] = ()
    doubts: Mapping[tuple[Hashable, Test], Traced] = field(default_factory=dict)
    tested: set[tuple[Hashable, Test]] = field(default_factory=set)
    handed_over: Sequence[Found] = ()
    unseen: set[Unseen] = field(default_factory=set)
    ops: int = 0
    steps: int = 0
    skips: int = 0
    ranges: Sequence[Range] = ()
    overflowing: Sequence[Overflowing] = ()
    written: Sequence[str] = ()
    errors: Sequence[str] = ()
    ending: str = ""  # How the program broke off, unless a NaN or Inf explains that.
    was_explained: bool = False  # Whether an origin or an error tells of the exception that ended it.
    idle: Sequence[Stalled | NoGradient] = ()
    replayed: Replayed | None = None
    is_capturing: bool = False  # Whether it has begun to write tensors for --capture, and has not finished.
    has_ended: bool = False
    was_stopped: bool = False  # By us, at a harm.
    was_interrupted: bool = False


class Journals:
    """A private folder that all processes of the program share."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._read: dict[str, tuple[int, Journal]] = {}

    def save(self, name: str, content: Any) -> None:
        """The folder is gone if a process outlives the trace."""
        with suppress(OSError):
            partial = self.folder / f"{name}.partial"
            partial.write_bytes(pickle.dumps(content))
            os.replace(partial, self.folder / name)

    def load(self, name: str) -> Any:
        return pickle.loads((self.folder / name).read_bytes())

    def write(self, name: str, journal: Journal) -> None:
        self.save(name + _SUFFIX, journal)

    def read(self, but: str = "") -> list[Journal]:
        """In the order in which their processes began. `but` names the reader's own."""
        with suppress(OSError):
            for entry in os.scandir(self.folder):
                if entry.name.endswith(_SUFFIX) and entry.name != but + _SUFFIX:
                    version = entry.stat().st_ino ^ entry.stat().st_mtime_ns
                    if self._read.get(entry.name, (None,))[0] != version:
                        self._read[entry.name] = version, self.load(entry.name)
        journals = [journal for _, (_, journal) in sorted(self._read.items())]
        return journals + [Journal(0, False, unseen={Unseen.PROCESS})] * (self.folder / UNTRACED).exists()
