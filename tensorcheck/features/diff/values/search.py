"""Finds, among the sketches of one side, the tensors that a tensor of the other side is made of."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.features.diff.values.layouts import Cut, Layout, Lines, rotary_order, squeezed
from tensorcheck.features.diff.values.sketch import MIN_LINES, Sketch

NEAR = 0.7  # Two-bit codes are at about 0.4 from their weights, and unrelated weights at 1.4 from each other.
# Within these, no other layout is tried. Norms are all alike, and seldom quantized.
_SURE_MATRIX, _SURE_VECTOR = 0.3, 0.01
_FINGERPRINT = 32  # The first numbers of a profile, by which candidates are chosen.
_CANDIDATES = 4
_HEADS = range(4, 1025, 2)
_MAX_PERMUTED_AXES = 6
# Tensors that are equal, or as near as rounding makes them, are told apart by their use and their layer.
_HANDICAP, _TIE = 0.25, 1e-12


class Part(NamedTuple):
    """A tensor of the other side, and how this one holds it."""

    name: str
    layout: Layout
    distance: float = 0.0
    departure: str | None = None  # A step of the layout in which it differs from the rest of its family.


@np.errstate(all="ignore")
def distance(x: Array, y: Array) -> float:
    """Relative to the larger of the two."""
    gap, size = x - y, max(np.dot(x, x), np.dot(y, y))
    return math.sqrt(np.dot(gap, gap) / size) if 0 < size < math.inf else math.inf if gap.any() else 0.0


def is_sure(gap: float, sketch: Sketch) -> bool:
    return gap <= (_SURE_MATRIX if len(squeezed(sketch.shape)) > 1 else _SURE_VECTOR)


@cache
def _head_order(head: int) -> Array:
    """For the first lines of a tensor without its interleaving, their places with it."""
    return rotary_order(abs(head) * math.ceil(_FINGERPRINT / abs(head)), -head)[:_FINGERPRINT]


class _Group:
    """The profiles of lines of one width, from the shortest to the longest."""

    def __init__(self, entries: list[tuple[int, Lines, Array]]) -> None:
        self.entries = sorted(entries, key=lambda entry: entry[1].length)
        self.owners = np.array([owner for owner, _, _ in self.entries])
        self.lengths = np.array([lines.length for _, lines, _ in self.entries])
        self.prints = np.zeros((len(entries), _FINGERPRINT))
        for row, (_, _, profile) in zip(self.prints, self.entries, strict=True):
            row[: len(profile)] = profile[:_FINGERPRINT]
        self.squares, self.used_length = np.square(self.prints).sum(axis=1), np.minimum(self.lengths, _FINGERPRINT) - 1
        self.heads = [head for head in _HEADS if (np.unique(self.lengths) % head == 0).any()]

    @np.errstate(all="ignore")
    def nearest(self, queries: Array, room: int, handicaps: Array) -> Iterator[tuple[int, int]]:
        """The likeliest pairs of a query and an entry that has at most `room` lines."""
        count = int(np.searchsorted(self.lengths, room, "right"))
        sizes = np.square(queries).cumsum(axis=1)[:, self.used_length[:count]] + self.squares[:count]
        gaps = np.maximum(sizes - 2 * queries @ self.prints[:count].T, 0) / np.where(sizes, sizes, 1)
        scores = _score(gaps, handicaps[self.owners[:count]] + (self.lengths[:count] != room))
        least = scores.min(axis=0)
        for entry in sorted(np.argpartition(least, _CANDIDATES)[:_CANDIDATES] if count > _CANDIDATES else range(count)):
            # All heads that are twice as long as a fingerprint give the same query.
            likely = np.flatnonzero(scores[1:, entry] <= 2 * least[entry]) + 1
            yield from ((query, entry) for query in (0, *likely.tolist()))


def _score(squared_distance: Array | float, handicap: Array | float) -> Array:
    return np.asarray(squared_distance * (1 + _HANDICAP * handicap) + _TIE * handicap)


class Index:
    def __init__(self, sketches: Mapping[str, Sketch], layers: Mapping[str, int | None] = {}) -> None:
        self.sketches, self._names = sketches, list(sketches)
        self._positions = {name: position for position, name in enumerate(sketches)}
        self._layers = np.array([-1 if (layer := layers.get(name)) is None else float(layer) for name in sketches])
        self._uses = np.zeros(len(sketches))
        entries, self._by_lengths = defaultdict(list), defaultdict[Hashable, list[str]](list)
        for position, (name, sketch) in enumerate(sketches.items()):
            for lines, profile in sketch.profiles.items():
                entries[lines.width].append((position, lines, profile))
            if sketch.of_axes:
                self._by_lengths[tuple(sorted(squeezed(sketch.shape)))].append(name)
        self._groups = {width: _Group(each) for width, each in entries.items()}

    def mark_used(self, name: str) -> None:
        self._uses[self._positions[name]] = 2  # It counts for more than another layer does.

    def parts_of(self, sketch: Sketch, layer: int | None = None) -> list[Part]:
        """The tensors that make up this one, in their order, or none."""
        handicaps = self._uses + (self._layers != (-1 if layer is None else float(layer)))
        for tries_more in (False, True):
            found = [self._walk(lines, each, handicaps.copy(), tries_more) for lines, each in sketch.profiles.items()]
            found.append(self._with_axes_moved(sketch, handicaps))
            best = min(filter(None, found), key=lambda parts: self._rank(parts, handicaps), default=[])
            if best and is_sure(_worst(best), sketch):
                break
        return best

    def _rank(self, parts: Sequence[Part], handicaps: Array) -> tuple[float, int]:
        handicap = max(handicaps[self._positions[part.name]] for part in parts)
        steps = sum(bool(field) for part in parts for field in part.layout)
        worst = max(_weighed(part.distance, part.layout) for part in parts)
        return float(_score(worst**2, handicap + len(parts) - 1 + steps / 8)), steps

    def _walk(self, lines: Lines, profile: Array, handicaps: Array, tries_more: bool) -> list[Part]:
        """Matches the lines from the first to the last. Those that are left over must be zero."""
        parts: list[Part] = []
        group, start = self._groups.get(lines.width), 0
        while group and start < lines.length:
            part = self._part_at(group, Cut(lines, start, lines.length), profile[start:], handicaps, tries_more)
            is_spare = not part or handicaps[self._positions[part.name]] >= 2
            if parts and is_spare and not profile[start:].any():
                own, theirs = _cuts_of(parts[-1])
                parts[-1] = parts[-1]._replace(
                    layout=parts[-1].layout._replace(cuts=(own._replace(stop=lines.length), theirs))
                )
                break
            if not part:
                return []
            parts.append(part)
            handicaps[self._positions[part.name]] += 2
            start = _cuts_of(part)[0].stop
        return [part._replace(layout=part.layout.simplest()) for part in parts]

    def _part_at(self, group: _Group, rest: Cut, profile: Array, handicaps: Array, tries_more: bool) -> Part | None:
        """The tensor that the rest begins with. If it `tries_more`, it may be interleaved or have an offset."""
        variants = [Layout()]
        if tries_more:
            variants += [Layout(head=sign * head) for head in group.heads if head <= rest.length for sign in (1, -1)]
            variants += [Layout(offset=offset) for offset in (1, -1) if rest.lines.width == 1]
        first = np.zeros(_HEADS.stop + _FINGERPRINT)
        first[: len(profile)] = profile[: len(first)]
        queries = [
            (first[_head_order(each.head)] if each.head else first[:_FINGERPRINT]) - each.offset for each in variants
        ]
        found: list[tuple[float, int, Part]] = []
        for query, entry in group.nearest(np.array(queries), rest.length, handicaps):
            (owner, lines, theirs), layout = group.entries[entry], variants[query]
            layout = layout._replace(cuts=(rest._replace(stop=rest.start + lines.length), Cut.whole(lines)))
            if lines.length < min(MIN_LINES, rest.lines.length / MIN_LINES):
                continue  # A graph's many small constants could spell out any tensor.
            if (gap := _distance_of_lines(profile[: lines.length], theirs, layout)) <= NEAR:
                score = _score(
                    _weighed(gap, layout) ** 2, handicaps[owner] + (lines.length != rest.length) + bool(query) / 2
                )
                found.append((float(score), len(found), Part(self._names[owner], layout, gap)))
        return min(found)[-1] if found else None

    def _with_axes_moved(self, sketch: Sketch, handicaps: Array) -> list[Part]:
        """As the kernels of convolutions are, between PyTorch and Flax."""
        shape = squeezed(sketch.shape)
        names = self._by_lengths.get(tuple(sorted(shape)), []) if len(shape) <= _MAX_PERMUTED_AXES else []
        found = []
        for name in names if sketch.of_axes else ():
            theirs = self.sketches[name]
            for order in list(permutations(range(len(shape))))[1:]:
                if (layout := Layout(axes=order)).fits(sketch.shape, theirs.shape):
                    found.append([Part(name, layout, distance_in(layout, sketch, theirs))])
        best = min(found, key=lambda parts: self._rank(parts, handicaps), default=[])
        return best if best and _worst(best) <= NEAR else []


def _weighed(gap: float, layout: Layout) -> float:
    """An offset brings any vector that is too large a little nearer, so it must do much more than that."""
    return 2 * gap if layout.offset else gap


def _cuts_of(part: Part) -> tuple[Cut, Cut]:
    assert part.layout.cuts
    return part.layout.cuts


def _worst(parts: Sequence[Part]) -> float:
    return max(part.distance for part in parts)


def _distance_of_lines(own: Array, theirs: Array, layout: Layout) -> float:
    length = min(len(own), len(theirs))
    if layout.head and length % layout.head:
        return math.inf
    own, theirs = own[:length], theirs[rotary_order(length, layout.head)] if layout.head else theirs[:length]
    # The one is taken off the side that has it. Otherwise it would make a norm that has been zeroed look near.
    return distance(own - max(layout.offset, 0), theirs + min(layout.offset, 0))


def distance_in(layout: Layout, own: Sketch, theirs: Sketch) -> float:
    """How far two tensors are apart in a layout, as far as their sketches show. Infinite if they show nothing."""
    if layout.axes:
        if not (own.of_axes and len(own.of_axes) == len(theirs.of_axes) and layout.fits(own.shape, theirs.shape)):
            return math.inf
        return distance(np.concatenate(own.of_axes), np.concatenate([theirs.of_axes[axis] for axis in layout.axes]))
    shared = next((lines for lines in own.profiles if lines in theirs.profiles), None)
    cuts = layout.cuts or (shared and (Cut.whole(shared), Cut.whole(shared)))
    if not cuts or cuts[0].lines not in own.profiles or cuts[1].lines not in theirs.profiles:
        return math.inf
    x, y = (sketch.profiles[cut.lines][cut.start : cut.stop] for sketch, cut in zip((own, theirs), cuts, strict=True))
    return _distance_of_lines(x, y, layout)
