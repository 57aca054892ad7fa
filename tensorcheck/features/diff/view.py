"""How a comparison is shown."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from tensorcheck.core import words
from tensorcheck.features.diff.compared import Compared
from tensorcheck.features.diff.coverage import bits_per_weight
from tensorcheck.features.diff.families import family_of
from tensorcheck.features.diff.results import Diff, DiffEntry, DiffTotals, WorstValue, relative_l2_of
from tensorcheck.policy import Tolerances
from tensorcheck.report import Report, tensor_table
from tensorcheck.report.page import BLANK, Column, Page, Span, Table, View, ViewOptions, dim, first, line, more, row

MAX_DETAILED_TENSORS = 3  # More failing tensors are shown as a table.
VALUE_DIGITS = range(9, 18)  # Two values get the fewest digits that tell them apart. 17 do for any two doubles.
_MISMATCHES = {
    "extra": "only in A",
    "missing": "only in B",
    "shape": "of another shape",
    "encoding": "with another encoding",
}
_FAMILY_COLUMNS = [
    Column("family", left=True),
    Column("tensors", drop_order=2),
    Column("error"),
    Column("worst"),
    Column("bits", drop_order=1),
    Column("matched", left=True, drop_order=3),
]
_DEFAULT_LIMIT = "none, but for the rounding between two types"
_COLUMNS = [
    Column("tensor", left=True),
    Column("shape", left=True, drop_order=2),
    Column("relative L2"),
    Column("cosine"),
    Column("largest error", drop_order=1),
]


def view_of(compared: Sequence[Compared]) -> View:
    """The view of one diff. Its headline gives a tolerance, which the report's body does not hold."""
    return View(
        partial(summary, worst_error=_worst_error(compared) + _layouts_undone(compared)),
        partial(coverage, compared=compared),
        partial(details, compared=compared),
    )


def _worst_error(compared: Sequence[Compared]) -> str:
    """The largest error beside its limit. If tensors have limits of different kinds, the first kind below is shown."""
    errors = [(pair.tolerances, found) for pair in compared if (found := pair.difference) and found.absolute.error]
    if not errors:
        return "all values are equal"
    if by_norm := [(found.relative_l2, given.max_rel_l2) for given, found in errors if given.max_rel_l2 is not None]:
        error, limit = max(by_norm)
        return f"worst relative L2 error {words.percent(error, 1)}, limit {words.percent(limit, 1)}"
    if by_value := [(given, found) for given, found in errors if given.is_per_element]:
        given, found = max(by_value, key=lambda item: item[1].absolute.error)
        return f"worst error {found.absolute.error:.3g}, within {_atol_and_rtol(given)}"
    return f"worst relative L2 error {words.percent(max(each.relative_l2 for _, each in errors), 1)}, from rounding"


def _atol_and_rtol(given: Tolerances) -> str:
    return f"atol {given.atol or 0:g} and rtol {given.rtol or 0:g}"


def _layouts_undone(compared: Sequence[Compared]) -> str:
    """Only the user knows whether the export's runtime expects these layouts, so the headline names them."""
    steps = sorted({step for pair in compared for step in pair.steps})
    return f"; layout: {', '.join(steps)}" if steps else ""


def summary(report: Report[Diff], worst_error: str) -> str:
    totals, rules = report.body.totals, Counter(finding.rule.name for finding in report.findings)
    parts = [f"{totals.different:,} of {words.count(totals.tensors, 'tensor')} different"] if totals.different else []
    parts += [f"{rules[rule]:,} {label}" for rule, label in _MISMATCHES.items() if rules[rule]]
    parts += [f"{words.count(rules['setting'], 'setting')} different"] if rules["setting"] else []
    if parts or not totals.tensors:
        return ", ".join(parts)
    if others := sum(finding.rule.name != "same-nonfinite" for finding in report.failures):
        return f"{words.count(others, 'other check')} failed, though the values pass"
    if shared := rules["same-nonfinite"]:
        return f"the same NaN or Inf on both sides in {words.count(shared, 'tensor')}, and otherwise {worst_error}"
    return worst_error


def coverage(report: Report[Diff], compared: Sequence[Compared]) -> Page:
    body = report.body
    counts = f"{words.count(body.totals.tensors, 'tensor')}, {words.count(body.totals.elements, 'value')}"
    types = sorted({" with ".join(entry.dtypes) for entry in body.tensors if len(set(entry.dtypes)) > 1})
    has_both_limits = any(
        pair.tolerances.is_per_element and pair.tolerances.max_rel_l2 is not None for pair in compared
    )
    limits = _element_limits(compared) if body.totals.different or has_both_limits else ""  # Else the headline has it.
    return [
        *(
            [line(_overall(body.totals, compared))]
            if body.totals.relative_l2 or 0 < body.totals.share_compared < 1
            else []
        ),
        dim(f"Compared {counts}{f' ({words.listing(types)})' if types else ''}"),
        *([dim(f"Tolerance: {limits}")] if limits else []),
        dim(f"A is {body.a}, B is {body.b}"),
        *([dim(f"Policy: {body.config}")] if body.config else []),
    ]


def _element_limits(compared: Sequence[Compared]) -> str:
    """The tolerances for single values. A limit on the relative L2 error is in the line of `_overall`."""
    limits = (
        _atol_and_rtol(given) if given.is_per_element else _DEFAULT_LIMIT
        for given in dict.fromkeys(pair.tolerances for pair in compared)
        if given.is_per_element or given.max_rel_l2 is None
    )
    return "; or ".join(dict.fromkeys(limits))


def _overall(totals: DiffTotals, compared: Sequence[Compared]) -> str:
    """What a release note needs."""
    parts = [f"relative L2 error {words.percent(totals.relative_l2, 1)}"]
    parts.append(f"{words.percent(totals.share_compared, 1)} of the values compared")
    in_a, in_b = totals.bits_per_weight
    if in_a and in_b and in_a != in_b:
        parts.append(f"{in_a:.3g} bits for each weight ({in_b:.3g} in B)")
    if limits := sorted({limit for pair in compared if (limit := pair.tolerances.max_rel_l2) is not None}):
        parts.append(f"limit {words.listing([words.percent(limit, 1) for limit in limits], last='or')} for each tensor")
    return f"Overall: {', '.join(parts)}"


def details(report: Report[Diff], options: ViewOptions, compared: Sequence[Compared]) -> Page:
    sections = _families(compared, options), _tensors(report, options)
    return [*sections[0], *[BLANK] * all(sections), *sections[1]]


def _families(compared: Sequence[Compared], options: ViewOptions) -> Page:
    """A row for each family of tensors, the worst first, if some family has several layers."""
    families = defaultdict(list)
    for pair in (pair for pair in compared if pair.difference and pair.a.tensor.role != "constant"):
        with_layers = (name for name in (pair.name, pair.name_in_b) if family_of(name) != name)
        families[family_of(next(with_layers, pair.name))].append(pair)
    is_matched = any(pair.layout for pair in compared)
    if all(len(pairs) == 1 for pairs in families.values()) or not (is_matched or relative_l2_of(compared)):
        return []
    rows = [
        row(
            family,
            f"{len(pairs):,}",
            words.percent(relative_l2_of(pairs), 1),
            words.percent(max(relative_l2_of([pair]) for pair in pairs), 1),
            words.number(bits_per_weight(pair.a for pair in pairs), 3),
            *[_counterparts(pairs, family)] * is_matched,
        )
        for family, pairs in first(list(families.items()), options)
    ]
    return [Table(_FAMILY_COLUMNS[: len(rows[0])], rows), *more(list(families), "row", options)]


def _counterparts(pairs: Sequence[Compared], family: str) -> str:
    names = [name for name in dict.fromkeys(family_of(pair.name_in_b) for pair in pairs) if name != family]
    steps = dict.fromkeys(step for pair in pairs for step in pair.steps)
    return ", ".join(filter(None, [words.listing(names, most=2), *steps]))


def _tensors(report: Report[Diff], options: ViewOptions) -> Page:
    unequal = [entry for entry in report.body.tensors if entry.max_absolute]
    failing = {finding.tensor for finding in report.failures}
    # If all pass, the one with the largest error.
    shown = [entry for entry in unequal if entry.name in failing] or unequal[:1]
    if len(shown) > MAX_DETAILED_TENSORS or (len(unequal) > 1 and not failing):
        return _table(shown if failing else unequal, options)
    page: Page = []
    for entry in first(shown, options):
        overall = f"relative L2 error {words.number(entry.relative_l2, 3)}, cosine {_cosine(entry)}"
        page += [
            line(Span(entry.name, "bold"), f"  {words.shape(entry.shape)}, {overall}"),
            line(f"largest absolute error {_worst_value_text(entry.max_absolute)}", indent=2),
            line(f"largest relative error {_worst_value_text(entry.max_relative)}", indent=2),
        ]
    return page + more(shown, "tensor", options)


def _table(entries: Sequence[DiffEntry], options: ViewOptions) -> Page:
    rows = [
        row(
            entry.name,
            words.shape(entry.shape),
            words.number(entry.relative_l2, 3),
            _cosine(entry),
            words.number(entry.max_absolute.error if entry.max_absolute else 0, 3),
        )
        for entry in first(entries, options)
    ]
    return [Table(_COLUMNS, rows), *more(entries, "tensor", options)]


def _cosine(entry: DiffEntry) -> str:
    return "undefined" if entry.cosine is None else f"{entry.cosine:.6f}"


def _worst_value_text(worst: WorstValue | None) -> str:
    if worst is None:
        return "0"
    texts = [(tensor_table.value_text(worst.a, n), tensor_table.value_text(worst.b, n)) for n in VALUE_DIGITS]
    a, b = next(((a, b) for a, b in texts if a != b), texts[0])
    return f"{words.number(worst.error, 3)} at {words.index(worst.index_)}: {a} in A, {b} in B"
