"""Decides which tensors of the two sides belong together."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorcheck.core import globs
from tensorcheck.core.report import Problem, Report
from tensorcheck.core.tensor import TensorFile
from tensorcheck.jobs.inputs import Selected, Selection, report_selection


class Side(NamedTuple):
    label: str
    files: Mapping[TensorFile, str]  # With their paths within the side.


def by_name(
    a: Side, b: Side, selection: Selection, prefixes: Sequence[str], report: Report
) -> list[dict[str, Selected]]:
    def stripped(name: str) -> str:
        for prefix in prefixes:
            name = name.removeprefix(prefix)
        return name

    sides = [[(stripped(t.name), file, t) for file in side.files for t in file.tensors] for side in (a, b)]
    if len(sides[0]) == len(sides[1]) == 1:
        sides[1] = [(sides[0][0][0], *sides[1][0][1:])]
    elif [file.format for side in (a, b) for file in side.files] == ["npy", "npy"] and a.files and b.files:
        first, second = (file.stem for side in (a, b) for file in side.files)  # Fields are named after their file.
        own = re.compile(rf"^{re.escape(second)}(?=\.|$)")
        sides[1] = [(first + name[len(second) :] if own.match(name) else name, file, t) for name, file, t in sides[1]]
    everything = [spelling for listed in sides for name, _, tensor in listed for spelling in (name, tensor.name)]
    # A name that a folder has in several files is told apart by the file.
    repeated = {name for listed in sides for name, count in Counter(name for name, _, _ in listed).items() if count > 1}
    excluded = {
        name
        for listed in sides
        for name, _, t in listed
        if any(globs.matches_any(n, selection.exclude) for n in (name, t.name))
    }
    wanted = {
        name for listed in sides for name, _, t in listed if selection.selects(name) or selection.selects(t.name)
    } - excluded
    report_selection(everything, len({name for listed in sides for name, _, _ in listed} - wanted), selection, report)
    named: list[dict[str, Selected]] = [{}, {}]
    for side, listed, found in zip((a, b), sides, named, strict=True):
        for name, file, tensor in (item for item in listed if item[0] in wanted):
            key = f"{side.files[file]}:{name}" if name in repeated and len(a.files) + len(b.files) > 2 else name
            if found.setdefault(key, Selected(file, tensor, [tensor], False)).tensor is not tensor:
                report.errors.append(Problem(file.path, tensor.name, f"two tensors are both named {key}"))
    return named


def prefix_advice(only_a: Sequence[str], only_b: Sequence[str]) -> list[str]:
    def splits(name: str) -> list[tuple[str, str]]:
        cuts = [0, *(at + 1 for at, char in enumerate(name) if char in "./")][:4]
        return [(name[:cut], name[cut:]) for cut in cuts]

    starts: dict[str, list[str]] = {}
    for prefix, rest in (split for name in only_b[:2000] for split in splits(name)):
        starts.setdefault(rest, []).append(prefix)
    gains = Counter(
        (mine, theirs) for name in only_a[:2000] for mine, rest in splits(name) for theirs in starts.get(rest, ())[:4]
    )
    if not gains:
        return []
    best = max(gains, key=lambda pair: (gains[pair], -len("".join(pair))))
    flags = " ".join(
        f"--strip-prefix {shlex.quote(prefix)}" for prefix in sorted(best, key=len, reverse=True) if prefix
    )
    return (
        [f"The names differ by a prefix. To match them, pass {flags}"]
        if 2 * gains[best] >= min(len(only_a), len(only_b), 2000)
        else []
    )
