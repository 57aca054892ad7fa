"""Opens what the user named, and selects the tensors to work on."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorcheck.core import globs, words
from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.locations import Url
from tensorcheck.core.report import Problem, Report
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.formats.discover import Inputs, discover
from tensorcheck.formats.table import open_file
from tensorcheck.measure.engine import REMOTE_THREADS, Engine, map_on_threads


class Selection(NamedTuple):
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    exclude_files: Sequence[str] = ()
    read: ReadOptions = ReadOptions()

    def selects(self, name: str) -> bool:
        wanted = not self.include or globs.matches_any(name, self.include)
        return wanted and not (self.exclude and globs.matches_any(name, self.exclude))

    def may_reach(self, name: str) -> bool:
        """Whether an unreadable member, which may be a whole group, could hold a selected tensor."""
        prefixes = (re.split(r"[*?[]", pattern)[0] for pattern in self.include)
        beneath = any(prefix.startswith((f"{name}/", f"{name}.")) or name.startswith(prefix) for prefix in prefixes)
        return self.selects(name) or (beneath and not globs.matches_any(name, self.exclude))


@dataclass(slots=True, eq=False)
class Selected:
    """One stored tensor, with each of its selected names."""

    file: TensorFile
    tensor: Tensor
    names: list[Tensor]  # `tensor` is the first.
    opted_in: bool  # Named exactly, or the only tensor of its file.

    @property
    def is_clipped(self) -> bool:
        """Whether a clip would change it, so that it is part of the global norm."""
        tensor = self.tensor
        return tensor.dtype.inexact and (tensor.role == "data" or (self.opted_in and tensor.role != "index"))

    def problem(self, message: str) -> Problem:
        return Problem(self.file.path, self.tensor.name, message)


class Opened(NamedTuple):
    inputs: Inputs
    files: list[TensorFile]


def open_paths(paths: Sequence[str], selection: Selection, engine: Engine, report: Report) -> Opened:
    inputs = discover(paths, selection.exclude_files)
    report.errors += inputs.problems
    report.notes += inputs.notes
    engine.remote |= any(isinstance(located.path, Url) for located in inputs.files)
    names = [located.path for located in inputs.files]
    files = list(
        map_on_threads(
            lambda path: open_file(path, selection.read, inputs.whole_folders.get(path)),
            names,
            REMOTE_THREADS if engine.remote else 1,
        )
    )
    by_path = {os.path.normpath(file.path): file for file in files}
    for index in inputs.indexes:
        for path, listed in index.shards.items():
            if (file := by_path.get(os.path.normpath(path))) and not file.problems:
                held = {member.name for member in (*file.tensors, *file.skipped)}  # type: ignore[attr-defined]
                for name in listed:
                    if name not in held:
                        file.fail(name, f"{index.located.path} lists it, but this shard does not hold it")
    return Opened(inputs, files)


def select(files: Sequence[TensorFile], selection: Selection, report: Report) -> list[Selected]:
    """Also reports what cannot be read, and that there is nothing to check."""
    selected = [each for file in files for each in _select_in(file, selection)]
    report_unreadable(files, selection, report)
    names = [tensor.name for file in files for tensor in file.tensors]
    report_selection(names, len(names) - sum(len(each.names) for each in selected), selection, report)
    if not selected and not report.errors:
        cause = "every tensor is excluded" if names else "there are no tensors of numbers"
        report.errors.append(Problem(files[0].path if len(files) == 1 else None, None, f"nothing to check: {cause}"))
    return selected


def report_selection(names: Sequence[str], left_out: int, selection: Selection, report: Report) -> None:
    """An --include that matches none of the names is an error, and what was left out is counted."""
    for pattern in selection.include:
        if not report.errors and not any(globs.matches(name, pattern) for name in names):
            message = f"--include '{pattern}' matches no tensor{words.suggestion(pattern, names[:5000])}"
            report.errors.append(Problem(None, None, message))
    if left_out:
        report.notes.append(f"{words.count(left_out, 'tensor')} not selected by --include and --exclude")


def report_unreadable(files: Sequence[TensorFile], selection: Selection, report: Report) -> None:
    for file in files:
        report.errors += [p for p in file.problems if p.tensor is None or selection.may_reach(p.tensor)]
        report.findings += [w for w in file.findings if w.tensor is None or selection.selects(w.tensor)]
        if not file.tensors and not file.problems:
            report.notes.append(f"{file.path} holds no tensors")


def _select_in(file: TensorFile, selection: Selection) -> Iterator[Selected]:
    groups: dict[object, list[Tensor]] = {}
    for tensor in file.tensors:
        groups.setdefault(tensor.tie or tensor, []).append(tensor)
    filtered, only = selection.include or selection.exclude, len(groups) == 1
    for names in groups.values():
        if filtered and not (names := [tensor for tensor in names if selection.selects(tensor.name)]):
            continue
        yield Selected(
            file, names[0], names, only or bool(filtered and any(t.name in selection.include for t in names))
        )


def check_unchanged(files: Sequence[TensorFile], report: Report) -> None:
    def problem(file: TensorFile) -> Problem | None:
        try:
            for store in [file.store] if file.store else file.parts:
                store.check_unchanged()
        except (ReadError, OSError) as error:
            return Problem(file.path, None, cause_of(error))
        return None

    failed = {problem.file for problem in report.errors}
    threads = REMOTE_THREADS if any(isinstance(file.path, Url) for file in files) else 1
    report.errors += filter(None, map_on_threads(problem, (file for file in files if file.path not in failed), threads))
