"""Where a tensor leaves its healthy range. Sizes are followed as the logarithm of their highest value so far."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorcheck.checks.runs import Measure
from tensorcheck.core.dtypes import Array
from tensorcheck.jobs.timeline.series import Series

_FACTOR, _JUMP_OF_SQUARES = 100, 1000
_BEFORE_NAN = 5  # So much is a sign if the next checkpoint is not finite.
STANDS_OUT = 10  # Times the usual size.
_HEALTHY = 1.5  # The range ends at so many times the level that the growth began from.
_SUSTAINED = 0.7  # The second half's growth, as a share of the first's. A ramp has less.
_STILL_GROWING = 0.25  # As a share of the sign's own rate.
_SMALL, _ORDINARY, _ABSURD = 1e-2, 1e6, 1e20  # Of a field: one that starts small may settle at an ordinary size.
_RISING = math.log(1.1)
_NORM_LEADS = 10  # The norm is named if it grew this many times more than absmax.


class Rise(NamedTuple):
    series: Series
    measure: Measure
    onset: int  # The first position outside the healthy range.
    until: int  # The one at which that is plain.
    before: float
    after: float

    @property
    def factor(self) -> float:
        return self.after / self.before if self.before else math.inf


def usual_sizes(everything: Iterable[Series]) -> dict[str, Array]:
    """For each kind of a model's tensors, the absmax that is usual up to each position."""
    peaks: dict[str, list[Array]] = {}
    for series in everything:
        if series.is_learned and not series.is_bookkeeping:
            peaks.setdefault(series.kind, []).append(np.maximum.accumulate(np.nan_to_num(series.figures.absmax)))
    # Half of LoRA's state begins at zero.
    return {kind: np.quantile(own, 0.5 if kind == "data" else 0.75, 0, method="higher") for kind, own in peaks.items()}


def rise_of(series: Series, clock: Array, usual: Mapping[str, Array]) -> Rise | None:
    figures = series.figures
    bad = np.flatnonzero(figures.bad > 0)
    stop = int(bad[0]) if bad.size else clock.size
    measures: dict[Measure, Array] = {"absmax": figures.absmax, "the norm": figures.l2}
    if not series.is_learned and np.nanmax(figures.spread) >= np.nanmin(figures.absmax) / STANDS_OUT:
        measures["max − min"] = figures.spread  # A field's mean can hide its growth for long.
    rises = list(_absurd_beginning(series))
    for measure, sizes in measures.items():
        known = np.flatnonzero(sizes[:stop] > 0)
        if known.size > 1 and sizes[known].max() / _BEFORE_NAN >= sizes[known[0]]:
            curve = _Curve(series, measure, known, sizes[known], clock[known], ends_badly=stop < clock.size)
            if rise := curve.rise(usual.get(series.kind) if series.is_learned else None):
                rises.append(rise)
    return min(rises, key=_precedence, default=None)


def _absurd_beginning(series: Series) -> Iterator[Rise]:
    """What has been zero has no level to be held to."""
    absmax = series.figures.absmax
    first = int((absmax > 0).argmax())
    if (absmax[:first] == 0).any() and absmax[first] >= _ABSURD:
        yield Rise(series, "absmax", first, first, 0, float(absmax[first]))


def _precedence(rise: Rise) -> tuple[int, float]:
    return rise.onset, -math.log(rise.factor) + (0 if rise.measure == "absmax" else math.log(_NORM_LEADS))


class _Curve:
    """One measure of a series, at the positions where it is above zero."""

    def __init__(
        self, series: Series, measure: Measure, positions: Array, sizes: Array, clock: Array, *, ends_badly: bool
    ) -> None:
        self.series, self.measure, self.positions, self.clock = series, measure, positions, clock
        self.sizes, self.peak, self.ends_badly = sizes, np.log(np.maximum.accumulate(sizes)), ends_badly
        self.absmax = series.figures.absmax[positions]
        self.began_at_zero = bool((series.figures.absmax[: positions[0]] == 0).any())

    def rise(self, usual: Array | None) -> Rise | None:
        power = 2 if self.series.holds_squares else 1
        limits = np.full(self.peak.size, power * math.log(_FACTOR))
        jumps = np.diff(self.peak, prepend=self.peak[0]) >= math.log(_JUMP_OF_SQUARES if power > 1 else _FACTOR) - 1e-9
        if self.ends_badly:
            limits[-1] = power * math.log(_BEFORE_NAN)
        starts = np.searchsorted(self.peak, self.peak - limits + 1e-9, "right") - 1
        starts = np.where(jumps, np.arange(starts.size) - 1, starts)
        for end in np.flatnonzero((starts >= 0) & (np.diff(self.peak, prepend=np.inf) > 0)).tolist():
            start = int(starts[end])
            floor = self._floor(usual, start)
            is_unhealthy = self._is_sustained(start, end) and not self._is_a_ramp(start, end)
            if self.absmax[end] >= floor and (is_unhealthy or self._swings_through_zero(start, end)):
                return self._dated(start, end, floor)
        return None

    def _floor(self, usual: Array | None, start: int) -> float:
        """What began near zero may grow at any rate until it is well beyond its kind. So may optimizer state, which
        for some parameters is only rounding noise."""
        if usual is None:
            return 0
        size = float(usual[self.positions[start]])
        began_small = self.began_at_zero or self.absmax[0] < size / STANDS_OUT
        return STANDS_OUT * size if began_small or self.series.role == "optimizer" else 0

    def _is_sustained(self, start: int, end: int) -> bool:
        if end == start + 1:
            return self.measure != "max − min"  # It jumps whenever something begins to happen.
        middle = float(np.interp((self.clock[start] + self.clock[end]) / 2, self.clock, self.peak))
        return bool(self.peak[end] - middle >= _SUSTAINED * (middle - self.peak[start]))

    def _swings_through_zero(self, start: int, end: int) -> bool:
        """As a pressure or a temperature never should, that was close to its mean a step before."""
        was_narrow = self.sizes[start] < self.absmax[start] / STANDS_OUT
        is_jump = self.measure == "max − min" and end == start + 1
        return bool(is_jump and was_narrow and self.sizes[end] > self.absmax[end] > 2 * self.absmax[start])

    def _is_a_ramp(self, start: int, end: int) -> bool:
        """Whether a field is only on its way to its working size."""
        highest = self.absmax.max()
        if self.series.is_learned or highest >= _ABSURD:
            return False
        gains = np.diff(self.peak[: end + 2])
        rates = gains / np.diff(self.clock[: end + 2])
        if (
            gains.size > end
            and gains.min() >= _RISING
            and (np.diff(rates) < 0).all()
            and rates[-1] < _SUSTAINED * rates[-2]
        ):
            return True
        is_first_rise = end == start + 1 and (gains[:end] > 0).all()
        if is_first_rise and end == 1 and self.began_at_zero and highest < _ORDINARY:
            return True
        if self.measure == "max − min":
            return self._levels_off(start, end)
        began_small = self.began_at_zero or self.absmax[0] <= _SMALL
        return (
            began_small and highest < _ORDINARY and (is_first_rise or end > start + 1) and self._levels_off(start, end)
        )

    def _levels_off(self, start: int, end: int) -> bool:
        last = self.peak.size - 1
        since = max(end, last - (end - start))
        if self.ends_badly or since == last:
            return False
        return self._rate(since, last) < _STILL_GROWING * self._rate(start, end)

    def _rate(self, start: int, end: int) -> float:
        return float(self.peak[end] - self.peak[start]) / (end - start)

    def _dated(self, start: int, end: int, floor: float) -> Rise:
        """Goes back for as long as it grew at a fair share of its rate. A field may pause, as it oscillates."""
        rate = min(_STILL_GROWING * self._rate(start, end), math.log(_BEFORE_NAN))
        pause = 0 if self.series.is_learned or end == start + 1 else math.log(2)
        behind, base = self.peak[:end] - rate * np.arange(end), end - 1
        for earlier in reversed(range(base)):
            if behind[earlier] > behind[base] + pause:
                break
            base = earlier if behind[earlier] < behind[base] else base
        outside = (self.peak > self.peak[base] + np.log(_HEALTHY * self._drift(base))) & (self.absmax >= floor)
        onset = int(outside.argmax()) if outside[: end + 1].any() else end
        before, after = float(self.sizes[:onset].max()), float(self.sizes[end])
        return Rise(self.series, self.measure, int(self.positions[onset]), int(self.positions[end]), before, after)

    def _drift(self, base: int) -> Array | float:
        """A parameter that began at zero may move away in proportion to the steps."""
        if not self.series.is_learned or self.series.role != "data" or self.clock[base] <= 0:
            return 1
        return np.asarray(np.maximum(self.clock / self.clock[base], 1))
