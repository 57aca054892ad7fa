"""Decides which tensors of B each tensor of A is compared with, and in what layout."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

import numpy as np

from tensorcheck.core import boxes
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import ReadError
from tensorcheck.core.selection import Selected
from tensorcheck.core.source import Fetcher
from tensorcheck.core.tensor import Tensor
from tensorcheck.features.diff.families import Families, family_of, numbers_in
from tensorcheck.features.diff.values.layouts import Cut, Layout, Lines, squeezed
from tensorcheck.features.diff.values.search import NEAR, Index, Part, distance_in, is_sure
from tensorcheck.features.diff.values.sketch import MAX_LINES, Sketch, Sketches, real_values
from tensorcheck.files.formats.common.views import Reshaped
from tensorcheck.files.formats.discover import natural_key
from tensorcheck.measure import read_block

_FIRST_VALUES = 256  # A tensor that is only reshaped is recognised by these.
_MAX_LEFT_OVER = 64  # With more unmatched tensors of one size than this, a guess at their counterparts helps nobody.

Plan = Sequence[Part]  # What one tensor of A is made of.


class _Side:
    def __init__(self, selected: Mapping[str, Selected], other: Mapping[str, Selected], sketches: Sketches) -> None:
        self.tensors = {name: each.tensor for name, each in selected.items()}
        # The small ones go first, so that no tensor is taken for a part of another while it has an equal of its own.
        free = [name for name, each in self.tensors.items() if name not in other and each.role != "encoding"]
        self.free = sorted(free, key=lambda name: (self.tensors[name].size, natural_key(name)))
        self.families = Families(selected)
        self.sketches = {name: sketches[each] for name, each in self.tensors.items()}
        self.is_graph = any(each.file.format == "onnx" for each in selected.values())

    def index(self, names: Sequence[str]) -> Index:
        return Index({name: self.sketches[name] for name in names}, self.families.layers)


def plans_for(in_a: Mapping[str, Selected], in_b: Mapping[str, Selected], sketches: Sketches) -> dict[str, Plan]:
    """For each tensor of A that has a counterpart. A part may have a layout that does not fit the two shapes."""
    sketches.make(each.tensor for side in (in_a, in_b) for each in side.values())
    pairing = _Pairing(_Side(in_a, in_b, sketches), _Side(in_b, in_a, sketches))
    pairing.match_equal_names()
    pairing.match_tensors_of_a()
    pairing.match_tensors_of_b()
    pairing.match_by_flat_values()
    pairing.impose_families()
    pairing.match_equal_tensors_of_a_graph()
    pairing.guess_the_rest()
    return {name: pairing.plans[name] for name in in_a if name in pairing.plans}


class _Pairing:
    def __init__(self, a: _Side, b: _Side) -> None:
        self.a, self.b = a, b
        self.plans: dict[str, Plan] = {}

    def _unused_in_b(self) -> list[str]:
        used = {part.name for plan in self.plans.values() for part in plan}
        return [name for name in self.b.free if name not in used]

    def _unmatched_in_a(self) -> list[str]:
        return [name for name in self.a.free if name not in self.plans]

    def match_equal_names(self) -> None:
        for name in self.a.tensors.keys() & self.b.tensors.keys():
            a, b = self.a.tensors[name], self.b.tensors[name]
            found = layout_between(a, self.a.sketches[name], b, self.b.sketches[name])
            self.plans[name] = [Part(name, found.layout, found.distance) if found else _unexplained(name)]

    def match_tensors_of_a(self) -> None:
        """Those that equal a tensor of B, or several that are fused."""
        index, latest = self.b.index(self.b.free), dict[str, Plan]()
        for name in self.a.free:
            place, layer = self.a.families.places[name], self.a.families.layers[name]
            plan = self._as_in_another_layer(name, latest.get(place, ())) or index.parts_of(
                self.a.sketches[name], layer
            )
            for part in plan:
                index.mark_used(part.name)
            if plan:
                latest[place] = self.plans[name] = self._with_parts_in_order(plan, self.b)

    def _as_in_another_layer(self, name: str, plan: Plan) -> Plan:
        """It spares the search, so that time grows linearly. Norms are too much alike to be taken on trust."""
        sketch, found = self.a.sketches[name], []
        for part in plan if len(squeezed(sketch.shape)) > 1 else ():
            other = self.b.families.in_layer(part.name, self.a.families.layers[name])
            if other is None or other in self.a.tensors:
                return ()
            found.append(Part(other, part.layout, distance_in(part.layout, sketch, self.b.sketches[other])))
        return found if all(part.distance <= NEAR for part in found) else ()

    def match_tensors_of_b(self) -> None:
        """Those that A has split, stripped of their padding, or stored once for several."""
        if unused := self._unused_in_b():
            index = self.a.index(self.a.free)
            for name, plan in self.plans.items():
                if name not in self.b.tensors and max(part.distance for part in plan) == 0:
                    index.mark_used(name)
            for name in unused:
                self._adopt(name, index.parts_of(self.b.sketches[name], self.b.families.layers[name]), index)

    def _adopt(self, of_b: str, parts: Plan, index: Index) -> None:
        """`parts` are tensors of A. Each gives up a counterpart that it is further from."""
        for name, layout, gap, _ in self._with_parts_in_order(parts, self.a):
            earlier, part = self.plans.get(name, ()), Part(of_b, layout.flipped().simplest(), gap)
            if not earlier or gap < max(each.distance for each in earlier) / 2:
                self.plans[name] = [part]
            elif len(parts) == 1 and self._may_be_tied(name, of_b):
                self.plans[name] = [*earlier, part]
            index.mark_used(name)

    def _may_be_tied(self, of_a: str, of_b: str) -> bool:
        """As an embedding and the output layer may be."""
        has_layer = self.a.families.layers[of_a] is not None or self.b.families.layers[of_b] is not None
        return len(squeezed(self.a.tensors[of_a].shape)) > 1 and not has_layer

    def _with_parts_in_order(self, plan: Plan, side: _Side) -> Plan:
        """Layers or experts that are stacked into one tensor must be in the order of their numbers."""
        stacks, ordered = defaultdict(list), list(plan)
        for position, part in enumerate(plan):
            stacks[family_of(part.name), side.tensors[part.name].shape].append(position)
        for positions in stacks.values():
            names = [plan[position].name for position in positions]
            is_pair_of_projections = len(names) == 2 and not any(0 in numbers_in(name)[-1:] for name in names)
            for position, name in zip(
                positions, names if is_pair_of_projections else sorted(names, key=numbers_in), strict=True
            ):
                ordered[position] = plan[position]._replace(name=name)
        return ordered

    def match_by_flat_values(self) -> None:
        """Tensors that are reshaped across their rows, and vectors that are stacked."""
        unmatched, unused = self._unmatched_in_a(), self._unused_in_b()
        if not (unmatched and unused):
            return
        index = Index({name: _first_values(self.b.tensors[name]) for name in unused}, self.b.families.layers)
        for name in unmatched:
            if found := index.parts_of(_first_values(self.a.tensors[name]), self.a.families.layers[name]):
                self.plans[name] = [found[0]._replace(layout=Layout())]
                index.mark_used(found[0].name)
        for name, parts, _ in self._stacks_of_vectors(self.a, self._unmatched_in_a(), self.b, self._unused_in_b()):
            self.plans[name] = self._with_parts_in_order(parts, self.b)
        for name, parts, index in self._stacks_of_vectors(self.b, self._unused_in_b(), self.a, self._unmatched_in_a()):
            self._adopt(name, parts, index)

    def _stacks_of_vectors(
        self, own: _Side, names: Sequence[str], other: _Side, others: Sequence[str]
    ) -> Iterator[tuple[str, Plan, Index]]:
        vectors = [name for name in others if len(squeezed(other.tensors[name].shape)) == 1]
        index, lengths = other.index(vectors), {other.tensors[name].size for name in vectors}
        for name in names:
            tensor = own.tensors[name]
            if tensor.size <= MAX_LINES and len(tensor.shape) > 1 and tensor.size // (tensor.shape[0] or 1) in lengths:
                sketch = Sketch((tensor.size,), {Lines((tensor.size, 1), 0): _flat_values(tensor, tensor.size)}, [])
                if parts := index.parts_of(sketch):
                    for part in parts:
                        index.mark_used(part.name)
                    yield name, parts, index

    def impose_families(self) -> None:
        """Each tensor is compared with its own layer, as most of its family are. So one that departs fails."""
        members = defaultdict(list)
        for name in sorted(self.a.tensors, key=natural_key):
            if self.a.families.layers[name] is not None:
                members[self.a.families.places[name]].append(name)
        for names in members.values():
            numbered = [name for name in names if self._has_layers_on_both_sides(name)]
            if (
                not numbered
                or 2 * len(numbered) < sum(name in self.plans for name in names)
                or self._are_stacked(numbered)
            ):
                continue
            usual = _most_common({name: self._counterparts(name) for name in numbered})
            usual = _most_common({name: self._steps_of(name) for name in usual})
            layouts: dict[Hashable, dict[str, Hashable]] = defaultdict(dict)  # By the shapes, as layers may differ.
            for name in usual:
                layouts[self._shapes_in(name, self.plans[name])][name] = tuple(part.layout for part in self.plans[name])
            examples = {shapes: self.plans[_most_common(each)[0]] for shapes, each in layouts.items()}
            example, steps = self.plans[usual[0]], self._steps_of(usual[0])
            for name in names:
                self._impose(name, example, steps, examples)

    def _has_layers_on_both_sides(self, name: str) -> bool:
        plan = self.plans.get(name, ())
        is_known = bool(plan) and all(part.distance <= NEAR for part in plan)
        layers = {self.b.families.layers[part.name] for part in plan}
        return is_known and len(layers) == 1 and None not in layers

    def _are_stacked(self, names: Sequence[str]) -> bool:
        """Whether they are all parts of one tensor of B, whose number is then not a layer's."""
        parts = [self.plans[name][0] for name in names]
        is_one = len(parts) > 1 and len({part.name for part in parts}) == 1
        return is_one and all(part.layout.cuts and part.layout.cuts[1].is_part for part in parts)

    def _counterparts(self, name: str) -> Hashable:
        return tuple(self.b.families.places[part.name] for part in self.plans[name])

    def _steps_of(self, name: str) -> frozenset[str]:
        shape = self.a.tensors[name].shape
        steps = (part.layout.steps(shape, self.b.tensors[part.name].shape) for part in self.plans[name])
        return frozenset().union(*steps) - {"reshaped"}

    def _shapes_in(self, name: str, plan: Plan) -> Hashable:
        return self.a.tensors[name].shape, *(self.b.tensors[part.name].shape for part in plan)

    def _impose(self, name: str, usual: Plan, steps: frozenset[str], examples: Mapping[Hashable, Plan]) -> None:
        is_bound, own = name in self.b.tensors, self.plans.get(name, ())
        others = [name] if is_bound else [self._counterpart_in_layer(name, part.name, len(usual)) for part in usual]
        parts = [_unexplained(other) for other in others if other and (is_bound or other not in self.a.tensors)]
        if len(parts) < len(others):
            self.plans.pop(name, None)
        elif plan := examples.get(self._shapes_in(name, parts)):
            self.plans[name] = [Part(part.name, each.layout) for part, each in zip(parts, plan, strict=True)]
        elif [part.name for part in own if part.distance <= NEAR] == others:  # Its shapes do not fit the usual layout.
            departure = min(self._steps_of(name) ^ steps, default=None)
            self.plans[name] = [part._replace(departure=departure) for part in own]
        else:
            self.plans[name] = parts

    def _counterpart_in_layer(self, name: str, example: str, count: int) -> str | None:
        if count > 1:
            return self.b.families.in_layer(example, self.b.families.layer_for(example, name, self.a.families))
        return self.b.families.renumbered(example, name, self.a.families)

    def match_equal_tensors_of_a_graph(self) -> None:
        """A graph stores equal tensors once, such as the norms of a new model."""
        if self.a.is_graph:
            for name, part in _equal_tensors(self._unused_in_b(), self.b, self.a):
                own = Part(name, part.layout.flipped().simplest(), part.distance)
                self.plans[part.name] = [*self.plans.get(part.name, ()), own]
        if self.b.is_graph:
            self.plans |= {name: [part] for name, part in _equal_tensors(self._unmatched_in_a(), self.a, self.b)}

    def guess_the_rest(self) -> None:
        """A tensor that matches nothing is compared with one of its size that is left, to find out what went wrong."""
        left = defaultdict(list)
        for name in self._unused_in_b():
            left[self.b.tensors[name].size].append(name)
        usual = Counter(plan[0].layout.swaps_rows_and_columns for plan in self.plans.values() if plan[0].layout.cuts)
        for name in [*self._unmatched_in_a(), *self._second_copies()]:
            tensor, layer = self.a.tensors[name], self.a.families.layers[name]
            others = left[tensor.size] if tensor.role != "constant" else []
            if not others and name not in self.plans:
                others = [each for each in self._untied_matrices() if self.b.tensors[each].size == tensor.size]
                others = others if len(others) == 1 and self._may_be_tied(name, others[0]) else []
            guesses = [
                Part(other, layout)
                for other in others[: _MAX_LEFT_OVER + 1]
                if layer is None or self.b.families.layers[other] in (None, layer)
                for layout in _layouts_by_shape(tensor, self.b.tensors[other])
            ]
            if guesses and len(others) <= _MAX_LEFT_OVER:
                best = max(guesses, key=lambda part: self._likeness(name, part, usual[True] > usual[False]))
                self.plans[name] = [best]
                others.remove(best.name)

    def _untied_matrices(self) -> list[str]:
        return [name for name, layer in self.b.families.layers.items() if layer is None]

    def _second_copies(self) -> Iterator[str]:
        """Of several tensors that match the same one of B, all but the nearest, or the one most like it in name."""
        copies = defaultdict(list)
        for name, plan in self.plans.items():
            if len(plan) == 1 and not (plan[0].layout.cuts and plan[0].layout.cuts[1].is_part):
                copies[plan[0].name].append(name)
        for other, names in copies.items():
            if len(names) > 1:
                likeness = {name: SequenceMatcher(None, name, other).ratio() for name in names}
                nearest = min(self.plans[name][0].distance for name in names)
                is_far = {name: self.plans[name][0].distance > 2 * nearest for name in names}
                yield from sorted(names, key=lambda name: (is_far[name], -likeness[name]))[1:]

    def _likeness(self, name: str, part: Part, is_usually_transposed: bool) -> tuple[float, float, bool]:
        """A scaled tensor still points the same way."""
        own, theirs = (_normalized(each) for each in (self.a.sketches[name], self.b.sketches[part.name]))
        gap = distance_in(part.layout, own, theirs)
        is_usual = part.layout.swaps_rows_and_columns == is_usually_transposed
        return -min(gap, 1.0), SequenceMatcher(None, name, part.name).ratio(), is_usual


def _equal_tensors(names: Sequence[str], own: _Side, other: _Side) -> Iterator[tuple[str, Part]]:
    index = other.index([name for name, each in other.tensors.items() if names and each.role != "encoding"])
    for name in names:
        parts = index.parts_of(own.sketches[name])
        if len(parts) == 1 and is_sure(parts[0].distance, own.sketches[name]) and not parts[0].layout.offset:
            yield name, parts[0]


def _unexplained(name: str) -> Part:
    """The two are compared as they are, and fail if their shapes differ."""
    return Part(name, Layout(), np.inf)


def _most_common(choices: Mapping[str, Hashable]) -> list[str]:
    """The names that have made the most common choice."""
    [(winner, _)] = Counter(choices.values()).most_common(1)
    return [name for name, choice in choices.items() if choice == winner]


def _normalized(sketch: Sketch) -> Sketch:
    return sketch._replace(profiles={key: each / (np.linalg.norm(each) or 1) for key, each in sketch.profiles.items()})


def _layouts_by_shape(a: Tensor, b: Tensor) -> list[Layout]:
    shape, other = squeezed(a.shape), squeezed(b.shape)
    layouts = [Layout()] if shape == other else []
    if len(shape) == 2 and shape == other[::-1]:
        layouts.append(Layout((Cut.whole(Lines((shape[0], shape[1]), 0)), Cut.whole(Lines((other[0], other[1]), 1)))))
    return layouts


def _flat_values(tensor: Tensor, count: int) -> Array:
    try:
        block = read_block(Reshaped(tensor.source, (tensor.size,)), boxes.whole((count,)), Fetcher())
    except ReadError:  # The comparison will report it.
        return np.full(count, np.nan)
    return np.nan_to_num(real_values(block, tensor.dtype).astype(np.float64), nan=0, posinf=0, neginf=0)


def _first_values(tensor: Tensor) -> Sketch:
    """A sketch that only a tensor of the same size can match."""
    count = min(tensor.size, _FIRST_VALUES)
    profiles = {Lines((count, tensor.size), 0): _flat_values(tensor, count)} if count > 1 else {}
    return Sketch((count, tensor.size), profiles, [])


def layout_between(a: Tensor, of_a: Sketch, b: Tensor, of_b: Sketch) -> Part | None:
    """The layout in which `a` holds all of `b`, if their sketches show one."""
    if a.shape == b.shape and is_sure(gap := distance_in(Layout(), of_a, of_b), of_a):
        return Part("", Layout(), gap)
    if a.size < b.size:
        found = layout_between(b, of_b, a, of_a)
        return found and found._replace(layout=found.layout.flipped().simplest())
    if len(parts := Index({"": of_b}).parts_of(of_a)) == 1:
        return parts[0]
    if a.size == b.size:
        parts = Index({"": _first_values(b)}).parts_of(_first_values(a))
        return parts[0]._replace(layout=Layout()) if parts and not parts[0].layout.head else None
    if len(a.shape) == len(b.shape) == 2 and all(map(int.__ge__, a.shape, b.shape)):  # Padded on both axes.
        layout = Layout((Cut.whole(Lines((a.shape[0], a.shape[1]), 0)), Cut.whole(Lines((b.shape[0], b.shape[1]), 0))))
        if (gap := distance_in(layout, of_a, of_b)) <= NEAR:
            return Part("", layout, gap)
    return None
