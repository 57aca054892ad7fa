"""Runs a diff: pairs the tensors of two sides, compares each pair, and judges what differs."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorcheck.arrays.numerics.difference import Difference
from tensorcheck.core import locations, words
from tensorcheck.core.findings import Fate, Finding, Item, failed, having
from tensorcheck.core.selection import Selected, Selection
from tensorcheck.core.tensor import Labels
from tensorcheck.features.diff import ties
from tensorcheck.features.diff.causes import with_causes
from tensorcheck.features.diff.compare import compare
from tensorcheck.features.diff.compared import Compared, Unpaired
from tensorcheck.features.diff.coverage import Coverage, bits_per_weight, is_implied
from tensorcheck.features.diff.names import Side, match_by_name, prefix_advice
from tensorcheck.features.diff.request import Request
from tensorcheck.features.diff.results import Diff, DiffTotals, entry_of, relative_l2_of
from tensorcheck.features.diff.rules import SAME_NONFINITE, ComparedLabels
from tensorcheck.features.diff.settings import different_settings, unreadable_settings
from tensorcheck.features.diff.times import are_comparable
from tensorcheck.features.diff.values.consistency import departure, doubts, with_inconsistencies
from tensorcheck.features.diff.values.layouts import LAYOUTS, aligned
from tensorcheck.features.diff.values.pairing import plans_for
from tensorcheck.features.diff.values.sketch import Sketches
from tensorcheck.features.diff.view import view_of
from tensorcheck.files.formats.common.rules import PYTHON_FLOAT
from tensorcheck.inspection.inputs import open_paths
from tensorcheck.measure import Engine
from tensorcheck.policy import DiffPolicy, Policy, build_report, judge
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime

MIN_COMMON_SHARE = 0.5
_SORT_KEYS: dict[str | None, Callable[[Compared, Difference], Any]] = {
    # Without --sort: pairs of different shapes, then those that fail, each by NaN or Inf on one side and then by error.
    None: lambda pair, found: (
        pair.difference is not None,
        not pair.differs,
        -found.unmatched.total,
        -found.relative_l2,
    ),
    "relative_l2": lambda pair, found: -found.relative_l2,
    "cosine": lambda pair, found: 1 if found.cosine is None else found.cosine,
    "max_absolute": lambda pair, found: -found.absolute.error,
    "max_relative": lambda pair, found: -found.relative.error,
    "different": lambda pair, found: -found.total,
    "name": lambda pair, found: pair.name,
    "file": lambda pair, found: not pair.differs,  # The first row is then where two dumps begin to differ.
}


def run(request: Request, runtime: Runtime) -> Report[Diff]:
    policy, engine = request.diff_policy(), runtime.engine
    a, b = (list(side) if isinstance(side, Iterator) else side for side in (request.a, request.b))
    return _diff(
        _open_side("a", a, b, policy.selection, engine), _open_side("b", b, a, policy.selection, engine), policy, engine
    )


def _open_side(label: str, own: Any, other: Any, selection: Selection, engine: Engine) -> Side:
    if isinstance(own, str | os.PathLike):
        path = locations.location(os.fspath(own))
        return Side(path, open_paths([path], selection, engine))
    from tensorcheck.features.diff.in_memory import side_in_memory

    return side_in_memory(label, own, other, selection)


def _diff(a: Side, b: Side, policy: DiffPolicy, engine: Engine) -> Report[Diff]:
    in_a, in_b, inventory, notes = match_by_name(a, b, policy.prefixes, policy.renames)
    notes += [*ties.add_tied_names(in_b, in_a, b.label), *ties.add_tied_names(in_a, in_b, a.label)]
    sketches = Sketches(engine)
    pairs = _pairs_by_values(in_a, in_b, b.label, sketches) if policy.match == "values" else _pairs(in_a, in_b, b.label)
    pairs = [_with_tolerances(pair, policy) for pair in pairs]
    coverage = Coverage(in_a, in_b, pairs)
    unpaired = coverage.unpaired(a.label, b.label)
    inventory += [_fate_of_unpaired(each, policy) for each in unpaired]
    quantizations = _quantizations(in_a), _quantizations(in_b)
    mismatches = _mismatches(unpaired, policy, *quantizations)
    if having(Fate.FAILED, inventory):
        mismatches = unpaired = []  # A tensor may only seem to be missing, because its file cannot be read.
    else:
        inventory += _errors_if_too_little(pairs, coverage, bool(unpaired), bool(mismatches), policy)

    compared = with_causes(compare(pairs, policy, engine, inventory), in_b, sketches)
    if policy.match == "values":
        compared = with_inconsistencies(compared, sketches)
    compared.sort(key=lambda pair: _SORT_KEYS[policy.order](pair, pair.difference or Difference()))
    settings = different_settings(a.inputs, b.inputs, b.label, policy.flag_tolerances.overriding(policy.tolerances))
    inventory += unreadable_settings(a.inputs, b.inputs)
    for side in (a, b):
        inventory += side.inputs.changed_or_corrupt(engine, inventory)
    unused_rules = [rule for rule in policy.rules if not any(pair.matches(rule.tensors) for pair in pairs)]
    judging = Policy(policy.allow, strict=policy.strict, source=policy.source)
    findings = _header_findings(a, b) + judge(
        [*mismatches, *compared, *doubts(compared), *settings, *_labels_to_compare(compared), *unused_rules], judging
    )
    notes += _coverage_notes((a, b), unpaired, mismatches, quantizations[0] | quantizations[1])
    notes += _advice_on_folding(mismatches, a)
    if policy.match == "names":
        notes += prefix_advice(unpaired) or _advice_to_match_values(unpaired, compared)
    report = build_report(
        "diff",
        _body(a, b, compared, coverage, policy),
        inventory,
        findings,
        a.inputs.notes + b.inputs.notes + notes,
        judging,
    )
    return report.shown_with(view_of(compared))


def _pairs(in_a: Mapping[str, Selected], in_b: Mapping[str, Selected], label: str) -> list[Compared]:
    return [
        Compared(name, each, in_b[name], label, name, (each.tensor, in_b[name].tensor))
        for name, each in in_a.items()
        if name in in_b
    ]


def _pairs_by_values(
    in_a: Mapping[str, Selected], in_b: Mapping[str, Selected], label: str, sketches: Sketches
) -> list[Compared]:
    """A fused tensor of A has a pair for each of its parts."""
    pairs = []
    for name, plan in plans_for(in_a, in_b, sketches).items():
        for part in plan:
            a, b = in_a[name], in_b[part.name]
            views = aligned(a.tensor, b.tensor, part.layout) if part.distance < math.inf else (a.tensor, b.tensor)
            steps = part.layout.steps(a.tensor.shape, b.tensor.shape)
            cause = departure(part.departure, steps) if part.departure else None
            pairs.append(Compared(name, a, b, label, part.name, views, part.layout, cause=cause))
    return pairs


def _errors_if_too_little(
    pairs: Sequence[Compared], coverage: Coverage, has_unpaired: bool, has_mismatches: bool, policy: DiffPolicy
) -> list[Item]:
    if not (pairs or has_mismatches):
        cause = f"the two sides share no {policy.match.removesuffix('s')}" if has_unpaired else "no tensor is selected"
        return [failed(None, None, f"nothing to compare: {cause}")]
    if policy.common and (share := coverage.share(pairs)) < MIN_COMMON_SHARE:
        message = f"--common covers only {words.percent(share, 1)} of the smaller side's values"
        return [failed(None, None, f"{message}. To compare so few on purpose, name them with --include")]
    return []


def _advice_to_match_values(unpaired: Sequence[Unpaired], compared: Sequence[Compared]) -> list[str]:
    advice = "To pair tensors by their contents, through transposes and the like, pass --match values"
    if len({each.is_reference for each in unpaired}) == 2:
        return [f"The names do not match. {advice}"]
    return [advice] if any(pair.cause and pair.cause.name in LAYOUTS for pair in compared) else []


def _advice_on_folding(mismatches: Sequence[Unpaired], a: Side) -> list[str]:
    lacks_batch_norm = any(each.is_reference and each.name.endswith(".running_var") for each in mismatches)
    if not (lacks_batch_norm and any(file.format == "onnx" for file in a.inputs.files)):
        return []
    return [
        "The exporter may have folded the batch norms into the convolutions, which changes their weights. "
        "Then compare with a source that is folded too, as by torch.fx.experimental.optimization.fuse"
    ]


def _with_tolerances(pair: Compared, policy: DiffPolicy) -> Compared:
    """Flags come first, then the last rule that matches the tensor, and then the policy's general tolerances."""
    from_file = next(
        (rule.tolerances for rule in reversed(policy.rules) if pair.matches(rule.tensors)), policy.tolerances
    )
    return pair._replace(
        tolerances=policy.flag_tolerances.overriding(from_file), flag_tolerances=policy.flag_tolerances
    )


def _quantizations(side: Mapping[str, Selected]) -> set[str]:
    return {each.tensor.encoded.label for each in side.values() if each.tensor.encoded and each.tensor.is_quantized}


def _mismatches(
    unpaired: Sequence[Unpaired], policy: DiffPolicy, quantized_a: set[str], quantized_b: set[str]
) -> list[Unpaired]:
    """The unpaired tensors that fail the diff. Scales of activations do only if both sides are quantized alike."""
    if policy.common:
        return []
    expects_same_scales = quantized_a and quantized_a == quantized_b
    if policy.match == "values":
        return [each for each in unpaired if not is_implied(each.selected)]
    return [each for each in unpaired if expects_same_scales or each.selected.tensor.role != "encoding"]


def _fate_of_unpaired(unpaired: Unpaired, policy: DiffPolicy) -> Item:
    """Codes that cannot be decoded keep another name than their values would have, so --common would hide them."""
    path, tensor = unpaired.selected.file.path, unpaired.selected.tensor
    if tensor.is_opaque and (policy.common or any(policy.flag_tolerances) or any(policy.tolerances)):
        return Item(Fate.NOT_READ, path, unpaired.name, f"it is {tensor.encoding}")
    return Item(Fate.LEFT_OUT, path, unpaired.name, "it has no counterpart")


def _header_findings(a: Side, b: Side) -> list[Finding]:
    """What the readers found on both sides. A Python NaN that both have is only a warning, as in a tensor."""
    in_a, in_b = a.inputs.findings, b.inputs.findings
    nans_in_a, nans_in_b = ({each.tensor for each in side if each.rule is PYTHON_FLOAT} for side in (in_a, in_b))

    def is_shared(finding: Finding) -> bool:
        return finding.rule is PYTHON_FLOAT and finding.tensor in nans_in_a and finding.tensor in nans_in_b

    return [finding for finding in in_a + in_b if not is_shared(finding)] + [
        SAME_NONFINITE.finding(each.file, each.tensor, f"{each.message}, the same on both sides", kinds=each.kinds)
        for each in filter(is_shared, in_a)
    ]


def _labels_to_compare(compared: Sequence[Compared]) -> Iterator[ComparedLabels]:
    """The units, dimensions and attributes of each compared tensor, and once those of each group above it."""
    labels = {file: file.labels() for file in {side.file for pair in compared for side in (pair.a, pair.b)}}
    done = set()
    for pair in compared:
        a, b, names = pair.a.file, pair.b.file, (pair.a.tensor.name, pair.b.tensor.name)
        while labels[a] and labels[b] and (a, b, names) not in done:
            done.add((a, b, names))
            in_a, in_b = labels[a].get(names[0], Labels()), labels[b].get(names[1], Labels())
            are_times = names[0] == pair.a.tensor.name and are_comparable(*pair.views)
            yield ComparedLabels(a.path, names[0], in_a, in_b, pair.other_side, a.format == b.format, are_times)
            names = names[0].rpartition("/")[0], names[1].rpartition("/")[0]


def _coverage_notes(
    sides: Sequence[Side], unpaired: Sequence[Unpaired], mismatches: Sequence[Unpaired], quantizations: set[str]
) -> list[str]:
    """The notes on what was not compared, or not as it is stored."""
    ignored = {each.name for each in unpaired} - {each.name for each in mismatches}
    lists = [
        ("On one side only, and not compared", sorted(ignored)),
        ("Quantized tensors are compared by their values", sorted(quantizations)),
    ]
    for side in sides:
        skipped = [item.tensor or "" for file in side.inputs.files for item in file.skipped]
        lists.append((f"Not compared in {side.label}, as they are not numbers", skipped))
    return [f"{title}: {words.listing(items)}" for title, items in lists if items]


def _body(a: Side, b: Side, compared: Sequence[Compared], coverage: Coverage, policy: DiffPolicy) -> Diff:
    measured = [pair for pair in compared if pair.difference]
    totals = DiffTotals(
        tensors=len(measured),
        elements=sum(pair.views[0].size for pair in measured),
        different=sum(pair.differs for pair in measured),
        share_compared=coverage.share(measured),
        relative_l2=relative_l2_of(measured),
        bits_per_weight=[bits_per_weight(pair.a for pair in measured), bits_per_weight(pair.b for pair in measured)],
    )
    entries = [entry_of(pair) for pair in compared if pair.difference or (pair.cause and pair.cause.text)]
    return Diff(a.label, b.label, totals, entries, policy.source)
