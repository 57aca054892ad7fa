"""Applies a policy's rules to measured tensors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from tensorcheck.core import globs, words
from tensorcheck.core.report import Entry, Finding, Report
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.jobs.inputs import Selected
from tensorcheck.jobs.policy import Policy, Rule
from tensorcheck.jobs.structure import zero_rows
from tensorcheck.measure.engine import Engine, Failure


def matching(policy: Policy, rule: Rule, selected: Sequence[Selected]) -> Iterator[tuple[Selected, Tensor]]:
    """Each tensor that a rule covers, under the first of its names that it does."""
    files = {file for file in {each.file for each in selected} if policy.covers_file(rule, file.path)}
    for each in selected:
        if each.file in files:
            for tensor in each.names:
                if rule.covers_name(tensor.name):
                    yield each, tensor
                    break


def apply_rules(
    policy: Policy,
    files: Sequence[TensorFile],
    selected: Sequence[Selected],
    entries: Mapping[Tensor, Entry],
    engine: Engine,
    report: Report,
) -> None:
    known = {"global_norm": report.body["totals"]["global_norm"]}
    if policy.max_global_norm is not None and not known["global_norm"] <= policy.max_global_norm:
        found, limit = (words.number(value, 9) for value in (known["global_norm"], policy.max_global_norm))
        message = f"the global norm is {found}, over {limit}"
        report.findings.append(
            Finding("global-norm", "error", None, None, f"{message}. --sort l2 shows the largest parts")
        )
    for rule in policy.rules:
        matched = list(matching(policy, rule, selected))
        report.findings += _absences(policy, rule, files, bool(matched))
        for condition in rule.conditions:
            if condition.is_global and (why := condition.failure(known)):
                report.findings.append(Finding("assert", rule.severity, None, None, why))
        for each, tensor in matched:
            for name, why in _violations(rule, tensor, entries[tensor] | known):
                report.findings.append(Finding(name, rule.severity, each.file.path, tensor.name, why))
        if "zero-rows" in rule.forbid:
            _find_zero_rows(
                rule, [pair for pair in matched if _may_have_zero_rows(rule, pair[1], entries[pair[1]])], engine, report
            )


def _absences(policy: Policy, rule: Rule, files: Sequence[TensorFile], matched: bool) -> Iterator[Finding]:
    covered = [file for file in files if policy.covers_file(rule, file.path)]
    # With paths from the command line, as a commit hook gives them, a rule's files may simply not be among them.
    if rule.required and (covered or policy.paths):
        names = [tensor.name for file in covered for tensor in file.tensors]
        for pattern in rule.tensors or ["*"]:
            if not any(globs.matches(name, pattern) for name in names):
                message = (
                    f"{rule.label} requires it, but there is no such tensor{words.suggestion(pattern, names[:5000])}"
                )
                yield Finding(
                    "required", rule.severity, covered[0].path if len(covered) == 1 else None, pattern, message
                )
    elif rule.label and not matched:
        source = policy.source if rule.label.startswith("rule") else None
        yield Finding("unused-rule", "warning", source, None, f"{rule.label} matches no tensor")


def _violations(rule: Rule, tensor: Tensor, entry: Entry) -> Iterator[tuple[str, str]]:
    for condition in rule.conditions:
        if not condition.is_global and (why := condition.failure(entry)):
            yield "assert", why
    if rule.dtypes and tensor.dtype not in rule.dtypes:
        yield "dtype", f"the dtype is {tensor.dtype}, not {words.listing(list(map(str, rule.dtypes)), last='or')}"
    if rule.shape is not None and not _fits(tensor.shape, rule.shape):
        yield "shape", f"the shape is {words.shape(tensor.shape)}, not {words.shape(rule.shape)}"
    if (
        "all-zero" in rule.forbid
        and _is_measurement(rule, tensor)
        and 0 < entry["zeros"] == tensor.size - entry["missing"] - entry["unwritten"]
    ):
        yield "all-zero", "every value is zero"


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        other in ("*", length) for length, other in zip(shape, wanted, strict=True)
    )


def _is_measurement(rule: Rule, tensor: Tensor) -> bool:
    """Zero is an ordinary value for a counter or an index, unless the rule names it."""
    return tensor.name in rule.tensors or (tensor.dtype.inexact and tensor.role in ("data", "optimizer"))


def _may_have_zero_rows(rule: Rule, tensor: Tensor, entry: Entry) -> bool:
    return (
        len(tensor.shape) > 1 and _is_measurement(rule, tensor) and 0 < tensor.size <= entry["zeros"] * tensor.shape[0]
    )


def _find_zero_rows(rule: Rule, matched: Sequence[tuple[Selected, Tensor]], engine: Engine, report: Report) -> None:
    for (each, tensor), found in zip(matched, engine.attempt(partial(zero_rows, t) for _, t in matched), strict=True):
        if isinstance(found, Failure):
            report.errors.append(each.problem(found.message))
        elif found[0]:
            rows = ", ".join(map(str, found[1])) + ", …" * (found[0] > len(found[1]))
            message = f"{found[0]:,} of {words.count(tensor.shape[0], 'row')} all zero: {rows}"
            report.findings.append(Finding("zero-rows", rule.severity, each.file.path, tensor.name, message))
