"""Opens the paths or objects that the user named, and keeps track of every file and tensor found there."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorcheck.core import locations, words
from tensorcheck.core.errors import ReadError, UnknownFormat, cause_of, why_unreadable
from tensorcheck.core.findings import Fate, Finding, Item, failed, having
from tensorcheck.core.locations import Url
from tensorcheck.core.selection import Selected, Selection, matches
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile
from tensorcheck.core.threads import REMOTE_THREADS, map_on_threads
from tensorcheck.files import encodings
from tensorcheck.files.formats import Format, file_format
from tensorcheck.files.formats.common import rules
from tensorcheck.files.formats.discover import Located, Search, SearchResult
from tensorcheck.files.formats.signatures import FileHead
from tensorcheck.files.storage import Region, open_store, opened
from tensorcheck.measure import Engine

_CONFIGS = ("config.json", "adapter_config.json")
_TABLE_FORMATS = ("parquet", "arrow")
_PART_OF_ANOTHER_FILE = "a part of another file"


class Inputs(NamedTuple):
    """The open tensor files of a command, and the user's choice of tensors in them."""

    files: Mapping[TensorFile, Located]
    selection: Selection
    found: SearchResult
    configs: Mapping[TensorFile, Located] = {}  # The models' config.json files, in the folders that were named.

    @staticmethod
    def of(file: TensorFile, selection: Selection = Selection()) -> "Inputs":  # noqa: B008
        """The inputs for values in memory, which were described as one file."""
        encodings.apply_conventions(file, as_stored=selection.read.as_stored)
        return Inputs({file: Located(file.path, "")}, selection, SearchResult())

    def without(self, reasons: Mapping[TensorFile, str]) -> "Inputs":
        """A copy in which these files are set aside unread, each for the given reason."""
        found = replace(self.found, others=list(self.found.others), items=list(self.found.items))
        for file, why in reasons.items():
            is_selected = file.problems or any(self.selection.within(file))
            found.set_aside(self.files[file], Fate.NOT_READ if is_selected else Fate.LEFT_OUT, why)
        return self._replace(
            files={file: each for file, each in self.files.items() if file not in reasons}, found=found
        )

    def selected(self) -> list[Selected]:
        return [each for file in self.files for each in self.selection.within(file)]

    @property
    def names(self) -> list[str]:
        return [tensor.name for file in self.files for tensor in file.tensors]

    @property
    def all_names(self) -> list[str]:
        """Every name by which a glob can find a tensor, aliases included."""
        return [name for file in self.files for tensor in file.tensors for name in (tensor.name, *tensor.aliases)]

    @property
    def findings(self) -> list[Finding]:
        """What the readers found in the headers, about whole files or about selected tensors."""
        found = []
        for file in (file for file in (*self.files, *self.configs) if file.findings):
            is_selected = {tensor.name: self.selection.takes(tensor) for tensor in file.tensors}
            found += [
                finding
                for finding in file.findings
                if finding.tensor is None or is_selected.get(finding.tensor, self.selection.selects(finding.tensor))
            ]
        return found

    @property
    def empty_files(self) -> list[str]:
        return [f"{file.path} holds no tensors" for file in self.files if not file.tensors and not file.problems]

    @property
    def notes(self) -> list[str]:
        notes = [*self.found.notes, *(note for file in self.files for note in file.notes), *self.empty_files]
        if numbers := list(dict.fromkeys(name for file in self.files for name in file.tolerated_numbers)):
            notes.append(f"Inf or NaN in Python numbers, such as a best loss or a setting: {words.listing(numbers)}")
        return notes

    def others(self) -> Iterator[Item]:
        """The inventory of all that is not a tensor. An unreadable member is no error if the user left it out."""
        yield from self.found.items
        for file in self.files:
            if not file.tensors and not file.others:
                yield Item(Fate.NO_NUMBERS, file.path, None)
            for item in file.others:
                reached = item.tensor is None or self.selection.may_reach(item.tensor)
                yield item if reached else item._replace(fate=Fate.LEFT_OUT)

    def inventory(
        self, checked: Collection[Selected], failures: Mapping[Tensor, str], why_skipped: str = ""
    ) -> list[Item]:
        """The fate of every file, member and tensor.

        A selected tensor that is in neither `checked` nor `failures` fails, so that a bug cannot drop one silently.
        A job that stopped early on purpose says so in `why_skipped`.
        """
        done = {tensor for each in checked for tensor in each.names}
        items = list(self.others())
        for file in self.files:
            for tensor in file.tensors:
                if tensor in failures:
                    items.append(failed(file.path, tensor.name, failures[tensor]))
                elif tensor in done:
                    items.append(Item(Fate.CHECKED, file.path, tensor.name))
                elif not self.selection.takes(tensor):
                    items.append(Item(Fate.LEFT_OUT, file.path, tensor.name, "not selected"))
                elif why_skipped:
                    items.append(Item(Fate.LEFT_OUT, file.path, tensor.name, why_skipped))
                else:
                    items.append(failed(file.path, tensor.name, "it was not read"))
        return items

    def selection_errors(self, selected: Collection[Selected]) -> list[Item]:
        """Errors for a selection that matches nothing. There are none if an unreadable file may be the cause."""
        if self.selection.staged or having(Fate.FAILED, self.others()):
            return []
        if self.selection.include and (unmatched := unmatched_includes(self.selection, self.all_names)):
            return unmatched
        if selected:
            return []
        cause = "every tensor is excluded" if self.names else "there are no tensors of numbers"
        only = next(iter(self.files)).path if len(self.files) == 1 else None
        return [failed(only, None, f"nothing to check: {cause}")]

    def changed_or_corrupt(self, engine: Engine, inventory: Sequence[Item] = ()) -> list[Item]:
        """Errors for the files that changed while they were read, or have a wrong checksum.

        Call it after the last read. Files that have failed in `inventory` are not checked again.
        """
        already_failed = {item.file for item in having(Fate.FAILED, inventory)}
        files = [file for file in self.files if file.path not in already_failed]
        changes = map_on_threads(_error_if_changed, files, REMOTE_THREADS if engine.remote else 1)
        if changed := [item for item in changes if item]:
            return changed
        members = [(file, name, checksum) for file in files for name, checksum in file.checksums.items()]
        damaged = engine.verify([checksum for _, _, checksum in members])
        return [failed(file.path, name, damaged[each].message) for file, name, each in members if each in damaged]


def paths_in(source: Any) -> list[str] | None:
    """The paths, if `source` is a path or a list of paths. Otherwise None."""
    several = source if isinstance(source, list | tuple) and source else [source]
    return list(map(os.fspath, several)) if all(isinstance(each, str | os.PathLike) for each in several) else None


def open_source(source: Any, selection: Selection, engine: Engine) -> Inputs:
    """Opens paths, or an array, a model or any nesting of containers."""
    if paths := paths_in(source):
        return open_paths(paths, selection, engine)
    from tensorcheck.files.formats.memory import read_object

    return Inputs.of(read_object(source), selection)


def open_paths(paths: Sequence[str], selection: Selection, engine: Engine) -> Inputs:
    """Finds the tensor files at these paths, reads their headers, and sets up the decoding of quantized ones."""

    def open_one(located: Located) -> TensorFile:
        return open_file(located.path, selection.read, located.folder_format, is_explicit=located.is_explicit)

    search, files, opened_count = Search(selection.exclude_files), {}, 0
    if selection.staged:
        search.add_staged(paths)
    else:
        search.add_paths(paths)
    found = search.found
    engine.remote |= any(isinstance(located.path, Url) for located in found.files)
    while pending := found.files[opened_count:]:  # A file may name further files that belong to it.
        opened_count = len(found.files)
        new_files = list(map_on_threads(open_one, pending, REMOTE_THREADS if engine.remote else 1))
        for located, file in zip(pending, new_files, strict=True):
            for name in file.siblings:
                search.add_file(located.beside(name))
            not_read = [item for item in having(Fate.NOT_READ, file.others) if item.tensor is None]
            if not_read and not file.tensors:
                found.set_aside(located, Fate.NOT_READ, not_read[0].message)
            elif file.siblings and not (file.tensors or file.others):
                found.set_aside(located, Fate.LEFT_OUT, _PART_OF_ANOTHER_FILE)
            elif _holds_nothing_to_check(file, located):
                found.set_aside(located, Fate.NO_NUMBERS)
            else:
                files[file] = located
    search.finish()
    _excuse_parts_of_other_files(files, found)
    _excuse_empty_partitions(files)
    _check_shards_against_indexes(files, found)
    for model in _grouped_by_model(files, found):
        encodings.decode(model, as_stored=selection.read.as_stored)
    return Inputs(files, selection, found, _configs_among(found, selection))


def _holds_nothing_to_check(file: TensorFile, located: Located) -> bool:
    if file.is_picture:
        return not located.is_explicit
    return located.is_known_by_content_only and not (file.tensors or file.findings or file.others)


def _configs_among(found: SearchResult, selection: Selection) -> dict[TensorFile, Located]:
    left_out = {item.file for item in having(Fate.LEFT_OUT, found.items)}
    named = [each for each in found.others if os.path.basename(each.relative) in _CONFIGS and each.path not in left_out]
    if not named:
        return {}
    from tensorcheck.files.formats.configs import read_config

    return {read_config(each.path, selection.read): each for each in named}


def _excuse_parts_of_other_files(files: dict[TensorFile, Located], found: SearchResult) -> None:
    """Leaves out the files that looked unknown or broken on their own, but were read as a part of another file."""
    if not (parts := {locations.identity(part.path) for file in files for part in file.parts}):
        return
    for position, item in enumerate(found.items):
        if item.fate in (Fate.UNKNOWN, Fate.NOT_READ, Fate.FAILED) and locations.identity(item.file or "") in parts:
            found.items[position] = item._replace(fate=Fate.LEFT_OUT, message=_PART_OF_ANOTHER_FILE)
    for file in [file for file in files if not (file.tensors or file.parts)]:
        if locations.identity(file.path) in parts:
            found.set_aside(files.pop(file), Fate.LEFT_OUT, _PART_OF_ANOTHER_FILE)


def _excuse_empty_partitions(files: Collection[TensorFile]) -> None:
    """Spark and Dask write a file for each partition, even for one that a filter has emptied."""
    parts = [file for file in files if file.format in _TABLE_FORMATS and os.path.basename(file.path).startswith("part")]
    if any(tensor.size for file in parts for tensor in file.tensors):
        for file in parts:
            file.findings[:] = [each for each in file.findings if each.rule is not rules.NO_DATA]


def _grouped_by_model(files: Collection[TensorFile], found: SearchResult) -> Iterable[list[TensorFile]]:
    """Groups the shards of each model, which are decoded together. Any other file is a group of its own."""
    if len(files) < 2:
        return [list(files)]
    from tensorcheck.files.formats import shards

    indexes = {os.path.normpath(path): index.located.path for index in found.indexes for path in index.shards}
    models: dict[str, list[TensorFile]] = {}
    for file in files:
        models.setdefault(indexes.get(os.path.normpath(file.path)) or shards.series_of(file.path), []).append(file)
    return models.values()


def _check_shards_against_indexes(files: Iterable[TensorFile], found: SearchResult) -> None:
    """Fails each tensor that an index lists and that its shard does not hold."""
    by_path = {os.path.normpath(file.path): file for file in files}
    for index in found.indexes:
        for path, listed in index.shards.items():
            if (file := by_path.get(os.path.normpath(path))) and not file.problems:
                held = {tensor.name for tensor in file.tensors} | {item.tensor for item in file.others}
                for name in (name for name in listed if name not in held):
                    file.fail(name, f"{index.located.path} lists it, but this shard does not hold it")


def unmatched_includes(selection: Selection, names: Sequence[str]) -> list[Item]:
    return [
        failed(None, None, f"--include '{pattern}' matches no tensor{words.suggestion(pattern, names)}")
        for pattern in selection.include
        if not any(matches(name, pattern) for name in names)
    ]


def unselected_note(names: Collection[str], selected: int) -> list[str]:
    left_out = len(names) - selected
    return [f"{words.count(left_out, 'tensor')} not selected by --include and --exclude"] if left_out else []


def _error_if_changed(file: TensorFile) -> Item | None:
    for part in filter(None, (file.store, *file.parts)):
        try:
            part.check_unchanged()
        except (ReadError, OSError) as error:
            place = "" if part is file.store or part.path == file.path else f"{part.path}: "
            return failed(file.path, None, place + cause_of(error))
    return None


def open_file(
    path: str, options: ReadOptions, folder_format: Format | None = None, *, is_explicit: bool = True
) -> TensorFile:
    """Reads a file's header. An error is recorded in its `problems` and not raised, so that other files go on."""
    file = TensorFile(path, "unknown")
    try:
        if folder_format:
            file.format = folder_format.name
            if folder_format.owns_subfolders:
                opened.note(path)
            folder_format.load_reader().read_folder(file, options)
            return file
        file.store = store = open_store(path)
        if (format := file_format(sample := FileHead.of(store))) is None:
            from tensorcheck.files.formats.common import contents

            raise contents.unreadable_file_error(path, sample.head)
        file.format = format.name
        format.load_reader().read(file, Region.of(store), options)
        store.forget()
    except Exception as error:
        file.tensors.clear()
        if isinstance(error, UnknownFormat) and not is_explicit:
            file.not_read(None, str(error))
        else:
            file.fail(None, why_unreadable(error))
    _report_if_empty(file, is_explicit=is_explicit)
    return file


def _report_if_empty(file: TensorFile, *, is_explicit: bool) -> None:
    """Reports a file that should hold values and has none. If the user named it, `selection_errors` does that."""
    data = [tensor for tensor in file.tensors if tensor.role != "coordinate"] or file.tensors
    if data and not any(tensor.size for tensor in data):
        cause = "which happens when a model sharded over ranks is saved without gathering it"
        is_table = file.format in _TABLE_FORMATS
        file.report(rules.NO_DATA, None, "the table has no rows" if is_table else f"all its tensors are empty, {cause}")
    elif not (is_explicit or file.tensors or file.others) and file.format in ("safetensors", "npz", "hdf5"):
        file.report(rules.NO_DATA, None, "the file holds nothing, though its format is made for tensors")
