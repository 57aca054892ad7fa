"""Works out what a converter did to a tensor that fails."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tensorcheck.arrays.numerics.difference import Difference
from tensorcheck.core import words
from tensorcheck.core.selection import Selected
from tensorcheck.core.tensor import Tensor
from tensorcheck.features.diff.compared import Cause, Compared
from tensorcheck.features.diff.rules import wrong_lines_text
from tensorcheck.features.diff.values.layouts import LAYOUTS, Layout, describe, squeezed
from tensorcheck.features.diff.values.pairing import layout_between
from tensorcheck.features.diff.values.search import Index, Part
from tensorcheck.features.diff.values.sketch import MIN_LINES, Sketches

REARRANGED_ERROR = 0.3  # A matrix with a smaller error has its values in the right places.
VECTOR_ERROR = 1e-3  # Norms are alike, so that a vector with an error this small may still be another one.
TIMES_NEARER = 3  # Another layout or tensor explains a failure if it is this much nearer,
TIMES_NEARER_TO_FAIL = 10  # and fails a vector that is within its limit if it is this much nearer.
MIN_SCALE_CHANGE = 1e-3
_SAME_NORM = 1e-6
_MOST_OF_THE_ERROR = 0.5
_UNRELATED_COSINE = 0.2


def with_causes(pairs: Sequence[Compared], reference: Mapping[str, Selected], sketches: Sketches) -> list[Compared]:
    suspects = [pair for pair in pairs if _may_be_rearranged(pair)]
    sizes = {pair.views[0].size for pair in suspects}
    others = {name: each.tensor for name, each in reference.items() if each.tensor.size in sizes}
    sketches.make([*(view for pair in suspects for view in pair.views), *others.values()])
    index = Index({name: sketches[each] for name, each in others.items()})
    moved = {id(pair): _rearranged(pair, index, others, sketches) for pair in suspects}
    return [
        pair._replace(cause=pair.cause or moved.get(id(pair)) or (next(_other_causes(pair)) if pair.differs else None))
        for pair in pairs
    ]


def _may_be_rearranged(pair: Compared) -> bool:
    found, (a, b) = pair.difference, pair.views
    if min(a.size, b.size) < MIN_LINES or a.gaps or b.gaps or a.clock:
        return False
    if not found:
        return True
    if len(squeezed(a.shape)) > 1:
        return pair.differs and found.relative_l2 > REARRANGED_ERROR and bool(found.own.squares)
    is_judged = pair.differs or pair.tolerances.max_rel_l2 is not None
    return is_judged and found.relative_l2 > VECTOR_ERROR and bool(found.own.squares)


def _rearranged(pair: Compared, index: Index, others: Mapping[str, Tensor], sketches: Sketches) -> Cause | None:
    (a, b), found = pair.views, pair.difference
    error = min(found.relative_l2, found.error.relative_to(found.own)) if found else math.inf
    limit = error / (TIMES_NEARER if pair.differs else TIMES_NEARER_TO_FAIL)
    own = layout_between(a, sketches[a], b, sketches[b])
    if own and own.distance < limit and (steps := own.layout.steps(a.shape, b.shape)):
        where = "the rest of its family" if pair.layout is not None else "the reference"
        return Cause(steps[0], f"unlike {where}, it is {_departure(pair, own)}")
    parts = index.parts_of(sketches[a])
    if len(parts) == 1 and parts[0].distance < limit and others[parts[0].name] is not pair.b.tensor:
        return Cause("other-tensor", f"it holds the values of {parts[0].name}")
    return None


def _departure(pair: Compared, found: Part) -> str:
    layout, (a, b), usual = found.layout, pair.views, pair.layout or Layout()
    if "transposed" in layout.steps(a.shape, b.shape) and "transposed" in pair.steps:
        return "not transposed"
    if layout.offset and layout.offset == -usual.offset:
        return f"not {LAYOUTS['offset']}"
    return describe(layout, a.shape, b.shape)


def _other_causes(pair: Compared) -> Iterator[Cause]:
    """The first is the likeliest."""
    found, lines = pair.difference, pair.wrong_lines
    if not found or pair.row_lengths_differ:
        yield Cause("shape", "")
        return
    if found.unmatched.total:
        yield Cause("nonfinite", "")
    if found.reference.squares and not found.own.squares:
        yield Cause("zeroed", "all its values are zero")
    if lines and (lines.are_zero or lines.share > _MOST_OF_THE_ERROR or _is_otherwise_sound(pair)):
        yield Cause("wrong-rows", wrong_lines_text(lines, pair))
    if pair.views[0].size > 1 and (scale := _scale(found)):
        yield Cause("scaled", f"it is {words.number(scale, 3 if abs(scale - 1) > 0.1 else 5)} times the reference")
    if _is_shuffled(pair, found):
        yield Cause("shuffled", "it has the values of the reference, in another order")
    is_unrelated = pair.views[0].size >= MIN_LINES**2 and abs(found.cosine or 1) < _UNRELATED_COSINE
    yield Cause("unknown", "its values are unrelated to the reference's" if is_unrelated else "")


def _is_otherwise_sound(pair: Compared) -> bool:
    return pair.has_wrong_lines and not pair.exceeds_l2_limit


def _scale(found: Difference) -> float | None:
    """The factor on the reference that explains most of the error, if one does."""
    if (cosine := found.cosine) is None:
        return None
    ratio = found.own.relative_to(found.reference)
    scale, unexplained = ratio * cosine, math.sqrt(1 - cosine**2)
    explains = unexplained * ratio < found.relative_l2 / TIMES_NEARER and unexplained < 1 / 2
    return scale if explains and abs(scale - 1) > MIN_SCALE_CHANGE else None


def _is_shuffled(pair: Compared, found: Difference) -> bool:
    has_same_norm = abs(found.own.relative_to(found.reference) - 1) < _SAME_NORM
    return found.relative_l2 > REARRANGED_ERROR and (has_same_norm or pair.keeps_line_norms)
