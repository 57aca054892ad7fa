"""How the values of two tensors differ."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.arrays import numerics
from tensorcheck.arrays.numerics import twin
from tensorcheck.arrays.numerics.decode import decode, flat, is_missing, nonfinite, to_json
from tensorcheck.arrays.numerics.lines import Axes, PartialSums, sums_of_lines
from tensorcheck.arrays.numerics.pattern import Marks
from tensorcheck.arrays.numerics.stats import measure, measure_decoded
from tensorcheck.core.boxes import Box, Shape, index_in
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.wide import Norm

_MAX_PLAIN_SQUARES = 1e200  # A sum of squares over this, or under its inverse, may have overflowed or lost terms.


class Tolerance(NamedTuple):
    """How far two values may differ: by atol + rtol·|b|, plus the error of one rounding."""

    rtol: float = 0.0
    atol: float = 0.0
    rounding: float = 0.0  # Half the epsilon of the coarser type, or 0 to allow no rounding.
    least_rounding: float = 0.0  # Half its smallest subnormal.

    @staticmethod
    def default(a: DType, b: DType) -> "Tolerance":
        """No difference is allowed, except for one rounding if the two are different float types."""
        if a.part is b.part or not (a.inexact and b.inexact):
            return Tolerance()
        return Tolerance(0, 0, max(a.epsilon, b.epsilon) / 2, max(a.smallest, b.smallest) / 2)


class Worst(NamedTuple):
    """The largest error, its index, and the two values there. Among equal errors, the first index wins."""

    error: float = 0.0
    at: Shape | None = None
    a: Any = None
    b: Any = None

    def merge(self, other: "Worst") -> "Worst":
        return min(self, other, key=lambda worst: (-worst.error, worst.at or ()))


class Difference(NamedTuple):
    """How tensor a differs from the reference b. The results of blocks merge into that of the tensor."""

    over: Marks = Marks()  # Values that are finite on both sides, and differ by more than the tolerance.
    unmatched: Marks = Marks()  # NaN or Inf on one side, and something else on the other.
    shared: int = 0  # How many are the same NaN or Inf on both sides, of a kind that is not allowed.
    absolute: Worst = Worst()
    relative: Worst = Worst()
    error: Norm = Norm()  # The norm of a - b.
    reference: Norm = Norm()  # The norm of b.
    own: Norm = Norm()  # The norm of a.
    gaps: Marks = Marks()  # Missing on one side only.
    lines: PartialSums | None = None  # The squares of the three in each row and column, if they were asked for.

    @property
    def relative_l2(self) -> float:
        return self.error.relative_to(self.reference)

    @property
    def cosine(self) -> float | None:
        """The cosine similarity, from the three norms by the law of cosines. None if a side is all zero."""
        ratio, error = self.own.relative_to(self.reference), self.relative_l2
        if not (0 < ratio < math.inf and error < math.inf):
            return None
        return min(max(1 - (error - abs(ratio - 1)) * ((error + abs(ratio - 1)) / ratio) / 2, -1.0), 1.0)

    @property
    def total(self) -> int:
        return self.over.total + self.unmatched.total + self.gaps.total

    def repeated(self, times: int) -> "Difference":
        """The difference of so many copies of the same pair."""
        over, unmatched, gaps = (
            Marks(each.total * times, each.first) for each in (self.over, self.unmatched, self.gaps)
        )
        error, reference, own = (
            Norm(each.squares * times, each.exponent) for each in (self.error, self.reference, self.own)
        )
        return self._replace(
            over=over,
            unmatched=unmatched,
            shared=self.shared * times,
            error=error,
            reference=reference,
            own=own,
            gaps=gaps,
        )

    def merge(self, other: "Difference") -> "Difference":
        pairs: Any = zip(self, other, strict=True)
        return Difference(*(_merged(mine, theirs) for mine, theirs in pairs))


def _merged(mine: Any, theirs: Any) -> Any:
    if mine is None:
        return theirs
    return mine + theirs if type(mine) is int else mine.merge(theirs)


def difference_around_gaps(
    types: tuple[DType, DType],
    missing: tuple[Array | None, Array | None],
    tolerance: Tolerance,
    allowed: Collection[str],
    pair: tuple[Array, Array],
    box: Box,
    judged: Sequence[Axes] = (),
) -> Difference:
    """Like `difference`, for tensors with missing values.

    A missing value equals only another missing value, or a NaN.
    """
    missing_a, missing_b = (
        np.zeros(block.shape, bool) if fill is None else is_missing(block, fill)
        for block, fill in zip(pair, missing, strict=True)
    )
    nan_a, nan_b = (
        np.isnan(decode(block, dtype)).reshape(block.shape) for block, dtype in zip(pair, types, strict=True)
    )
    undeclared = (
        0 if "nan" in allowed else int(((nan_a & missing_b & ~missing_a) | (nan_b & missing_a & ~missing_b)).sum())
    )
    missing_a, missing_b = missing_a | (nan_a & missing_b), missing_b | (nan_b & missing_a)
    a, b = (np.where(missing_a | missing_b, block.dtype.type(0), block) for block in pair)
    found = difference(types, tolerance, allowed, (a, b), box, judged)
    return found._replace(gaps=Marks.of(missing_a != missing_b, box), shared=found.shared + undeclared)


@np.errstate(all="ignore")
def difference(
    types: tuple[DType, DType],
    tolerance: Tolerance,
    allowed: Collection[str],
    pair: tuple[Array, Array],
    box: Box,
    judged: Sequence[Axes] = (),
) -> Difference:
    """Compares two stored blocks. `allowed` has the kinds of NaN and Inf that are accepted if both sides have them.

    The lines of the `judged` axes are measured too.
    """
    blocks = flat(pair[0]), flat(pair[1])
    reference = measure(blocks[1], types[1])
    if types[0] is types[1] and _same_bytes(*blocks) and not (judged and reference.nonfinite):
        shared = reference.count_of(reference.kinds(without=allowed))
        lines = sums_of_lines("reference", decode(blocks[1], types[1]), box, judged) if judged else None
        return Difference(shared=shared, reference=reference.norm, own=reference.norm, lines=lines)
    own = measure(blocks[0], types[0])
    a, b = map(decode, blocks, types)
    unmatched, shared = Marks(), 0
    if reference.nonfinite or own.nonfinite:
        bad = ~(np.isfinite(a) & np.isfinite(b))
        same = bad & ((a == b) | (np.isnan(a) & np.isnan(b)))
        unmatched, shared = Marks.of((bad & ~same).reshape(pair[0].shape), box), int(same.sum())
        if allowed:
            shared -= int((same & nonfinite(a, allowed)).sum())
        a, b = (np.where(bad, each.dtype.type(0), each) for each in (a, b))
        if unmatched.total:  # All three norms must cover the same positions: those that are finite on both sides.
            own, reference = measure_decoded(a), measure_decoded(b)
    is_float32 = a.dtype == b.dtype == np.float32
    over, first, absolute, relative, squares = (numerics.kernels if is_float32 else twin).compare(a, b, tolerance)
    is_accurate = is_float32 or 1 / _MAX_PLAIN_SQUARES < squares < _MAX_PLAIN_SQUARES
    return Difference(
        over=Marks(over, index_in(box, first) if over else None),
        unmatched=unmatched,
        shared=shared,
        absolute=_error_at(absolute, a, b, box, relative=False),
        relative=_error_at(relative, a, b, box, relative=True),
        error=Norm(squares) if is_accurate else _scaled_error_norm(a, b),
        reference=reference.norm,
        own=own.norm,
        lines=_lines_of(a, b, box, judged) if judged else None,
    )


def _lines_of(a: Array, b: Array, box: Box, judged: Sequence[Axes]) -> PartialSums:
    error = a - b if a.dtype == b.dtype == np.float32 else twin.absolute_difference(a, b)
    sums = PartialSums()
    for name, values in ("error", error), ("reference", b), ("own", a):
        sums.merge(sums_of_lines(name, values, box, judged))
    return sums


def _error_at(position: int, a: Array, b: Array, box: Box, *, relative: bool) -> Worst:
    x, y = a[position : position + 1], b[position : position + 1]
    error, size = float(twin.absolute_difference(x, y)[0]), float(np.abs(y.astype(np.result_type(y, float)))[0])
    if not error:
        return Worst()
    if relative:
        error = error / size if size else math.inf
    return Worst(error, index_in(box, position), to_json(x)[0], to_json(y)[0])


def _scaled_error_norm(a: Array, b: Array) -> Norm:
    """The norm of a - b for values of any size. If a difference overflows, that of a / 4 and b / 4 is scaled back."""
    if not (gaps := measure_decoded(twin.absolute_difference(a, b))).nonfinite:
        return gaps.norm
    quarter = measure_decoded(twin.absolute_difference(a / 4, b / 4)).norm
    return Norm(quarter.squares, quarter.exponent + 2)


def _same_bytes(a: Array, b: Array) -> bool:
    word = np.uint8 if a.nbytes % 8 else np.uint64
    first, second = a.view(np.uint8).view(word), b.view(np.uint8).view(word)
    # Most blocks that differ do so within their first 64 words.
    return bool((first[:64] == second[:64]).all() and (first == second).all())
