"""Finds a run's checkpoints, and puts them in order."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple

from tensorcheck.core import locations, words
from tensorcheck.core.errors import UsageError
from tensorcheck.core.findings import Fate, Item
from tensorcheck.core.locations import Url
from tensorcheck.core.selection import Selection
from tensorcheck.core.tensor import TensorFile
from tensorcheck.features.timeline.step_names import UnclearOrder, is_numbered, parse_names, stem, without_ranks
from tensorcheck.files.formats.discover import Located, SearchResult, discover, inside, natural_key
from tensorcheck.files.storage import folders
from tensorcheck.inspection.inputs import Inputs, open_paths
from tensorcheck.measure import Engine

_LAST = re.compile(r"last|latest|final", re.IGNORECASE)
_FINAL_MODEL = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?")  # As a Trainer saves it at the end.
_RESTART = re.compile(r"(run|restart|resume|job|attempt|seg(ment)?|leg|version)[\W_]?\d+/", re.IGNORECASE)
_STEP_IN_NAME = re.compile(r"(?:checkpoint|ckpt|step|epoch|iter)[a-z]*[\W_]*(\d+)(?!\d*-of-)", re.IGNORECASE)
_DATED_FOLDERS = re.compile(r"(\w+=)?(1[89]|2[01])\d\d/((\w+=)?\d\d?/){1,3}")  # As 2024/01/02/ or year=2024/month=1/.
_CHECKPOINT_FOLDER = re.compile(r"(^|/)\d+/$|(checkpoint|ckpt|step|epoch|iter)[^/]*/$", re.IGNORECASE)


class CheckpointFiles(NamedTuple):
    """The files or folders of one checkpoint, such as model_100.pt and optimizer_100.pt."""

    labels: dict[str, str]  # For each path, its name with * in place of the step, such as model_*.
    step: int | None = None
    time: float | None = None
    is_final: bool = False
    in_memory: TensorFile | None = None

    def open(self, selection: Selection, engine: Engine) -> Inputs:
        return Inputs.of(self.in_memory, selection) if self.in_memory else open_paths(self.paths, selection, engine)

    @property
    def paths(self) -> list[str]:
        return list(self.labels)

    @property
    def name(self) -> str:
        """The path to resume from. For TensorFlow, that is the common prefix of the checkpoint's files."""
        return next((path.removesuffix(".index") for path in self.labels if path.endswith(".index")), self.paths[0])


class RunFiles(NamedTuple):
    checkpoints: Sequence[CheckpointFiles]  # In order.
    inventory: Sequence[Item] = ()  # The files beside the checkpoints that are left out or cannot be read.
    notes: Sequence[str] = ()
    unordered: Sequence[str] = ()  # Tensor files whose names give no place in the run, such as best.pt.


def checkpoints_in_memory(source: Any, *, has_step_axis: bool) -> RunFiles:
    """A list holds one checkpoint for each step, unless the steps lie along an axis of its arrays."""
    from tensorcheck.files.formats import memory

    if has_step_axis or not isinstance(source, list | tuple | Iterator):
        return RunFiles([CheckpointFiles({memory.PATH: ""}, in_memory=memory.read_object(source))])
    files = [memory.read_object(each, path=f"{memory.PATH}[{step}]") for step, each in enumerate(source)]
    if not files:
        raise UsageError("the list holds no checkpoint")
    return RunFiles([CheckpointFiles({file.path: ""}, step, in_memory=file) for step, file in enumerate(files)])


def checkpoints_at(paths: Sequence[str], exclude_files: Sequence[str]) -> RunFiles:
    """Several paths are the checkpoints themselves. One folder stands for the numbered files and folders in it."""
    if absent := [path for path in paths if not (folders.exists(path) or folders.exists(f"{path}.index"))]:
        raise UsageError(f"{absent[0]}: no such file or folder")
    if len(paths) > 1 or paths[0].endswith(".json"):
        return _order_given_paths(list(dict.fromkeys(paths)))
    return _order_folder(paths[0], exclude_files)


def _order_folder(root: str, exclude_files: Sequence[str]) -> RunFiles:
    found = discover([root], exclude_files)
    all_files = _relative_paths(root, found)
    run_folder = _run_folder(all_files)
    run_files = _within(run_folder, all_files)
    entries = {_full_path(root, run_folder + name): name for name in _entries(run_files)}
    if _are_restarts(entries.values(), run_files):
        restarts = [checkpoints_at([path], exclude_files) for path in sorted(entries, key=natural_key)]
        return RunFiles(*(list(chain(*same_field)) for same_field in zip(*restarts, strict=True)))
    numbered = {path: name for path, name in entries.items() if is_numbered(name)}
    if not numbered:
        return _order_given_paths([root])
    if whole_runs := sorted(name for name in numbered.values() if _holds_several_steps(name, run_files)):
        raise UsageError(f"{root} holds whole runs, such as {words.listing(whole_runs, most=3)}. Name one of them")
    try:
        ordered = _order_by_names(numbered)
    except UnclearOrder as why:
        examples = words.listing(sorted(numbered.values(), key=natural_key), most=3)
        raise UsageError(f"the order of {examples} is unclear: {why}. Name the checkpoints in order") from None
    outside_run = {_full_path(root, name) for name in all_files if not name.startswith(run_folder)}
    others = sorted((entries.keys() | outside_run) - numbered.keys(), key=natural_key)
    return _with_other_files([*ordered, *_final_checkpoints(others)], others, found.items)


def _relative_paths(root: str, found: SearchResult) -> list[str]:
    """The paths, relative to a folder, of all its files that may be part of a checkpoint."""
    files = [*found.files, *(repeat for repeat, _ in found.repeats), *(index.located for index in found.indexes)]
    paths = [_relative_path(each) for each in files if each.path != root]
    # A checkpoint folder whose save has only begun holds no tensor file yet, and must not be passed over.
    paths += [each.relative for each in found.others if re.match(r"(checkpoint|step)\D*\d+/", each.relative)]
    if isinstance(root, Url) and paths and any(each.path == root and not each.folder_format for each in found.files):
        raise UsageError(f"{root} is both an object and a prefix. For the checkpoints under it, name {root}/")
    return paths


def _relative_path(located: Located) -> str:
    """On the web, a format that is a whole folder needs a slash at the end, or it would be taken for a file."""
    needs_slash = located.folder_format and locations.is_web(located.path) and not located.path.endswith(".zarr")
    return f"{located.relative}/" if needs_slash else located.relative


def _final_checkpoints(paths: Sequence[str]) -> list[CheckpointFiles]:
    """The unnumbered files that end a run: those named last, latest or final, and then a Trainer's final model."""
    last = [[path] for path in paths if _LAST.search(_base_name(path))]
    final_model = [path for path in paths if _FINAL_MODEL.fullmatch(_base_name(path))]
    return [_without_step(files, is_final=True) for files in (*last, final_model) if files]


def _with_other_files(checkpoints: Sequence[CheckpointFiles], others: Sequence[str], items: Iterable[Item]) -> RunFiles:
    """Accounts for a folder's unnumbered tensor files, and for those of its `items` that no scan will meet."""
    placed = {path for checkpoint in checkpoints for path in checkpoint.paths}
    settings = [path for path in others if _base_name(path) == "training_args"]
    unordered = [path for path in others if path not in placed and path not in settings]
    scanned = tuple(path.rstrip("/") + "/" for path in (*placed, *unordered))
    inventory = [Item(Fate.LEFT_OUT, path, None, "settings") for path in settings] + [
        item
        for item in items
        if item.fate in (Fate.FAILED, Fate.NOT_READ, Fate.UNKNOWN) and not f"{item.file}/".startswith(scanned)
    ]
    note = f"Scanned separately, since their names have no step: {words.listing(unordered)}"
    return RunFiles(checkpoints, inventory, [note] if unordered else [], unordered)


def _base_name(path: str) -> str:
    return stem(os.path.basename(path.rstrip("/")))


def _within(folder: str, files: Sequence[str]) -> list[str]:
    """The files under a folder, relative to that folder."""
    return [name.removeprefix(folder) for name in files if name.startswith(folder)]


def _entries(files: Sequence[str]) -> set[str]:
    """The top-level files and folders, with a slash after a folder. If none is numbered, those further down."""
    dated = {name: found[0] for name in files if (found := _DATED_FOLDERS.match(name))}
    if len(set(dated.values())) > 1:
        return {_entry_in(folder, name) for name, folder in dated.items()} | (set(files) - dated.keys())
    depth, entries = 0, set[str]()
    while not any(map(is_numbered, entries)) and any(name.count("/") >= depth for name in files):
        depth += 1
        entries = {"".join(re.findall(r"[^/]+/?", name)[:depth]) for name in files}
    return entries


def _entry_in(folder: str, name: str) -> str:
    """The folder of a date is one checkpoint, unless its entries are numbered, as by the day or the hour."""
    entry = re.findall(r"[^/]+/?", name.removeprefix(folder))[0]
    return folder + entry if is_numbered(entry) else folder


def _run_folder(files: Sequence[str]) -> str:
    """The subfolder that holds the checkpoints, or "" for the top.

    A single folder with a digit in its name, such as gpt2/ or version_0/, is no checkpoint if it holds some.
    """
    numbered = [name for name in _entries(files) if is_numbered(name)]
    if len(numbered) != 1 or not numbered[0].endswith("/"):
        return ""
    folder, contents = numbered[0], _within(numbered[0], files)
    is_run = _holds_several_steps(folder, files) or not _CHECKPOINT_FOLDER.search(folder)
    return folder + _run_folder(contents) if is_run and any(map(is_numbered, contents)) else ""


def _holds_several_steps(entry: str, files: Sequence[str]) -> bool:
    """Whether an entry is a folder whose files name more than one step."""
    return (
        entry.endswith("/")
        and len({found[1] for found in map(_STEP_IN_NAME.search, _within(entry, files)) if found}) > 1
    )


def _are_restarts(entries: Collection[str], files: Sequence[str]) -> bool:
    """Whether the entries are folders such as run1/ and run2/, each with numbered checkpoints of its own."""
    have_restart_names = bool(entries) and all(map(_RESTART.fullmatch, entries))
    return have_restart_names and all(is_numbered(name.partition("/")[2]) for name in files)


def _full_path(root: str, name: str) -> str:
    """On the web, a folder keeps the slash at its end, since nothing else tells it from a file."""
    return inside(root, name if locations.is_web(root) else name.rstrip("/"))


def _without_step(paths: Iterable[str], *, is_final: bool = False) -> CheckpointFiles:
    return CheckpointFiles({path: _base_name(path) for path in paths}, is_final=is_final)


def _order_by_names(names: Mapping[str, str]) -> list[CheckpointFiles]:
    """Takes the numbered name of each path. Paths whose names have the same step become one checkpoint."""
    paths = sorted(names, key=natural_key)
    checkpoints: dict[tuple[float, ...], CheckpointFiles] = {}
    for path, name in zip(paths, parse_names([names[path] for path in paths]), strict=True):
        checkpoints.setdefault(name.sort_key, CheckpointFiles({}, name.step, name.time)).labels[path] = name.label
    return [checkpoints[sort_key] for sort_key in sorted(checkpoints)]


def _order_given_paths(paths: Sequence[str]) -> RunFiles:
    """Orders paths by their names where it can, since a shell sorts step_10 before step_2.

    The files of different folders are different runs, which stay one after another.
    """
    final = [path for path in paths if not is_numbered(_base_name(path)) and _LAST.search(_base_name(path))]
    folders_by_depth = zip(*(path.rstrip("/").split("/")[:-1] for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, folders_by_depth)))
    runs: dict[str, dict[str, str]] = {}
    for path in (path for path in paths if path not in final):
        name = "/".join(path.rstrip("/").split("/")[common_depth:])
        run_folder = without_ranks(os.path.dirname(name)) if is_numbered(_base_name(path)) else ""
        runs.setdefault(run_folder, {})[path] = name
    try:
        if not all(is_numbered(name) for run in runs.values() for name in run.values()):
            raise UnclearOrder("not all of them are numbered")
        ordered = [checkpoint for run in runs.values() for checkpoint in _order_by_names(run)]
    except UnclearOrder as why:
        note = f"The checkpoints are taken in the order given, since their names leave it unclear: {why}"
        return RunFiles([_without_step([path]) for path in paths], notes=[note] if len(paths) > 1 else [])
    return RunFiles([*ordered, *(_without_step([path], is_final=len(paths) > 1) for path in final)])
