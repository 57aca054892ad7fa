"""The table of tensors and their statistics."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorcheck.core import words
from tensorcheck.core.findings import Finding
from tensorcheck.report.entries import FileEntry, TensorEntry, Totals
from tensorcheck.report.page import Column, Line, Page, Span, Table, ViewOptions, dim, first, line, more


class TensorRow(NamedTuple):
    title: str
    entry: TensorEntry


def _descending(field: str) -> Callable[[TensorEntry], Any]:
    return lambda entry: -(getattr(entry, field) or 0)


_LARGEST_FIRST = ("absmax", "l2", "std", "mean", "max", "elements", "nan", "zeros", "subnormal")
SORT_KEYS: dict[str, Callable[[TensorEntry], Any]] = {
    **{field: _descending(field) for field in _LARGEST_FIRST},
    "min": lambda entry: entry.min or 0,
    "name": lambda entry: entry.name,
    "file": lambda entry: 0,
}

_ROLE_ORDER = ("data", "gradient", "optimizer", "encoding", "coordinate", "constant", "date", "index", "counter")
_STATISTIC_COLUMNS = {"min": 0, "max": 0, "mean": 4, "std": 4, "absmax": 5, "l2": 2}  # Each with its `Column.spare`.


def _sort_key(count: int, options: ViewOptions) -> str:
    """The key of --sort. Without it: file order if all tensors fit, and else the largest first, as they overflow."""
    return options.sort or ("absmax" if 0 < options.top < count else "file")


def worst_first(files: Sequence[FileEntry], findings: Sequence[Finding], options: ViewOptions) -> list[TensorRow]:
    """The rows to show: tensors that fail, then those with a warning, and then the rest. Data precedes other roles."""
    rank = {(each.file, each.tensor): 1 for each in findings}
    rank |= {(each.file, each.tensor): 0 for each in findings if each.severity == "error"}
    listed = [(file.path, entry) for file in files for entry in file.tensors]
    key = SORT_KEYS[_sort_key(len(listed), options)]
    listed.sort(key=lambda item: key(item[1]))
    if not options.sort and any(entry.role != "data" for _, entry in listed):
        listed.sort(key=lambda item: _ROLE_ORDER.index(item[1].role))
    if rank:
        listed.sort(key=lambda item: rank.get((item[0], item[1].name), 2))
    prefixes = file_prefixes({file.path for file in files if file.tensors})
    return [TensorRow(prefixes[path] + entry.name, entry) for path, entry in first(listed, options)]


def short_paths(paths: Collection[str]) -> dict[str, str]:
    """Each path without the folder that all share."""
    shared = os.path.commonprefix(list(paths)).rpartition("/")[0]  # noqa: RUF071  (commonpath refuses URLs among paths)
    return {path: path[len(shared) :].lstrip("/") for path in paths}


def file_prefixes(paths: Collection[str]) -> dict[str, str]:
    """The prefix for the tensor names of each file: its short path, or nothing if there is only one file."""
    return {path: f"{short}: " if len(paths) > 1 else "" for path, short in short_paths(paths).items()}


def count_cell(count: int, style: str = "bold red") -> Span:
    return Span(f"{count:,}", style if count else "dim")


def _statistic(entry: TensorEntry, field: str) -> str:
    """A cell's text. A tensor with no finite value gets a dash, since its norm of 0 would look like a measurement."""
    if entry.dates:
        return dict(zip(("min", "max"), entry.dates, strict=True)).get(field, "-")
    return words.number(None if entry.absmax is None else getattr(entry, field))


def table(rows: Sequence[TensorRow], files: Sequence[FileEntry], options: ViewOptions) -> Page:
    """The table of these rows, and a line that counts the other tensors of `files`."""
    if not rows:
        return []
    entries = [entry for _, entry in rows]
    columns = {
        Column("tensor", left=True): [Span(title) for title, _ in rows],
        Column("dtype", left=True, drop_order=1): [Span(entry.stored_as or entry.dtype) for entry in entries],
        Column("shape", left=True, drop_order=3): [Span(words.shape(entry.shape)) for entry in entries],
        **dict(_optional_columns(entries, options)),
    }
    for field, drop_order in _STATISTIC_COLUMNS.items():
        column = Column(field, drop_order=0 if field == options.sort else drop_order)
        columns[column] = [Span(_statistic(entry, field)) for entry in entries]
    all_tensors = range(sum(len(file.tensors) for file in files))
    rest = more(all_tensors, "tensor", options, f". Sorted by {_sort_key(len(all_tensors), options)}")
    return [Table(list(columns), list(zip(*columns.values(), strict=True))), *rest]


def _optional_columns(entries: Sequence[TensorEntry], options: ViewOptions) -> Iterator[tuple[Column, list[Span]]]:
    """The columns that appear only if some row has something to show, or if the table is sorted by them."""
    if any(entry.role != "data" for entry in entries):
        yield Column("role", left=True, drop_order=6), [Span(entry.role) for entry in entries]
    if any(entry.nonfinite for entry in entries):
        yield Column("NaN"), [count_cell(entry.nan) for entry in entries]
        yield Column("Inf"), [count_cell(entry.posinf + entry.neginf) for entry in entries]
    for field in ("missing", "unwritten", "zeros", "subnormal"):
        counts = [getattr(entry, field) for entry in entries]
        if field == options.sort or (field in ("missing", "unwritten") and any(counts)):
            yield Column(field), [count_cell(count, "") for count in counts]


def remarks(files: Sequence[FileEntry]) -> Page:
    """The lines that name the tensors that were decoded, allowed, skipped or counted once."""
    entries = [entry for file in files for entry in file.tensors]
    lists = {
        "Decoded": _grouped_by_encoding((entry.name, entry.decoded.encoding) for entry in entries if entry.decoded),
        "Allowed": [f"{entry.allowed} in {entry.name}" for entry in entries if entry.allowed],
        "Measured as stored": _grouped_by_encoding((entry.name, entry.encoding) for entry in entries if entry.encoding),
        "Skipped, as they are not numbers": [f"{item.name} ({item.reason})" for file in files for item in file.skipped],
        "Counted once": [f"{entry.name} is {entry.same_as}" for entry in entries if entry.same_as],
    }
    return [dim(f"{title}: {words.listing(items)}") for title, items in lists.items() if items]


def _grouped_by_encoding(named: Iterable[tuple[str, str]]) -> list[str]:
    kinds: dict[str, list[str]] = {}
    for name, kind in named:
        kinds.setdefault(kind, []).append(name)
    return [f"{words.listing(names, most=1)} ({kind})" for kind, names in kinds.items()]


def first_values_and_statistics(entry: TensorEntry) -> Page:
    """A tensor's first values, and its statistics."""
    page: Page = [
        line(Span(entry.name, "bold"), f"  {entry.dtype}, {words.shape(entry.shape)}"),
        *(line(text, indent=2) for text in _value_rows(entry)),
    ]
    if entry.elements > 1:
        figures = [f"{field} {words.number(getattr(entry, field))}" for field in ("min", "max", "mean", "std", "l2")]
        figures += [f"{field} {count:,}" for field in ("nan", "posinf", "neginf") if (count := getattr(entry, field))]
        page.append(line(Span(", ".join(figures), "dim"), indent=2))
    return page


def _value_rows(entry: TensorEntry) -> list[str]:
    """The first values, with one line for each run along the last axis."""
    values = list(map(value_text, entry.values or ()))
    if len(entry.shape) < 2 or not values:
        listed = words.first_of(values, entry.elements)
        return [f"[{listed}]" if entry.shape else listed]
    length, width = entry.shape[-1], max(map(len, values))
    rows = [[value.rjust(width) for value in values[start : start + length]] for start in range(0, len(values), length)]
    ellipsis = ["…"] if len(rows) * length < entry.elements else []
    return [f"[{words.first_of(row, length)}]" for row in rows] + ellipsis


def value_text(value: Any, digits: int = 4) -> str:
    """A number, or a complex number in its JSON form, as text."""
    if isinstance(value, dict):
        return f"{words.number(value['real'], digits)}+{words.number(value['imag'], digits)}j".replace("+-", "-")
    return words.number(value, digits)


def checked_line(totals: Totals, files: Sequence[FileEntry]) -> Line:
    """The line "Checked 3 tensors, 120 values (480 B), in a.npz"."""
    paths = [file.path for file in files if file.tensors]
    place = paths[0] if len(paths) == 1 else words.count(len(paths), "file")
    values = f"{words.count(totals.elements - totals.unwritten, 'value')} ({words.size(totals.bytes)})"
    return dim(f"Checked {words.count(totals.tensors, 'tensor')}, {values}, in {place}")
