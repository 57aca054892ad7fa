"""What a command reports: the findings of rules, and what became of every file and tensor that it met."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple


class Fate(Enum):
    """What became of a file, a member or a tensor."""

    CHECKED = "checked"
    LEFT_OUT = "left_out"  # Excluded by the user, or skipped for a reason that the report gives.
    NO_NUMBERS = "no_numbers"  # Such as text or a picture.
    UNKNOWN = "unknown"  # Binary data that may or may not hold numbers: a warning.
    NOT_READ = "not_read"  # Numbers in a form that tensorcheck cannot read: exit 2.
    FAILED = "failed"  # Damaged or absent: exit 2.


class Item(NamedTuple):
    """The fate of a file, or of a member of one.

    If `file` and `tensor` are both None, it is about the whole request.
    """

    fate: Fate
    file: str | None
    tensor: str | None
    message: str = ""

    @property
    def flag_to_leave_out(self) -> str:
        if self.tensor:
            return f"--exclude {shlex.quote(self.tensor)}"
        return f"--exclude-file {shlex.quote(self.file)}" if self.file else ""

    @property
    def text(self) -> str:
        """The message. For an item that was not read, it also gives the flag that excludes the item on purpose."""
        if self.fate is not Fate.NOT_READ:
            return self.message
        return f"not checked: {self.message}. To leave it out: {self.flag_to_leave_out}"


def having(fate: Fate, items: Iterable[Item]) -> list[Item]:
    """The items that have this fate."""
    return [item for item in items if item.fate is fate]


def failed(file: str | None, tensor: str | None, message: str) -> Item:
    return Item(Fate.FAILED, file, tensor, message)


Severity = Literal["error", "warning"]


class Kind(Enum):
    """What a rule's finding does to the exit code."""

    NOT_CHECKED = "not checked"  # Exit 2. The report lists it among the errors, with all else that was not read.
    FACT = "fact"  # Exit 1.
    GUESS = "guess"  # A warning, which only --strict turns into a failure.


@dataclass(frozen=True)
class Rule:
    """A check, under the name by which reports show it and --allow accepts it."""

    name: str
    kind: Kind
    meaning: str  # The rule's description in docs/rules.md.

    def finding(self, file: str | None, tensor: str | None, message: str, **details: Any) -> "Finding":
        return Finding(self, "warning" if self.kind is Kind.GUESS else "error", file, tensor, message, **details)


class Positions(NamedTuple):
    """Where a tensor's bad values are, so that a baseline can tell when they have moved."""

    digest: str
    ranges: str | None = None  # Flat indices in C order, such as "0-4,7". None if there are too many to list.


class Finding(NamedTuple):
    """Something wrong with the data. `Rule.finding` makes one."""

    rule: Rule
    severity: Severity
    file: str | None
    tensor: str | None
    message: str
    hint: str = ""  # What to do next.
    data: object = None  # The result that the rule judged. Code reads this, and never the message.
    line: int | None = None  # The line number, if the file is source code.
    other_names: Sequence[str] = ()  # The tensor's aliases, which a glob may match too.
    kinds: Sequence[str] = ()  # Which of "nan", "+inf" and "-inf" were found. Allowing them all accepts the finding.
    is_asked_by_flag: bool = False  # If a flag asked for the check, a policy file cannot accept the finding.
    can_be_accepted: bool = True  # False where the command cannot go on with such values.
    positions: Positions | None = None
    wider_rule: Rule | None = None  # One whose name accepts the finding too.

    @property
    def allow_words(self) -> Sequence[str]:
        """The most specific words that accept this finding in --allow GLOB:WORD."""
        if self.line:
            return [str(self.line)]
        if not self.kinds or self.rule.name != "nonfinite":
            return [self.rule.name]
        if {"+inf", "-inf"} <= set(self.kinds):
            return ["nan", "inf"] if "nan" in self.kinds else ["inf"]
        return self.kinds

    def text(self, glob: str | None = None) -> str:
        """The message, the hint and, for a failure, the flag that accepts it.

        That flag uses `glob`, if one is given.
        """
        sentences = [self.message, self.hint]
        if self.severity == "error" and self.can_be_accepted:
            subject = glob or self.tensor or self.file or "*"
            flags = [f"--allow {shlex.quote(f'{subject}:{word}')}" for word in self.allow_words]
            sentences.append(f"To accept it: {' '.join(flags)}")
        return ". ".join(filter(None, sentences))
