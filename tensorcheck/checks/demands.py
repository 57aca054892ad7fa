"""The rules that apply only where a policy asks for them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorcheck.checks.breach import Breach
from tensorcheck.checks.oddities import Oddity, holds_measurements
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
    oddity: Oddity | None = None

    @property
    def rule(self) -> PolicyRule:
        return self.applied.rule

    def breach(self, message: str) -> Breach:
        return Breach(self.rule.severity, message, self.file, self.tensor.name)

    def forbids(self, what: str) -> bool:
        """Unless the rule names a tensor, only where zero is no ordinary value."""
        return what in self.rule.forbid and (holds_measurements(self.tensor) or self.tensor.name in self.rule.tensors)

    def is_odd(self, kind: str) -> bool:
        return self.oddity is not None and self.oddity.kind == kind

    @property
    def may_have_zero_rows(self) -> bool:
        shape, size = self.tensor.shape, self.tensor.size
        return self.forbids("zero-rows") and len(shape) > 1 and 0 < size <= self.entry.zeros * shape[0]


def global_norm(totals: Totals, policy: Policy) -> Iterator[Breach]:
    if policy.max_global_norm is not None and not totals.global_norm <= policy.max_global_norm:
        found, limit = words.number(totals.global_norm, 9), words.number(policy.max_global_norm, 9)
        yield Breach("error", f"the global norm is {found}, over {limit}")


def _is_required(applied: Applied, policy: Policy) -> bool:
    """With paths from the command line, a rule's files may not be among them. In a commit, nor may its tensors."""
    if policy.selection.staged:
        return applied.rule.required and bool(applied.rule.files and applied.files)
    return applied.rule.required and bool(applied.files or policy.paths)


def required(applied: Applied, policy: Policy) -> Iterator[Breach]:
    if not _is_required(applied, policy):
        return
    rule, files = applied.rule, applied.files
    names = [name for file in files for tensor in file.tensors for name in (tensor.name, *tensor.aliases)]
    for pattern in rule.tensors or ["*"]:
        if not any(globs.matches(name, pattern) for name in names):
            message = f"{rule.label} requires it, but there is no such tensor{words.suggestion(pattern, names)}"
            yield Breach(rule.severity, message, files[0].path if len(files) == 1 else None, pattern)


def unused(applied: Applied, policy: Policy) -> Iterator[Breach]:
    rule = applied.rule
    if rule.label and not (applied.matches or policy.selection.staged or _is_required(applied, policy)):
        yield Breach("warning", f"{rule.label} matches no tensor", policy.source if rule.in_file else None)


def blank(checked: Policy, policy: Policy) -> Iterator[Breach]:
    if checked.is_blank:
        yield Breach("warning", "the policy is empty, so only NaN and Inf are checked", checked.source)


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
    found, wanted = covered.tensor.stored.dtype, covered.rule.dtypes
    if wanted and found not in wanted:
        yield covered.breach(f"the dtype is {found}, not {words.listing(list(map(str, wanted)), last='or')}")


def shape(covered: Covered, policy: Policy) -> Iterator[Breach]:
    found, wanted = covered.tensor.stored.shape, covered.rule.shape
    if wanted is None:
        return
    if len(found) != len(wanted) or any(length not in ("*", n) for n, length in zip(found, wanted, strict=True)):
        yield covered.breach(f"the shape is {words.shape(found)}, not {words.shape(wanted)}")


def all_zero(covered: Covered, policy: Policy) -> Iterator[Breach]:
    if covered.is_odd("all-zero") and covered.forbids("all-zero"):
        yield covered.breach("every stored code is zero" if covered.entry.absmax else "every value is zero")


def empty(covered: Covered, policy: Policy) -> Iterator[Breach]:
    if covered.is_odd("empty") and "empty" in covered.rule.forbid:
        yield covered.breach(f"it is empty, with the shape {words.shape(covered.tensor.shape)}")


def outlier(covered: Covered, policy: Policy) -> Iterator[Breach]:
    if covered.oddity and covered.is_odd("outlier") and "outlier" in covered.rule.forbid:
        found, typical = words.number(covered.entry.absmax), covered.oddity.typical
        beside = f", where a typical tensor of its file reaches {words.number(typical)}" if typical else ""
        yield covered.breach(f"it reaches a magnitude of {found}{beside}")


def zero_rows(covered: Covered, policy: Policy) -> Iterator[Breach]:
    total, first = covered.zero_rows
    if total:
        rows = words.first_of(list(map(str, first)), total)
        yield covered.breach(f"{total:,} of {words.count(covered.tensor.shape[0], 'row')} all zero: {rows}")
