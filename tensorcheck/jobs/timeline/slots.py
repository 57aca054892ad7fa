"""Says which parameter an optimizer's numbered state belongs to, where names or shapes settle it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorcheck.core.boxes import Shape
from tensorcheck.core.tensor import TensorFile

_SLOT = re.compile(r"(.*?)state\.(\d+)\.\w+$")
_BUFFER = re.compile(r"(running_(mean|var)|inv_freq)$")


class Owner(NamedTuple):
    parameter: str
    inferred: bool


def owners(files: Sequence[TensorFile]) -> dict[str, Owner]:
    """By the slot's name. Position alone would be wrong: buffers and frozen parameters have no slot."""
    tensors = [tensor for file in files for tensor in file.tensors]
    candidates: dict[object, tuple[str, Shape]] = {}
    shapes: dict[tuple[str, int], Shape] = {}
    for tensor in tensors:
        if tensor.role == "data" and tensor.dtype.inexact and not _BUFFER.search(tensor.name):
            candidates.setdefault(tensor.tie or tensor, (tensor.name, tensor.shape))
        elif tensor.role == "optimizer" and (slot := _SLOT.match(tensor.name)):
            key = slot[1], int(slot[2])
            shapes[key] = max(shapes.get(key, ()), tensor.shape, key=len)
    declared = {prefix: groups for file in files for prefix, groups in file.optimizers.items()}
    found: dict[tuple[str, int], Owner] = {}
    for prefix in {prefix for prefix, _ in shapes}:
        for group in declared.get(prefix) or [dict.fromkeys(sorted(number for own, number in shapes if own == prefix))]:
            numbers = [number for number in group if (prefix, number) in shapes]
            inferred = _infer([shapes[prefix, number] for number in numbers], list(candidates.values()))
            for number, guess in zip(numbers, inferred, strict=True):
                if name := group[number] or guess:
                    found[prefix, number] = Owner(name, not group[number])
    slots = ((tensor.name, _SLOT.match(tensor.name)) for tensor in tensors)
    return {name: found[slot[1], int(slot[2])] for name, slot in slots if slot and (slot[1], int(slot[2])) in found}


def _infer(shapes: Sequence[Shape], candidates: Sequence[tuple[str, Shape]]) -> list[str | None]:
    """A group keeps the model's order. A slot is settled if the earliest and the latest fit agree on it."""

    def fit(wanted: Sequence[Shape], among: Sequence[tuple[str, Shape]]) -> list[str | None]:
        remaining = iter(among)
        return [next((name for name, found in remaining if found == shape), None) for shape in wanted]

    earliest, latest = fit(shapes, candidates), fit(shapes[::-1], candidates[::-1])[::-1]
    if None not in earliest:
        return [first if first == last else None for first, last in zip(earliest, latest, strict=True)]
    alike = ([name for name, found in candidates if found == shape] for shape in shapes)
    return [names[0] if len(names) == 1 else None for names in alike]
