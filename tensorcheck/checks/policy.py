"""What is demanded of tensors, and what is excused. Every command and function judges by one of these."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorcheck.core import globs
from tensorcheck.core.dtypes import DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Severity
from tensorcheck.core.selection import Selected, Selection
from tensorcheck.core.tensor import Tensor

if TYPE_CHECKING:
    from tensorcheck.checks.conditions import Condition

FORBIDDABLE = ("all-zero", "zero-rows", "empty", "outlier")
DIFF_ORDERS = ("relative_l2", "cosine", "max_absolute", "max_relative", "different", "name", "file")
KINDS = {"nan": ("nan",), "inf": ("+inf", "-inf"), "+inf": ("+inf",), "-inf": ("-inf",)}


class PolicyRule(NamedTuple):
    """Checks and exceptions for the tensors that match."""

    files: Sequence[str] = ()
    tensors: Sequence[str] = ()
    conditions: Sequence["Condition"] = ()
    allow: Sequence[str] = ()  # Kinds of NaN or Inf.
    fixed_mask: bool = False
    forbid: Sequence[str] = ()
    dtypes: Sequence[DType] = ()
    shape: Sequence[int | str] | None = None
    required: bool = False
    severity: Severity = "error"  # Of this rule's own checks. It never softens a NaN.
    label: str = ""  # How a report names it. Only a labelled rule is reported if it matches nothing.
    in_file: bool = False

    def covers(self, tensor: Tensor) -> bool:
        return not self.tensors or any(globs.matches_any(name, self.tensors) for name in (tensor.name, *tensor.aliases))

    @staticmethod
    def allowing(text: str) -> "PolicyRule":
        pattern, _, kind = text.rpartition(":")  # Keras's names end in ":0".
        if not pattern or kind.lower() not in KINDS:
            raise UsageError(f"'{text}' is not GLOB:KIND, where KIND is nan, inf, +inf or -inf")
        return PolicyRule(tensors=[pattern], allow=KINDS[kind.lower()])


class Tolerances(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    max_rel_l2: float | None = None


class DiffRule(NamedTuple):
    tensors: Sequence[str]
    tolerances: Tolerances  # They replace all the general ones.
    label: str


class DiffPolicy(NamedTuple):
    """What diff's flags say, or a policy file's [diff] table."""

    rtol: float | None = None
    atol: float | None = None
    max_rel_l2: float | None = None
    rules: Sequence[DiffRule] = ()
    prefixes: Sequence[str] = ()
    renames: Sequence[tuple[str, str]] = ()
    common: bool = False
    allow: Sequence[PolicyRule] = ()
    order: str | None = None
    strict: bool = False
    selection: Selection = Selection()
    source: str | None = None

    def overridden(self, **given: Any) -> "DiffPolicy":
        """By the flags or arguments that are given."""
        return self._replace(**{name: value for name, value in given.items() if value not in (None, ())})


class Policy(NamedTuple):
    rules: Sequence[PolicyRule] = ()
    allow_fill: bool = False
    max_global_norm: float | None = None
    strict: bool = False
    paths: Sequence[str] = ()
    selection: Selection = Selection()
    source: str | None = None  # The file that it was read from.
    is_blank: bool = False  # Whether that file sets nothing.

    def covers_file(self, rule: PolicyRule, path: str) -> bool:
        if rule.files and self.source and "://" not in path:
            path = os.path.relpath(path, os.path.dirname(self.source) or ".")
        return not rule.files or any(globs.matches_path(path, pattern) for pattern in rule.files)

    def matching(self, rule: PolicyRule, selected: Iterable[Selected]) -> Iterator[tuple[Selected, Tensor]]:
        """Each tensor that a rule covers, under the first of its names that it does."""
        covered: dict[str, bool] = {}
        for each in selected:
            if each.file.path not in covered:
                covered[each.file.path] = self.covers_file(rule, each.file.path)
            names = [tensor for tensor in each.names if rule.covers(tensor)]
            if names and covered[each.file.path]:
                yield each, names[0]

    def has_fixed_mask(self, each: Selected) -> bool:
        return any(any(self.matching(rule, [each])) for rule in self.rules if rule.fixed_mask)

    def allowed(self, each: Selected) -> frozenset[str]:
        """The kinds of NaN and Inf that may stand anywhere in a tensor."""
        kinds = {"nan"} if self.allow_fill and each.tensor.nan_is_fill else set()
        for rule in self.rules:
            if rule.allow and any(self.matching(rule, [each])):
                kinds.update(rule.allow)
        return frozenset(kinds)
