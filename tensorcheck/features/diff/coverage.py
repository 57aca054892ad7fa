"""How much of each side a diff compares, and what it leaves."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tensorcheck.core.boxes import merged_ranges
from tensorcheck.core.selection import Selected
from tensorcheck.features.diff.compared import Compared, Unpaired
from tensorcheck.features.diff.values.layouts import Lines

# Buffers that a model computes from its settings. One format stores them, and another does not.
_COMPUTED = re.compile(r"(^|[./])(position_ids|inv_freq|rope_freqs\.weight|masked_bias|num_batches_tracked)$")
# What PyTorch's ONNX exporters compute once, such as masks and tables of sines.
_FOLDED = re.compile(r"(^|/)Constant(_\d+)?_output_\d+$")
_NAMED_BY_ITS_OP = re.compile(
    r"[a-z_]+(_\d+)?"
)  # The newer exporter names weights so too, but those have no batch axis.
_CAUSAL_MASK = re.compile(r"(^|[./])(bias|causal_mask)$")


def is_implied(selected: Selected) -> bool:
    """Whether a conversion may add or drop it: a scale, a constant that an exporter made, or a computed buffer."""
    tensor = selected.tensor
    is_unlike_a_weight = not tensor.dtype.inexact or (len(tensor.shape) > 2 and tensor.shape[0] == 1)
    is_computed = _FOLDED.search(tensor.name) or (is_unlike_a_weight and _NAMED_BY_ITS_OP.fullmatch(tensor.name))
    is_folded = selected.file.format == "onnx" and is_computed
    is_mask = len(tensor.shape) == 4 and tensor.shape[:2] == (1, 1) and tensor.shape[2] == tensor.shape[3] > 1
    is_buffer = _COMPUTED.search(tensor.name) or (is_mask and _CAUSAL_MASK.search(tensor.name))
    return tensor.role in ("encoding", "constant") or bool(is_buffer or is_folded)


class Coverage:
    def __init__(self, in_a: Mapping[str, Selected], in_b: Mapping[str, Selected], pairs: Sequence[Compared]) -> None:
        self._sides, self._paired = (in_a, in_b), [_values_in(pairs, side) for side in (0, 1)]

    def unpaired(self, label_a: str, label_b: str) -> list[Unpaired]:
        found = []
        for side, other_side in enumerate((label_b, label_a)):
            for name, each in self._sides[side].items():
                paired = self._paired[side].get(name)
                if paired is None or paired < each.tensor.size:
                    found.append(Unpaired(name, each, side == 1, other_side, paired and each.tensor.size - paired))
        return found

    def share(self, pairs: Sequence[Compared]) -> float:
        """Of the smaller side's values, those that are in these pairs."""
        sizes = [
            sum(each.tensor.size for name, each in tensors.items() if name in paired or not is_implied(each))
            for tensors, paired in zip(self._sides, self._paired, strict=True)
        ]
        smaller = sizes.index(min(sizes))
        return sum(_values_in(pairs, smaller).values()) / sizes[smaller] if sizes[smaller] else float(bool(pairs))


def _values_in(pairs: Sequence[Compared], side: int) -> dict[str, int]:
    """For each tensor of A (side 0) or of B (side 1), how many of its values are in these pairs."""
    whole, parts = {}, defaultdict[tuple[str, Lines], list[tuple[int, int]]](list)
    for pair in pairs:
        name, cut = (pair.name, pair.name_in_b)[side], pair.layout and pair.layout.cuts and pair.layout.cuts[side]
        if cut and cut.is_part:
            parts[name, cut.lines].append((cut.start, cut.stop))
        else:
            whole[name] = (pair.a, pair.b)[side].tensor.size
    for (name, lines), ranges in parts.items():
        whole[name] = max(whole.get(name, 0), lines.width * sum(stop - start for start, stop in merged_ranges(ranges)))
    return whole


def bits_per_weight(side: Iterable[Selected]) -> float | None:
    """As the float tensors are stored, with their scales and before any compression."""
    weights = {each.tensor: each.file for each in side if each.tensor.dtype.inexact}
    parts = {name for tensor in weights if tensor.encoded for name in tensor.encoded.parts}
    stored = [*weights, *(tensor for file in set(weights.values()) for tensor in file.tensors if tensor.name in parts)]
    size = sum(tensor.size for tensor in weights)
    return 8 * sum(tensor.stored_bytes for tensor in stored) / size if size else None
