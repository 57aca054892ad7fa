"""Decides what is written where, and has it all appear at once or not at all."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorcheck.core import words
from tensorcheck.core.errors import UsageError, WriteError, cause_of
from tensorcheck.core.locations import Url
from tensorcheck.core.report import Finding, Report
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.formats import companions, table
from tensorcheck.formats.common.sinks import Sink
from tensorcheck.formats.common.writer import Edit, Target, Writer
from tensorcheck.formats.discover import discover
from tensorcheck.jobs.inputs import Opened
from tensorcheck.jobs.pipeline.flow import Flow
from tensorcheck.jobs.pipeline.run import Stopped
from tensorcheck.storage.staging import Staging


class Destination(NamedTuple):
    out: str | None = None
    in_place: bool = False
    force: bool = False

    @property
    def writes(self) -> bool:
        return self.in_place or self.out is not None


class Outputs:
    def __init__(self, destination: Destination, paths: Sequence[str], opened: Opened, report: Report) -> None:
        """Refuses a bad destination at once, before any data is read."""
        self.destination, self.inputs, self.files, self.report = destination, opened.inputs, opened.files, report
        self.folder: str | None = None
        self.places: dict[str, str] = {}  # From each input's path to its output's.
        self.writers: dict[TensorFile, Writer] = {}
        self.edits: dict[TensorFile, dict[Tensor, Edit]] = {}
        self._staging = Staging()
        inputs = self.inputs
        located = [*inputs.files, *(index.located for index in inputs.indexes), *inputs.others, *dict(inputs.repeats)]
        if destination.in_place:
            self.places = {each.path: each.path for each in located}
            for each in inputs.files:
                _refuse_link(*each)
        elif destination.out is not None:
            self._place(destination.out, paths, dict(located))

    def _place(self, out: str, paths: Sequence[str], relative: dict[str, str]) -> None:
        if "://" in out:
            raise UsageError("remote files are only read: write to a local path, and upload that")
        if not out:
            raise UsageError("-o needs a path")
        named_like_a_file = out.lower().endswith(table.EXTENSIONS) and not os.path.isdir(out)
        one_file = list(paths) == [self.files[0].path]
        if len(self.files) == 1 and (
            named_like_a_file or (one_file and not out.endswith("/") and not os.path.isdir(out))
        ):
            self.places = {self.files[0].path: out}
        elif named_like_a_file:
            raise UsageError(f"there are {len(self.files)} inputs, so -o must name a folder, not {out}")
        else:
            self.folder = out
            self.places = {path: os.path.join(out, name) for path, name in relative.items()}
        if os.path.lexists(out.rstrip("/") or "/") and not self.destination.force:
            raise UsageError(f"{out} exists. Pass --force to replace it")
        if self.folder and os.path.exists(out.rstrip("/")) and not os.path.isdir(out):
            raise UsageError(f"{out} is a file, but there are several outputs: name a folder")
        sources = {os.path.realpath(path) for path in relative} | {_link_itself(path) for path in relative}
        taken: dict[str, str] = {}
        for path, place in self.places.items():
            if _link_itself(place) in sources:
                raise UsageError(f"{place} is one of the inputs. Pass --in-place to change the inputs")
            if os.path.exists(place) and not os.path.isfile(place):
                raise UsageError(f"{place} is not a regular file")
            if taken.setdefault(os.path.normpath(place), path) != path:
                raise UsageError(f"{path} and {taken[os.path.normpath(place)]} would both be written to {place}")

    def prepare(self, flows: Mapping[TensorFile, Sequence[Flow]]) -> None:
        """Has each writer say what it cannot do. A dry run does so too."""
        for file in self.files:
            edits = {f.tensor: Edit(f.dtype, f.missing, f.positional, f.recipe) for f in flows[file] if f.changes}
            self.edits[file], place = edits, self.places.get(file.path, file.path)
            try:
                format = table.output_format(file, place)
                if not self.destination.writes and not format.writable:
                    self.report.notes.append(
                        f"{file.path} can be written only as another format, as with -o x.safetensors"
                    )
                    continue
                if edits or format.name != file.format or (self.destination.out and not (self.folder and file.store)):
                    target = Target(
                        place,
                        fresh=format.name != file.format,
                        with_folder=self.folder is not None,
                        loses=table.FORMATS[file.format].lost_in_conversion,
                    )
                    self.writers[file] = writer = table.writer_of(format)(file, edits, target)
                    self.report.findings += writer.warnings
                    self.report.notes += writer.notes
            except WriteError as error:
                file.fail(None, str(error))
                self.report.errors.append(file.problems[-1])
        if self.report.errors:
            raise Stopped
        if self.folder and os.path.isdir(self.folder):
            replaced = set(map(os.path.normpath, self.places.values()))
            stale = [name for path, name in discover([self.folder]).files if os.path.normpath(path) not in replaced]
            if stale:
                message = f"it also holds {words.listing(stale)}, which a loader may take instead. They are not deleted"
                self.report.findings.append(Finding("leftover", "warning", self.folder, None, message))

    @contextmanager
    def staging(self) -> Iterator[None]:
        try:
            if self.folder:
                self._staging.claim_folder(self.folder)
            yield
        except OSError as error:
            raise WriteError(f"cannot write {self.destination.out or 'in place'}: {cause_of(error)}") from error
        finally:
            self._staging.discard()

    @contextmanager
    def sinks(self, file: TensorFile) -> Iterator[Mapping[Tensor, Sink]]:
        if not self.destination.writes or file not in self.writers:
            yield {}
            return
        path = self._staging.new_file(self.places[file.path])
        if not self.edits[file] and not self.writers[file].target.fresh:
            companions.copy(file.path, path)
            yield {}
            return
        with self.writers[file].writing(path) as sinks:
            yield sinks

    def commit(self) -> None:
        if not self.destination.writes:
            return
        if self.folder or self.destination.in_place:
            self._stage_companions()
        self.report.body["written"] = self._staging.commit()

    def _stage_companions(self) -> None:
        """Indexes and configurations follow the new types, and a folder's other files come along."""
        rewritten = companions.rewritten(self.inputs, self.edits)
        for path, place in self.places.items():
            if path in rewritten:
                with open(self._staging.new_file(place), "wb") as file:
                    file.write(rewritten[path])
                self.report.notes.append(f"Updated {place} to match the new types")
        if self.folder:
            done = {
                *rewritten,
                *(file.path for file in self.writers),
                *(second.path for second, _ in self.inputs.repeats),
            }
            for path, place in self.places.items():
                if path not in done and (isinstance(path, Url) or os.path.isfile(path)):
                    companions.copy(path, self._staging.new_file(place))
            for second, first in self.inputs.repeats:
                companions.copy(
                    self._staging.staged[self.places[first.path]], self._staging.new_file(self.places[second.path])
                )


def _link_itself(path: str) -> str:
    """The entry that a rename would replace: its folder is resolved, but not its last part."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _refuse_link(path: str, relative: str) -> None:
    if isinstance(path, Url):
        raise UsageError(f"{path} is remote, and remote files are only read. Write a local copy with -o")
    for _ in relative.split(os.sep):
        if os.path.islink(path):
            raise UsageError(f"{path} is a symbolic link, which may lead into a shared cache. Write a copy with -o")
        path = os.path.dirname(path)
