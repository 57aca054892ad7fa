"""What the user demands of tensors and what is excused, and how that turns a job's results into a report."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensorcheck.core import words
from tensorcheck.core.dtypes import DType
from tensorcheck.core.errors import UsageError
from tensorcheck.core.findings import Fate, Finding, Item, Kind, Severity, having
from tensorcheck.core.selection import Selected, Selection, matches_any, matches_path
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.formats.common.roles import is_best_score
from tensorcheck.files.formats.common.rules import UNKNOWN_DATA
from tensorcheck.report import Report

if TYPE_CHECKING:
    from tensorcheck.policy.conditions import Condition

FORBIDDABLE = ("all-zero", "zero-rows", "empty", "outlier")
DIFF_MATCHES = ("names", "values")
DIFF_ORDERS = ("relative_l2", "cosine", "max_absolute", "max_relative", "different", "name", "file")
# The kinds of value that each word of an `allow` stands for.
KINDS = {"nan": ("nan",), "inf": ("+inf", "-inf"), "+inf": ("+inf",), "-inf": ("-inf",)}


class PolicyRule(NamedTuple):
    """The checks and exceptions for the tensors that match: one [[rule]] of a policy file, or one flag."""

    files: Sequence[str] = ()
    tensors: Sequence[str] = ()
    conditions: Sequence["Condition"] = ()
    allow: Sequence[str] = ()  # Names of rules, and kinds of NaN or Inf.
    fixed_mask: bool = False
    forbid: Sequence[str] = ()
    dtypes: Sequence[DType] = ()
    shape: Sequence[int | str] | None = None
    required: bool = False
    severity: Severity = "error"  # For this rule's own checks. A NaN stays an error in any case.
    label: str = ""  # How a report names it. Only a labelled rule is reported if it matches nothing.
    in_file: bool = False  # Whether it is from the policy file, and not from a flag.

    def covers(self, tensor: Tensor) -> bool:
        return not self.tensors or any(matches_any(name, self.tensors) for name in (tensor.name, *tensor.aliases))

    @staticmethod
    def allowing(text: str) -> "PolicyRule":
        """Parses the GLOB:RULE of --allow."""
        pattern, _, word = text.rpartition(":")  # The last colon, since Keras's names end in ":0".
        if not pattern:
            raise UsageError(f"'{text}' is not GLOB:RULE, as in 'mask:-inf' or 'u:unwritten'")
        return PolicyRule(tensors=[pattern], allow=allowed_by(word))


def allowed_by(word: str) -> Sequence[str]:
    """The rule names and kinds of NaN or Inf that one word of an `allow`, such as "inf" or "unwritten", accepts."""
    word = word.lower()
    if word.isdecimal():  # A line of a traced program.
        return (str(int(word)),)
    if word in KINDS:
        return KINDS[word]
    from tensorcheck.policy.catalog import all_rules

    names = [rule.name for rule in all_rules().values() if rule.kind is not Kind.NOT_CHECKED]
    if word == "not-checked" or word in all_rules().keys() - names:
        raise UsageError("what was not checked cannot be allowed. Leave it out with --exclude-file or --exclude")
    if word not in names:
        advice = words.suggestion(word, [*KINDS, *names]) or ". Give nan, inf, +inf, -inf or a rule of docs/rules.md"
        raise UsageError(f"unknown rule '{word}'{advice}")
    return (word, *KINDS["nan"], *KINDS["inf"]) if word == "nonfinite" else (word,)


def relative_limit(given: str | float) -> float:
    """Parses --max-rel-l2: a share such as 0.15, or a percentage such as "15%"."""
    text = str(given).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(f"max_rel_l2 must be finite, and 0 or more, as 0.15 and 15% are, not {given!r}")
    if number >= 1 and not text.endswith("%"):
        raise UsageError(
            f"a relative error of {number:g} is {number:.0%}, which a wiped tensor meets. Write {number:g}%"
        )
    return number / 100 if text.endswith("%") else number


class Tolerances(NamedTuple):
    """The limits of a diff. None means that a limit is not set."""

    rtol: float | None = None
    atol: float | None = None
    max_rel_l2: float | None = None

    @property
    def is_per_element(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def overriding(self, other: "Tolerances") -> "Tolerances":
        """These limits, with `other` for those not set. rtol and atol form one limit, and are replaced together."""
        per_element = self if self.is_per_element else other
        return per_element._replace(max_rel_l2=other.max_rel_l2 if self.max_rel_l2 is None else self.max_rel_l2)


class DiffRule(NamedTuple):
    """One [[diff.rule]] of a policy file."""

    tensors: Sequence[str]
    tolerances: Tolerances  # They replace all of the general tolerances.
    label: str


class DiffPolicy(NamedTuple):
    """The settings of a diff, from its flags and the policy file's [diff] table."""

    tolerances: Tolerances = Tolerances()  # The policy file's general ones.
    rules: Sequence[DiffRule] = ()
    prefixes: Sequence[str] = ()
    renames: Sequence[tuple[str, str]] = ()
    common: bool = False
    allow: Sequence[PolicyRule] = ()
    flag_tolerances: Tolerances = Tolerances()  # From flags, which override all that the file says.
    order: str | None = None
    match: str = "names"
    strict: bool = False
    selection: Selection = Selection()
    source: str | None = None


class Policy(NamedTuple):
    """The settings that select tensors and judge them, from flags and the policy file."""

    rules: Sequence[PolicyRule] = ()
    allow_fill: bool = False
    max_global_norm: float | None = None
    strict: bool = False
    paths: Sequence[str] = ()
    selection: Selection = Selection()
    source: str | None = None  # The policy file that it was read from.
    is_blank: bool = False  # Whether that file sets nothing.
    is_norm_from_flag: bool = False  # Whether `max_global_norm` is from a flag, and not from the file.
    records_positions: bool = False  # Whether findings say where all bad values are. That costs a further read.

    def covers_file(self, rule: PolicyRule, path: str) -> bool:
        """Whether a rule's `files` match a path. They are relative to the policy file's folder."""
        if rule.files and self.source and "://" not in path:
            path = os.path.relpath(path, os.path.dirname(self.source) or ".")
        return not rule.files or any(matches_path(path, pattern) for pattern in rule.files)

    def matching(self, rule: PolicyRule, selected: Iterable[Selected]) -> Iterator[tuple[Selected, Tensor]]:
        """Each tensor that a rule covers, with the first of its tied names that matches."""
        covered: dict[str, bool] = {}
        for each in selected:
            if each.file.path not in covered:
                covered[each.file.path] = self.covers_file(rule, each.file.path)
            names = [tensor for tensor in each.names if rule.covers(tensor)]
            if names and covered[each.file.path]:
                yield each, names[0]

    def has_fixed_mask(self, selected: Selected) -> bool:
        return any(any(self.matching(rule, [selected])) for rule in self.rules if rule.fixed_mask)

    def allowed(self, selected: Selected) -> frozenset[str]:
        """The kinds of NaN and Inf that may stand anywhere in a tensor."""
        kinds = {"nan"} if self.allow_fill and selected.tensor.nan_is_fill else set()
        if is_best_score(selected.tensor.name, selected.tensor.shape):
            kinds.update(KINDS["inf"])
        for rule in self.rules:
            if rule.allow and any(self.matching(rule, [selected])):
                kinds.update(rule.allow)
        return frozenset(kinds & {*KINDS["nan"], *KINDS["inf"]})

    def accepts(self, finding: Finding) -> bool:
        """Whether an `allow` excuses the finding. The policy file cannot excuse a check that a flag asked for."""
        if not finding.can_be_accepted or finding.rule.kind is Kind.NOT_CHECKED:
            return False
        usable = [rule for rule in self.rules if rule.allow and not (rule.in_file and finding.is_asked_by_flag)]
        allowed = {word for rule in usable if self._covers_finding(rule, finding) for word in rule.allow}
        is_named = bool(
            {finding.rule.name, str(finding.line), finding.wider_rule and finding.wider_rule.name} & allowed
        )
        return is_named or (bool(finding.kinds) and allowed >= set(finding.kinds))

    def is_failed_by(self, finding: Finding) -> bool:
        return (finding.severity == "error" or self.strict) and not self.accepts(finding)

    def _covers_finding(self, rule: PolicyRule, finding: Finding) -> bool:
        """Whether a rule's globs match the finding's tensor, or its file if it is about no tensor."""
        if rule.files and not (finding.file and self.covers_file(rule, finding.file)):
            return False
        if finding.tensor:
            names = (finding.tensor, *finding.other_names)
            return not rule.tensors or any(matches_any(name, rule.tensors) for name in names)
        return not rule.tensors or any(matches_path(finding.file or "", glob) for glob in rule.tensors)


Body = TypeVar("Body")
Result = TypeVar("Result")
Check = Callable[[Result, Policy], Iterator[Finding]]


# The functions under `@check`. If a type's rules were never imported, `judge` raises KeyError and cannot pass it.
_CHECKS: dict[type, list[Check[Any]]] = {}


def check(result_type: type[Result]) -> Callable[[Check[Result]], Check[Result]]:
    """A decorator for a rule's function: `judge` will call it with every result of this type."""

    def register(function: Check[Result]) -> Check[Result]:
        _CHECKS.setdefault(result_type, []).append(function)
        return function

    return register


def judge(results: Iterable[object], policy: Policy) -> list[Finding]:
    """The findings of every registered rule on these results."""
    return [
        finding._replace(data=result)
        for result in results
        for function in _CHECKS[type(result)]
        for finding in function(result, policy)
    ]


def build_report(
    command: str,
    body: Body,
    inventory: Sequence[Item],
    findings: Sequence[Finding],
    notes: Sequence[str],
    policy: Policy,
) -> Report[Body]:
    """Builds a command's report, with a warning for each file of unknown data."""
    unknown = [
        UNKNOWN_DATA.finding(
            item.file, item.tensor, f"not checked: {item.message}", hint=f"To leave it out: {item.flag_to_leave_out}"
        )
        for item in having(Fate.UNKNOWN, inventory)
    ]
    return with_findings(Report(command, body, inventory, notes=notes), [*findings, *unknown], policy)


def with_findings(report: Report[Body], findings: Iterable[Finding], policy: Policy) -> Report[Body]:
    """Adds each finding to the report: as an error if something was not checked, as accepted, or as a finding."""
    remaining, accepted, unchecked = list(report.findings), list(report.accepted or ()), {}
    for finding in findings:
        if finding.rule.kind is Kind.NOT_CHECKED:
            unchecked[Item(Fate.NOT_READ, finding.file, finding.tensor, finding.message)] = finding
        elif policy.accepts(finding):
            accepted.append(finding)
        else:
            remaining.append(finding._replace(severity="error") if policy.strict else finding)
    inventory = [*report.inventory, *unchecked] if unchecked else report.inventory
    return replace(report, inventory=inventory, findings=remaining, accepted=accepted or None)
