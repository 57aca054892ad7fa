"""What a diff knows of each tensor: its counterpart and how the two differ, or that it has none."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorcheck.core.findings import Finding, Rule
from tensorcheck.core.selection import Selected, matches_any
from tensorcheck.core.tensor import Tensor
from tensorcheck.inspection.value_rules import WIPED_SHARE
from tensorcheck.measure.valid_range import Outside
from tensorcheck.policy import Tolerances

if TYPE_CHECKING:
    from tensorcheck.arrays.numerics.difference import Difference
    from tensorcheck.arrays.numerics.lines import WrongLines
    from tensorcheck.features.diff.values.layouts import Cut, Layout


class Unpaired(NamedTuple):
    """A tensor that only one side has."""

    name: str
    selected: Selected
    is_reference: bool  # Whether it is in B.
    other_side: str  # The label of the side that lacks it.
    values: int | None = None  # How many of its values are unpaired, if not all are.


class Cause(NamedTuple):
    name: str
    text: str  # Empty if the finding says it all.


class Compared(NamedTuple):
    """A tensor of A, its counterpart in the reference B, and how they differ."""

    name: str
    a: Selected
    b: Selected
    other_side: str  # The label of B.
    name_in_b: str
    views: tuple[Tensor, Tensor]  # What is compared of the two: all, unless the layout says otherwise.
    layout: "Layout | None" = None  # If they are matched by their values.
    wrong_lines: "WrongLines | None" = None
    keeps_line_norms: bool = False  # Whether its rows or its columns have the norms of the reference's.
    cause: Cause | None = None
    difference: "Difference | None" = None  # None if the shapes differ.
    tolerances: Tolerances = Tolerances()
    flag_tolerances: Tolerances = Tolerances()  # The part of `tolerances` that came from flags.
    far_values: tuple[Outside, Outside] = (Outside(), Outside())  # Each side's values far outside its valid range.

    @property
    def all_names(self) -> list[str]:
        return [self.name, *self.a.all_names, *self.b.all_names]

    def matches(self, patterns: Sequence[str]) -> bool:
        return any(matches_any(name, patterns) for name in self.all_names)

    @property
    def steps(self) -> list[str]:
        """What its layout does."""
        return self.layout.steps(self.a.tensor.shape, self.b.tensor.shape) if self.layout and self.difference else []

    @property
    def cut(self) -> "Cut | None":
        """The lines of A's tensor that are compared, if the layout goes by lines."""
        return self.layout.cuts[0] if self.layout and self.layout.cuts else None

    @property
    def exceeds_l2_limit(self) -> bool:
        limit = self.tolerances.max_rel_l2
        return bool(self.difference and limit is not None and not self.difference.relative_l2 <= limit)

    @property
    def share_lost_to_rounding(self) -> float:
        """The error as a share of the norm, if the pair passes only as the default tolerance allows one rounding.

        One rounding can turn all of a tensor's small values into zeros. With a tolerance from the user, this is 0.
        """
        found = self.difference
        if not found or found.over.total or self.tolerances != Tolerances():
            return 0
        return min(found.relative_l2, found.error.relative_to(found.own))

    @property
    def differs(self) -> bool:
        return (
            not self.difference
            or bool(self.difference.total or self.cause)
            or self.has_wrong_lines
            or self.exceeds_l2_limit
            or self.row_lengths_differ
            or self.share_lost_to_rounding > WIPED_SHARE
        )

    @property
    def has_wrong_lines(self) -> bool:
        """Whether they fail it. Without a limit on the norm, other tolerances judge each of their values."""
        return self.wrong_lines is not None and self.tolerances.max_rel_l2 is not None

    @property
    def row_lengths_differ(self) -> bool:
        return self.a.tensor.row_lengths != self.b.tensor.row_lengths

    def finding(self, rule: Rule, message: str, **details: Any) -> Finding:
        return rule.finding(self.a.file.path, self.name, message, other_names=self.all_names, **details)

    def explained(self, message: str) -> str:
        """A message on how it differs, after the cause and the part of it that this is about."""
        if self.cause and self.cause.text:
            message = f"{self.cause.text}: {message}"
        if (cut := self.cut) and cut.is_part:
            return f"in its {cut}, which should hold {self.name_in_b}, {message}"
        return message if self.name_in_b == self.name else f"compared with {self.name_in_b}, {message}"
