"""Finds layouts that would each pass, but that cannot be right together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tensorcheck.features.diff.compared import Cause, Compared
from tensorcheck.features.diff.families import Families, family_of
from tensorcheck.features.diff.rules import Doubt
from tensorcheck.features.diff.values.layouts import LAYOUTS, squeezed
from tensorcheck.features.diff.values.modules import swapped_in_a_graph
from tensorcheck.features.diff.values.sketch import Sketches

_PARAMETER = re.compile(r"[./](weight|kernel|bias)$")
_QUERY = re.compile(r"(?<![a-z])(w?)q(uery)?(?![a-z])")
_NORM = re.compile(r"norm|(?<![a-z])ln(?![a-z])", re.IGNORECASE)


def departure(step: str, steps: Sequence[str], others: str = "the rest of its family") -> Cause:
    return Cause(step, f"unlike {others}, it is {'' if step in steps else 'not '}{LAYOUTS[step]}")


def with_inconsistencies(pairs: Sequence[Compared], sketches: Sketches) -> list[Compared]:
    """Gives the pairs that are at odds with others a cause, which fails them."""
    measured = [pair for pair in pairs if pair.difference and not pair.differs]
    found = (
        *_odd_in_a_family(measured, 0),
        *_odd_in_a_family(measured, 1),
        *_odd_heads(measured),
        *_odd_biases(measured, sketches),
        *swapped_in_a_graph(measured, sketches),
    )
    causes = {id(pair): cause for pair, cause in (*found, *_odd_on_their_own(measured))}
    return [pair._replace(cause=causes[id(pair)]) if id(pair) in causes else pair for pair in pairs]


def _head_of(pair: Compared) -> int:
    return pair.layout.head if pair.layout else 0


def _odd_on_their_own(pairs: Sequence[Compared]) -> Iterator[tuple[Compared, Cause]]:
    for pair in pairs:
        a, b = squeezed(pair.a.tensor.shape), squeezed(pair.b.tensor.shape)
        if pair.steps == ["reshaped"] and a != b and sorted(a) == sorted(b):
            yield pair, Cause("reshaped", "it has the shape of a transpose, but was only reshaped")
        elif "offset" in pair.steps and pair.name.endswith("bias") and pair.name_in_b.endswith("bias"):
            yield pair, Cause("offset", "it is off by one, and is a bias")


def _odd_in_a_family(pairs: Sequence[Compared], side: int) -> Iterator[tuple[Compared, Cause]]:
    """Serial names, as ONNX has, form no family. But their counterparts may, in A (side 0) or in B (side 1)."""
    families, members = (
        Families({(pair.name, pair.name_in_b)[side] for pair in pairs}),
        defaultdict[str, dict[str, Compared]](dict),
    )
    for pair in pairs:
        own, other = (pair.name_in_b, pair.name) if side else (pair.name, pair.name_in_b)
        if family_of(other) == other and len(squeezed(pair.b.tensor.shape)) > 1:
            members[families.places[own]][own] = pair
    for family in (list(each.values()) for each in members.values()):
        steps = [frozenset(pair.steps) - {"reshaped"} for pair in family]
        [(usual, _)] = Counter(steps).most_common(1)
        yield from (
            (pair, departure(min(own ^ usual), pair.steps))
            for pair, own in zip(family, steps, strict=True)
            if own != usual
        )


def _odd_heads(pairs: Sequence[Compared]) -> Iterator[tuple[Compared, Cause]]:
    """The queries and keys of one attention have heads of one size. The queries have the most of them."""
    attentions = defaultdict(list)
    for pair in filter(_head_of, pairs):
        attentions[re.sub(r"[^./]*$", "", _PARAMETER.sub("", pair.name_in_b))].append(pair)
    for own in attentions.values():
        head = _head_of(max(own, key=lambda pair: pair.views[0].size))
        for pair in (pair for pair in own if _head_of(pair) != head):
            text = f"it is interleaved in heads of {abs(_head_of(pair))}, but its layer in heads of {abs(head)}"
            yield pair, Cause("rotary", text)


def _odd_biases(pairs: Sequence[Compared], sketches: Sketches) -> Iterator[tuple[Compared, Cause]]:
    """A bias must have its weight's rows in the same order. That shows only if its values differ."""
    modules = {
        (_PARAMETER.sub("", pair.name), _PARAMETER.sub("", pair.name_in_b), pair.name.endswith("bias")): pair
        for pair in pairs
    }
    for (*module, is_bias), bias in modules.items():
        weight = modules.get((module[0], module[1], False))
        profiles = sketches[bias.b.tensor].profiles.values()
        if not (is_bias and weight and any(len(set(values.tolist())) > 1 for values in profiles)):
            continue
        if _head_of(bias) != _head_of(weight):
            yield bias, departure("rotary", bias.steps, "its weight")
        elif _starts_of(bias) != _starts_of(weight):
            yield bias, Cause("part", "it is fused in another order than its weight")


def _starts_of(pair: Compared) -> list[bool]:
    """Whether it comes first, and whether last, in what holds it on each side."""
    cuts = pair.layout.cuts if pair.layout and pair.layout.cuts and "part" in pair.steps else ()
    return [is_at_end for cut in cuts for is_at_end in (cut.start == 0, cut.stop == cut.lines.length)]


def doubts(pairs: Sequence[Compared]) -> Iterator[Doubt]:
    """What only the tensors' names suggest to be wrong. Each kind is reported once."""
    by_name = {pair.name_in_b: pair for pair in pairs if pair.difference}
    twins = (
        (pair, by_name.get(_QUERY.sub(lambda found: f"{found[1]}k{'ey' * bool(found[2])}", name)))
        for name, pair in by_name.items()
    )
    for query, key in twins:
        if key and len(query.views[0].shape) > 1 and bool(_head_of(query)) != bool(_head_of(key)):
            plain, other = (key, query) if _head_of(query) else (query, key)
            yield Doubt(plain, f"it has no rotary interleaving, though {other.name} has")
            break
    norms = [pair for name, pair in by_name.items() if _NORM.search(name) and not name.endswith("bias")]
    shifted = [pair for pair in norms if "offset" in pair.steps]
    if 0 < len(shifted) < len(norms):
        is_usual = 2 * len(shifted) > len(norms)
        odd = next(pair for pair in norms if ("offset" in pair.steps) != is_usual)
        yield Doubt(odd, departure("offset", odd.steps, "most norms").text)
