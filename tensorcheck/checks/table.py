"""The table of rules, which turns results into findings, and those into a report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorcheck.checks import changes, demands, differences, runs, traces, values
from tensorcheck.checks.breach import Breach
from tensorcheck.checks.changes import BrokenNorm, BrokenRange, CastEffect, Clamped, Flushed, Uncoalesced
from tensorcheck.checks.demands import Applied, Covered
from tensorcheck.checks.differences import Compared, Labelled, Unpaired
from tensorcheck.checks.policy import DiffRule, Policy
from tensorcheck.checks.runs import Grown, Lapsed, Recorded
from tensorcheck.checks.traces import Overflowing, Traced
from tensorcheck.checks.values import Examined, NonFinite, Strays
from tensorcheck.core.entries import Totals
from tensorcheck.core.inventory import Fate, Item, having
from tensorcheck.core.report import Finding, Report

Body = TypeVar("Body")


class Rule(NamedTuple):
    name: str
    summary: str  # Its line in docs/rules.md.
    # Functions from a result and the policy to breaches, by the result's type. A rule with none is raised by the
    # reader, writer or tape that sees it.
    checks: Mapping[type, Any] = {}


def _not_checked(item: Item, policy: Policy) -> Iterator[Breach]:
    yield Breach("warning", f"not checked: {item.message}", item.file, item.tensor)


RULES = [
    Rule(
        "nonfinite",
        "A NaN or Inf that is not allowed, or in a diff is on one side only",
        {NonFinite: values.nonfinite, Strays: values.outside_mask, Compared: differences.nonfinite},
    ),
    Rule("not-checked", "It may hold numbers, and was not read", {Item: _not_checked}),
    Rule("unwritten", "Values were never written", {Examined: values.unwritten, Compared: differences.unwritten}),
    Rule("only-fill", "Every value is missing", {Examined: values.only_fill}),
    Rule("stops-early", "A variable ends before its time axis does", {Examined: values.stops_early}),
    Rule("default-fill", "A variable holds netCDF's default fill, and declares none", {Examined: values.default_fill}),
    Rule("zero-scale", "Every scale of an encoded tensor is zero", {Examined: values.zero_scale}),
    Rule("incomplete", "A quantized weight lacks a part, or has one that does not fit"),
    Rule("no-data", "A meta tensor, or a file whose tensors are all empty"),
    Rule("python-float", "A Python number in a checkpoint is NaN or Inf"),
    Rule("dangling-link", "An HDF5 link leads nowhere"),
    Rule("assert", "A condition does not hold", {Covered: demands.conditions, Applied: demands.global_conditions}),
    Rule("global-norm", "The global norm is over its limit", {Totals: demands.global_norm}),
    Rule("dtype", "The dtype is not the expected one", {Covered: demands.dtype}),
    Rule("shape", "The shape is not the expected one", {Covered: demands.shape, Compared: differences.shape}),
    Rule("all-zero", "Every value is zero", {Covered: demands.all_zero}),
    Rule("zero-rows", "Some rows hold only zeros", {Covered: demands.zero_rows}),
    Rule("empty", "A tensor has no values", {Covered: demands.empty}),
    Rule("outlier", "A tensor's magnitude is absurd beside the rest", {Covered: demands.outlier}),
    Rule("required", "A required tensor is absent", {Applied: demands.required}),
    Rule(
        "unused-rule",
        "A policy is empty, or its rule matches no tensor",
        {Applied: demands.unused, Policy: demands.blank, DiffRule: differences.unused},
    ),
    Rule("imaginary", "A cast drops imaginary parts", {CastEffect: changes.imaginary}),
    Rule(
        "replaced",
        "A NaN or Inf becomes a finite value",
        {CastEffect: changes.replaced_by_cast, Clamped: changes.replaced_by_clip},
    ),
    Rule("overflow", "A value is outside the range of a cast's type", {CastEffect: changes.overflow}),
    Rule("flushed", "Over 1% of a tensor becomes zero", {Flushed: changes.flushed}),
    Rule(
        "bound",
        "The result may not keep a clip's bound",
        {Uncoalesced: changes.uncoalesced, BrokenRange: changes.broken_range, BrokenNorm: changes.broken_norm},
    ),
    Rule("fill", "A changed value would be read as missing"),
    Rule("dropped", "The output's format cannot hold a member or a fill value"),
    Rule("dtype-lost", "The output's format cannot name the type"),
    Rule("filter", "A lossy HDF5 filter is dropped"),
    Rule("leftover", "The output folder holds older tensor files too"),
    Rule("extra", "A tensor is only in A", {Unpaired: differences.extra}),
    Rule("missing", "A tensor is only in the reference", {Unpaired: differences.missing}),
    Rule("encoding", "Stored values that mean different things are compared", {Compared: differences.encoding}),
    Rule("different", "Values differ by more than the tolerance", {Compared: differences.different}),
    Rule("relative-l2", "A tensor's relative L2 error is over its limit", {Compared: differences.relative_l2}),
    Rule(
        "attributes",
        "A CF attribute is broken, or units, dimensions or attributes differ",
        {Labelled: differences.labels},
    ),
    Rule("jump", "A tensor has outgrown its earlier checkpoints", {Grown: runs.jump}),
    Rule("growth", "A tensor grows on and on", {Grown: runs.growth}),
    Rule("lapse", "A tensor or its values go away in a run, or it is absurd from the start", {Lapsed: runs.lapse}),
    Rule("record", "A run's loss, gradient norm or loss scale turns bad", {Recorded: runs.record}),
    Rule("harm", "A program's NaN or Inf reaches its loss, state, checkpoint or output", {Traced: traces.harm}),
    Rule(
        "escape", "A program's NaN only leaves as a number or an array, or stays in a gradient", {Traced: traces.escape}
    ),
    Rule("swallowed", "A 16-bit forward pass overflows, and no harm shows", {Traced: traces.swallowed}),
    Rule("would-overflow", "A module's output is beyond a type's range", {Overflowing: traces.would_overflow}),
    Rule("gradient", "A gradient is wrong, or is not finite"),
    Rule("inconclusive", "A gradient could not be judged, beside one that is wrong"),
]

_BY_TYPE = {
    kind: [(rule.name, rule.checks[kind]) for rule in RULES if kind in rule.checks]
    for each in RULES
    for kind in each.checks
}


def judge(results: Iterable[object], policy: Policy) -> list[Finding]:
    """Applies to each result all rules for its type."""
    return [
        Finding(name, breach.severity, breach.file, breach.tensor, breach.message, result, line=breach.line)
        for result in results
        for name, check in _BY_TYPE[type(result)]
        for breach in check(result, policy)
    ]


def conclude(
    command: str,
    body: Body,
    inventory: Sequence[Item],
    findings: Sequence[Finding],
    notes: Sequence[str],
    policy: Policy,
) -> Report[Body]:
    unread = having(Fate.NOT_READ, inventory)
    report = Report(command, body, inventory, [*findings, *judge(unread, policy)], notes)
    return report.strictly() if policy.strict else report
