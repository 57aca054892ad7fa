"""The flags that all requests share. Each field has the name of its flag, and is the keyword in Python too."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from tensorcheck.core.dtypes import parse_dtype
from tensorcheck.core.errors import UsageError
from tensorcheck.core.selection import Selection
from tensorcheck.core.tensor import ReadOptions
from tensorcheck.policy import Policy, PolicyRule

if TYPE_CHECKING:
    from tensorcheck.policy.conditions import Condition

Path = str | os.PathLike[str]
Texts = str | Iterable[str]  # One string stands for a list of one.

POLICY_FILE_NAME = "tensorcheck.toml"


class LookUp(Enum):
    """A placeholder for a value that the user left out on the command line, and that is to be looked up."""

    NEAREST_POLICY_FILE = auto()
    PATHS_OF_THE_POLICY = auto()


@dataclass(frozen=True, kw_only=True)
class JudgingFlags:
    """The flags that decide which findings fail."""

    config: Path | LookUp | None = None
    allow: Texts = ()
    strict: bool | None = None  # Here and in every request, None leaves a setting to the policy file.

    @property
    def policy_file(self) -> str | None:
        if isinstance(self.config, LookUp):
            return _nearest_policy_file()
        return None if self.config is None else os.fspath(self.config)

    @property
    def allow_rules(self) -> list[PolicyRule]:
        return [PolicyRule.allowing(text) for text in texts(self.allow)]

    def policy(self) -> Policy:
        """The policy of a command that takes only the `allow` entries from the policy file, as most do."""
        policy = Policy()
        if path := self.policy_file:
            from tensorcheck.policy.file import read_allowances

            policy = read_allowances(path)
        return policy._replace(rules=[*policy.rules, *self.allow_rules], strict=bool(self.strict))


@dataclass(frozen=True, kw_only=True)
class SelectingFlags(JudgingFlags):
    """Adds the flags that choose tensors, and how they are read."""

    include: Texts = ()
    exclude: Texts = ()
    exclude_file: Texts = ()
    assume_dtype: str | None = None
    follow_external: bool = False

    def selection(self, *, as_stored: bool = False, reads_dates: bool = True) -> Selection:
        dtype = parse_dtype(self.assume_dtype) if self.assume_dtype else None
        read = ReadOptions(dtype, self.follow_external, as_stored, reads_dates)
        return Selection(texts(self.include), texts(self.exclude), texts(self.exclude_file), read)


def texts(given: Texts) -> list[str]:
    """A list of strings, from one string or from several."""
    listed: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    if not all(isinstance(text, str) for text in listed):
        raise UsageError(f"expected a string or a list of strings, not {given!r}")
    return listed


def conditions(given: Texts) -> list["Condition"]:
    """Parses the values of --assert. The parser is imported only if there are any."""
    if not (listed := texts(given)):
        return []
    from tensorcheck.policy.conditions import Condition

    return [Condition(text) for text in listed]


def check_limits(**limits: float | None) -> None:
    """Raises UsageError if a limit is no number, or is negative, infinite or NaN."""
    for name, limit in limits.items():
        if limit is not None and (isinstance(limit, str) or not 0 <= limit < math.inf):
            raise UsageError(f"{name} must be a finite number, 0 or more, not {limit!r}")


def _nearest_policy_file() -> str | None:
    """The first tensorcheck.toml from the working directory upwards, or None."""
    folder = os.getcwd()
    while not os.path.lexists(path := os.path.join(folder, POLICY_FILE_NAME)):
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)
    return os.path.relpath(path)
