"""The rules that apply only where a flag or the policy file asks for them, and that several commands share."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorcheck.core.findings import Finding, Kind, Rule
from tensorcheck.core.selection import Selected, matches
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.core.wide import Number
from tensorcheck.inspection.examine import Examined
from tensorcheck.inspection.suspicious_values import Suspicion, is_suspicious_if_zero
from tensorcheck.measure.structure import ZeroRows
from tensorcheck.policy import Policy, PolicyRule, check
from tensorcheck.report.entries import TensorEntry

if TYPE_CHECKING:
    from tensorcheck.policy.conditions import Condition

_NOT_MEASUREMENTS = ("counter", "date")


class MatchedRule(NamedTuple):
    """A rule of the policy with all the tensors that it matches, for the checks that are not about one tensor."""

    rule: PolicyRule
    files: Sequence[TensorFile]  # The files that the rule covers.
    matches: Collection[Selected]
    global_norm: Number
    prefix: str = ""  # A prefix for the message of a failed condition, such as "step 2, assert: ".

    def finding(self, rule: Rule, file: str | None, tensor: str | None, message: str) -> Finding:
        """A finding with the severity that the policy's rule sets, which may be "warning"."""
        finding = rule.finding(file, tensor, message, is_asked_by_flag=not self.rule.in_file)
        return finding._replace(severity=self.rule.severity)


class MatchedTensor(NamedTuple):
    """One tensor that a rule of the policy matches, under the name that matched."""

    applied: MatchedRule
    file: str
    tensor: Tensor
    entry: TensorEntry
    zero_rows: ZeroRows = ZeroRows()
    suspicion: Suspicion | None = None

    @property
    def rule(self) -> PolicyRule:
        return self.applied.rule

    def finding(self, rule: Rule, message: str) -> Finding:
        return self.applied.finding(rule, self.file, self.tensor.name, message)._replace(
            other_names=self.tensor.aliases
        )

    def forbids(self, kind: str) -> bool:
        """Whether the rule forbids "all-zero" or "zero-rows" here. Counters and labels count only if it names them."""
        return kind in self.rule.forbid and (
            is_suspicious_if_zero(self.tensor) or self.tensor.name in self.rule.tensors
        )

    @property
    def may_have_zero_rows(self) -> bool:
        """Whether zero rows are forbidden and there are enough zeros to fill a row. Only then is it read again."""
        shape, size = self.tensor.shape, self.tensor.size
        return self.forbids("zero-rows") and len(shape) > 1 and 0 < size <= self.entry.zeros * shape[0]


UNDECODED = Rule(
    "undecoded", Kind.NOT_CHECKED, "A bound or a tolerance applies to a quantized tensor whose layout is not decoded"
)


def undecoded(file: str, name: str, limit: str) -> Finding:
    """The finding for a limit that cannot be checked, since only the quantized codes are known."""
    return UNDECODED.finding(
        file, name, f"its quantization is not decoded, so {limit} would apply to codes, not values"
    )


def undecoded_in_norm(tensors: Iterable[Selected]) -> Iterator[Finding]:
    for each in tensors:
        if each.tensor.is_opaque:
            yield undecoded(each.file.path, each.tensor.name, "a bound on the global norm")


ASSERT = Rule("assert", Kind.FACT, "A condition does not hold")
_VALUE_STATISTICS = {"min", "max", "absmax", "mean", "std", "l2", "zeros", "subnormal"}


@check(MatchedRule)
def global_conditions(applied: MatchedRule, policy: Policy) -> Iterator[Finding]:
    """Checks the conditions that mention only `global_norm`, once for all tensors."""
    for condition in applied.rule.conditions:
        if "global_norm" in condition.names:
            yield from undecoded_in_norm(applied.matches)
        if condition.is_global and (why := condition.failure({"global_norm": applied.global_norm})):
            yield applied.finding(ASSERT, None, None, applied.prefix + why)


@check(MatchedTensor)
def conditions(covered: MatchedTensor, policy: Policy) -> Iterator[Finding]:
    for condition in covered.rule.conditions:
        if condition.is_global or (
            covered.tensor.role in _NOT_MEASUREMENTS and not _is_counter_targeted(covered, condition, policy)
        ):
            continue
        if covered.tensor.is_opaque and _VALUE_STATISTICS.intersection(condition.names):
            yield undecoded(covered.file, covered.tensor.name, f"'{condition.text}'")
        elif why := condition.failure(covered.entry._asdict() | {"global_norm": covered.applied.global_norm}):
            yield covered.finding(ASSERT, covered.applied.prefix + why)


def _is_counter_targeted(counter: MatchedTensor, condition: "Condition", policy: Policy) -> bool:
    """Whether the user aimed a condition at this step counter or random state, which conditions otherwise skip.

    That is so if a glob or the condition singles it out, or if the globs match nothing but counters.
    """
    name, patterns = counter.tensor.name, (*policy.selection.include, *counter.rule.tensors)
    if any(matches(name, pattern) and not pattern.endswith("*") for pattern in patterns):
        return True
    if "role" in condition.names or repr(name) in condition.text.replace('"', "'"):
        return True
    return bool(patterns) and all(each.tensor.role in _NOT_MEASUREMENTS for each in counter.applied.matches)


UNUSED_RULE = Rule("unused-rule", Kind.GUESS, "A policy is empty, or one of its rules matches no tensor")


SHAPE = Rule("shape", Kind.FACT, "The shape is not the one that the policy expects, or in a diff not the reference's")


def apply_rule(
    rule: PolicyRule,
    policy: Policy,
    files: Iterable[TensorFile],
    examined: Mapping[Selected, Examined],
    global_norm: Number,
    suspicious: Mapping[Selected, Suspicion],
    prefix: str = "",
) -> Iterator[MatchedRule | MatchedTensor]:
    """The results to judge for a rule: one `MatchedRule`, and a `MatchedTensor` for each tensor that it matches."""
    matched = list(policy.matching(rule, examined))
    covered_files = [file for file in files if policy.covers_file(rule, file.path)]
    applied = MatchedRule(rule, covered_files, [each for each, _ in matched], global_norm, prefix)
    yield applied
    for each, tensor in matched:
        entry = examined[each].entries[each.names.index(tensor)]
        yield MatchedTensor(applied, each.file.path, tensor, entry, suspicion=suspicious.get(each))
