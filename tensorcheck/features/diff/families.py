"""Families: the tensors whose names differ only in their layer numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

# A number that is a whole part of the path, or that ends a part which is not the last.
_LAYER_NUMBER = re.compile(r"(?<!\d)(\d{1,9}(?=[./])|(?:^|(?<=[./]))\d{1,9}$)")


@lru_cache(maxsize=1 << 16)
def _split(name: str) -> Sequence[str]:
    """Text and numbers in turn."""
    return _LAYER_NUMBER.split(name)


def numbers_in(name: str) -> list[int]:
    return list(map(int, _split(name)[1::2]))


def family_of(name: str) -> str:
    """The name with a `*` for each layer number."""
    return "*".join(_split(name)[::2])


class Families:
    """Of one side."""

    def __init__(self, names: Iterable[str]) -> None:
        members = defaultdict(list)
        for name in names:
            members[family_of(name)].append(name)
        self.layers: dict[str, int | None] = {}  # For each name, the first of its numbers that varies in its family.
        self.places: dict[str, str] = {}  # For each name, what it shares with the same tensor in other layers.
        self._varying: dict[str, list[tuple[int, frozenset[int]]]] = {}  # By family: positions, with their values.
        for family, own in members.items():
            columns = map(frozenset, zip(*map(numbers_in, own), strict=False))
            varying = self._varying[family] = [(at, values) for at, values in enumerate(columns) if len(values) > 1]
            for name in own:
                parts = list(_split(name))
                if varying:
                    parts[2 * varying[0][0] + 1] = "*"
                self.layers[name] = numbers_in(name)[varying[0][0]] if varying else None
                self.places[name] = "".join(parts)
        self._layers_of = defaultdict[str, list[int]](list)  # By place, in their order.
        for layer, name in sorted((layer, name) for name, layer in self.layers.items() if layer is not None):
            self._layers_of[self.places[name]].append(layer)
        self._by_place = {(self.places[name], layer): name for name, layer in self.layers.items()}

    def in_layer(self, name: str, layer: int | None) -> str | None:
        """The tensor that has the same place in another layer. One that has no layer stands for itself."""
        return name if self.layers[name] is None else self._by_place.get((self.places[name], layer))

    def layer_for(self, name: str, other: str, others: "Families") -> int | None:
        """The layer of `name`'s family that stands for that of `other`.

        A PyTorch Sequential counts its activations too, so 0, 2 and 4 stand for 0, 1 and 2. Other numbers are kept.
        """
        own, theirs = self._layers_of[self.places[name]], others._layers_of[others.places[other]]
        has_holes = any(each and each[-1] - each[0] >= len(each) for each in (own, theirs))
        layer = others.layers[other]
        return own[theirs.index(layer)] if has_holes and layer is not None and len(own) == len(theirs) else layer

    def renumbered(self, name: str, other: str, others: "Families") -> str | None:
        """The tensor of `name`'s family with the numbers that `other` has on its side, such as its expert's."""
        if (found := self.in_layer(name, self.layer_for(name, other, others))) is None:
            return None
        parts, theirs = list(_split(found)), numbers_in(other)
        pairs = zip(self._varying[family_of(name)][1:], others._varying[family_of(other)][1:], strict=False)
        for (at, values), (their_at, their_values) in pairs:
            if values == their_values:
                parts[2 * at + 1] = str(theirs[their_at]).zfill(len(parts[2 * at + 1]))
        return "".join(parts) if "".join(parts) in self.layers else found
