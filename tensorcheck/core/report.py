"""The result of every job, and what every renderer reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Literal, NamedTuple, Self, TypeVar

from tensorcheck.core.inventory import Fate, Item, having

Severity = Literal["error", "warning"]
Body = TypeVar("Body", covariant=True)


class Finding(NamedTuple):
    """Something wrong with the data."""

    rule: str
    severity: Severity
    file: str | None
    tensor: str | None
    message: str
    data: object = None  # What the rule judged. Code reads this, and never the message.
    hint: str = ""  # What to do next. Only the command line knows its flags, so it adds this.
    line: int | None = None  # Where the file is source code.

    @property
    def text(self) -> str:
        return f"{self.message}. {self.hint}" if self.hint else self.message


@dataclass(frozen=True, repr=False)
class Report(Generic[Body]):
    command: str
    body: Body  # The command's own results: a NamedTuple whose fields are the JSON's, or None.
    inventory: Sequence[Item] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    interrupted: bool = False

    @cached_property
    def errors(self) -> list[Item]:
        return self.with_fate(Fate.FAILED)

    @cached_property
    def unread(self) -> list[Item]:
        return self.with_fate(Fate.NOT_READ)

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def status(self) -> Literal["ok", "failed", "error"]:
        if self.errors:
            return "error"
        return "failed" if self.failures else "ok"

    @property
    def ok(self) -> bool:
        """Whether no check failed, and nothing that should have been read was not."""
        return self.status == "ok"

    def with_fate(self, fate: Fate) -> list[Item]:
        return having(fate, self.inventory)

    def strictly(self) -> Self:
        return replace(self, findings=[finding._replace(severity="error") for finding in self.findings])

    def with_item(self, item: Item) -> Self:
        return replace(self, inventory=[*self.inventory, item])
