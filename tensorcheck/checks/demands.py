"""The rules that apply only where a policy asks for them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorcheck.checks.breach import Breach
from tensorcheck.checks.policy import Policy, PolicyRule
from tensorcheck.core import globs, words
from tensorcheck.core.entries import TensorEntry, Totals
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.core.wide import Number
from tensorcheck.measure.structure import ZeroRows


class Applied(NamedTuple):
    """A policy's rule, over all tensors."""

    rule: PolicyRule
    files: Sequence[TensorFile]  # Those that it covers.
    matches: int
    global_norm: Number
    context: str = ""  # Goes before the words of a failed condition.


class Covered(NamedTuple):
    """A policy's rule, and one tensor under the name that it matches."""

    applied: Applied
    file: str
    tensor: Tensor
    entry: TensorEntry
    zero_rows: ZeroRows = ZeroRows()

    @property
    def rule(self) -> PolicyRule:
        return self.applied.rule

    def breach(self, message: str) -> Breach:
        return Breach(self.rule.severity, message, self.file, self.tensor.name)

    def forbids(self, what: str) -> bool:
        """Zero is an ordinary value for a counter or an index, unless the rule names it."""
        is_measurement = self.tensor.dtype.inexact and self.tensor.role in ("data", "optimizer")
        return what in self.rule.forbid and (is_measurement or self.tensor.name in self.rule.tensors)

    @property
    def may_have_zero_rows(self) -> bool:
        shape, size = self.tensor.shape, self.tensor.size
        return self.forbids("zero-rows") and len(shape) > 1 and 0 < size <= self.entry.zeros * shape[0]


def global_norm(totals: Totals, policy: Policy) -> Iterator[Breach]:
    if policy.max_global_norm is not None and not totals.global_norm <= policy.max_global_norm:
        found, limit = words.number(totals.global_norm, 9), words.number(policy.max_global_norm, 9)
        yield Breach("error", f"the global norm is {found}, over {limit}")


def _is_required(applied: Applied, policy: Policy) -> bool:
    """With paths from the command line, as a commit hook gives them, a rule's files may simply not be among them."""
    return applied.rule.required and bool(applied.files or policy.paths)


def required(applied: Applied, policy: Policy) -> Iterator[Breach]:
    if not _is_required(applied, policy):
        return
    rule, files = applied.rule, applied.files
    names = [tensor.name for file in files for tensor in file.tensors]
    for pattern in rule.tensors or ["*"]:
        if not any(globs.matches(name, pattern) for name in names):
            message = f"{rule.label} requires it, but there is no such tensor{words.suggestion(pattern, names)}"
            yield Breach(rule.severity, message, files[0].path if len(files) == 1 else None, pattern)


def unused(applied: Applied, policy: Policy) -> Iterator[Breach]:
    rule = applied.rule
    if rule.label and not applied.matches and not _is_required(applied, policy):
        yield Breach("warning", f"{rule.label} matches no tensor", policy.source if rule.in_file else None)


def global_conditions(applied: Applied, policy: Policy) -> Iterator[Breach]:
    for condition in applied.rule.conditions:
        if condition.is_global and (why := condition.failure({"global_norm": applied.global_norm})):
            yield Breach(applied.rule.severity, applied.context + why)


def conditions(covered: Covered, policy: Policy) -> Iterator[Breach]:
    for condition in covered.rule.conditions:
        values = covered.entry._asdict() | {"global_norm": covered.applied.global_norm}
        if not condition.is_global and (why := condition.failure(values)):
            yield covered.breach(covered.applied.context + why)


def dtype(covered: Covered, policy: Policy) -> Iterator[Breach]:
    found, wanted = covered.tensor.dtype, covered.rule.dtypes
    if wanted and found not in wanted:
        yield covered.breach(f"the dtype is {found}, not {words.listing(list(map(str, wanted)), last='or')}")


def shape(covered: Covered, policy: Policy) -> Iterator[Breach]:
    found, wanted = covered.tensor.shape, covered.rule.shape
    if wanted is None:
        return
    if len(found) != len(wanted) or any(length not in ("*", n) for n, length in zip(found, wanted, strict=True)):
        yield covered.breach(f"the shape is {words.shape(found)}, not {words.shape(wanted)}")


def all_zero(covered: Covered, policy: Policy) -> Iterator[Breach]:
    entry = covered.entry
    if covered.forbids("all-zero") and 0 < entry.zeros == entry.elements - entry.missing - entry.unwritten:
        yield covered.breach("every value is zero")


def zero_rows(covered: Covered, policy: Policy) -> Iterator[Breach]:
    total, first = covered.zero_rows
    if total:
        rows = words.first_of(list(map(str, first)), total)
        yield covered.breach(f"{total:,} of {words.count(covered.tensor.shape[0], 'row')} all zero: {rows}")
