"""Which tensors a command works on, by the globs that users type."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tensorcheck.core.findings import Finding, Rule
from tensorcheck.core.tensor import ReadOptions, Tensor, TensorFile


def matches(name: str, pattern: str) -> bool:
    """Whether a name fits a glob, in which `*` also matches dots and slashes. A name with brackets matches itself."""
    return name == pattern or fnmatchcase(name, pattern)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


def matches_path(path: str, pattern: str) -> bool:
    """Whether a glob matches a path, or any consecutive parts of it: `old` matches `run/old/a.npy`."""
    parts = path.split("/")
    pattern = pattern.removeprefix("./").rstrip("/")
    runs = ("/".join(parts[i:j]) for i in range(len(parts)) for j in range(len(parts), i, -1))
    return any(matches(run, pattern) for run in runs)


@dataclass(slots=True, eq=False, repr=False)
class Selected:
    """One stored tensor, with each of its selected names."""

    file: TensorFile
    tensor: Tensor
    names: list[Tensor]  # The tied tensors that share these values. `tensor` is the first of them.
    opted_in: bool  # Whether --include names it exactly, or it is the only tensor in its file.

    @property
    def all_names(self) -> list[str]:
        """Every name and alias of the tensor, for globs to match."""
        return [name for tensor in self.names for name in (tensor.name, *tensor.aliases)]

    def finding(self, rule: Rule, message: str, **details: Any) -> Finding:
        return rule.finding(self.file.path, self.tensor.name, message, other_names=self.all_names, **details)

    @property
    def is_clipped(self) -> bool:
        """Whether a clip applies to the tensor, which makes it part of the global norm."""
        role = self.tensor.role
        return self.tensor.dtype.inexact and (role == "data" or (self.opted_in and role not in ("index", "encoding")))


class Selection(NamedTuple):
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    exclude_files: Sequence[str] = ()
    read: ReadOptions = ReadOptions()
    staged: bool = False  # Whether the paths are a commit's staged files. Then it is no error if nothing is selected.
    never_excluded: Sequence[str] = ()  # Names given exactly by --include, which override a policy file's `exclude`.

    def over(self, other: "Selection") -> "Selection":
        """This selection, with each setting that it leaves empty taken from `other`."""
        read = ReadOptions._make(own or theirs for own, theirs in zip(self.read, other.read, strict=True))
        merged = Selection._make(own or theirs for own, theirs in zip(self, other, strict=True))
        return merged._replace(read=read, never_excluded=() if self.exclude else self.include)

    def excludes(self, name: str) -> bool:
        return bool(self.exclude) and name not in self.never_excluded and matches_any(name, self.exclude)

    def selects(self, name: str) -> bool:
        wanted = not self.include or matches_any(name, self.include)
        return wanted and not self.excludes(name)

    def takes(self, tensor: Tensor) -> bool:
        """Whether a tensor is selected: one of its names is included, and none is excluded."""
        if not tensor.aliases:
            return self.selects(tensor.name)
        names = (tensor.name, *tensor.aliases)
        return any(map(self.selects, names)) and not any(map(self.excludes, names))

    def may_reach(self, name: str) -> bool:
        """Whether an unreadable member, which may be a whole group, could contain a selected tensor."""
        prefixes = (re.split(r"[*?[]", pattern)[0] for pattern in self.include)
        beneath = any(prefix.startswith((f"{name}/", f"{name}.")) or name.startswith(prefix) for prefix in prefixes)
        return self.selects(name) or (beneath and not self.excludes(name))

    def within(self, file: TensorFile) -> Iterator[Selected]:
        """The selected tensors of a file. Tied names give one entry together."""
        groups: dict[object, list[Tensor]] = {}
        for tensor in file.tensors:
            groups.setdefault(tensor.tie or tensor, []).append(tensor)
        for names in groups.values():
            opted_in = len(groups) == 1 and names[0].role != "constant"
            if self.include or self.exclude:
                names = [tensor for tensor in names if self.takes(tensor)]
                opted_in = opted_in or any(tensor.name in self.include for tensor in names)
            if names:
                yield Selected(file, names[0], names, opted_in)
