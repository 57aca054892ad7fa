"""For large inputs: tests all elements at once, to find the few that deserve a column of their own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.jobs.gradcheck import differences
from tensorcheck.jobs.gradcheck.columns import Judge
from tensorcheck.jobs.gradcheck.problem import power_of_two

_MOST_SUSPECTS = 12
_PROJECTIONS = 3
_ELEMENTWISE_TRIALS = 3
_NUDGE, _LEAST_NUDGE_SPACINGS = 1 / 64, 8
_LEAST_SHARE_OF_MEDIAN = 1 / 4  # So that a projection moves small elements too.
_DIRECTION_SIZES = (-1.5, -1, 1, 1.5)
_FIRST_POWER, _LEAST_STOP_POWER = 3, 6  # A projection's steps are 2**-power.
_FINEST_STEP_EXPONENT = 0.6  # Of epsilon.
_NAN_GAP = 1e300  # Finite, so that gaps can be subtracted.
_UNEXPLAINED_MARGIN = 100


class Search:
    def __init__(self, judge: Judge) -> None:
        self.judge, self.problem, self.random = judge, judge.problem, judge.random
        self.elementwise = self._is_elementwise()
        self.resolution = 0.0  # The error in one typical element that would have shown.
        self.unexplained = False  # Whether a projection disagreed by more than its noise.

    def suspects(self) -> Iterator[int]:
        return self._by_element() if self.elementwise else self._by_projection()

    def _is_elementwise(self) -> bool:
        """Whether moving some elements leaves the outputs at all other positions as they were."""
        problem = self.problem
        if problem.x.size != problem.y.size:
            return False
        nudge = np.maximum(np.abs(problem.x) * _NUDGE, _LEAST_NUDGE_SPACINGS * problem.spacing)
        for _ in range(_ELEMENTWISE_TRIALS):
            half = self.random.random(problem.x.size) < 0.5
            for moved in (half, ~half):
                y = problem.value(problem.x + moved * nudge)
                if np.any((y != problem.y) & ~moved):
                    return False
        return True

    def _by_element(self) -> Iterator[int]:
        """Stepping all elements at once gives the whole diagonal."""
        problem, judge = self.problem, self.judge

        def at(step: Array) -> tuple[Array, Array]:
            x = problem.rounded(problem.x + step)
            return problem.value(x), x - problem.x

        line = differences.Line(at, problem.y, np.abs(problem.x), problem.spacing, problem.output_epsilon, 0)
        slope, error = np.zeros_like(problem.x), np.full_like(problem.x, np.inf)
        for step in differences.quick_steps(line.x, line.spacing, problem.epsilon):
            estimate = differences.quick(line, step)
            # Steps that straddle all of a feature look calm too, so a finer one has the last word if they differ.
            better = (estimate.error < error) | (np.abs(estimate.slope - slope) > estimate.error + error)
            slope[better], error[better] = estimate.slope[better], estimate.error[better]
        tolerance = error + judge.close * np.abs(slope) + problem.underflow
        excess = np.nan_to_num(np.abs(judge.dense / judge.cotangent - slope) / tolerance)
        self.resolution = float(np.median((tolerance / np.abs(slope))[slope != 0])) if slope.any() else 0.0
        worst = np.argpartition(-excess, _MOST_SUSPECTS)[:_MOST_SUSPECTS]
        return (int(position) for position in worst[np.argsort(-excess[worst])] if excess[position] > 1)

    def _by_projection(self) -> Iterator[int]:
        """Compares u·J·v both ways, and halves v's support toward the larger disagreement."""
        problem, judge = self.problem, self.judge
        least_scale = np.median(np.abs(problem.x)) * _LEAST_SHARE_OF_MEDIAN or differences.FINE_SCALE
        scale = power_of_two(np.maximum(np.abs(problem.x), least_scale))
        stop_power = max(_LEAST_STOP_POWER, int(-_FINEST_STEP_EXPONENT * np.log2(problem.epsilon)))
        steps = [2.0**-power for power in range(_FIRST_POWER, stop_power, 2)]
        for _ in range(_PROJECTIONS):
            direction = scale * self.random.choice(_DIRECTION_SIZES, problem.x.size)
            gaps = np.nan_to_num([self._gap(direction, step) for step in steps], nan=_NAN_GAP)
            calmest = int(np.argmin(np.abs(np.diff(gaps)) + np.where(gaps[1:] == _NAN_GAP, _NAN_GAP, 0)))
            step, gap, noise = steps[calmest + 1], gaps[calmest + 1], abs(gaps[calmest + 1] - gaps[calmest])
            length = np.linalg.norm(judge.dense * direction)
            if length:
                self.resolution = max(self.resolution, (noise + abs(gap)) / length * np.sqrt(problem.x.size))
            self.unexplained |= abs(gap) > _UNEXPLAINED_MARGIN * noise + _UNEXPLAINED_MARGIN * judge.close * length
            start, stop = 0, problem.x.size
            while stop - start > 1:
                middle = (start + stop) // 2
                part = np.zeros_like(direction)
                part[start:middle] = direction[start:middle]
                left = self._gap(part, step)
                if abs(left) >= abs(gap - left):
                    stop, gap = middle, left
                else:
                    start, gap = middle, gap - left
            scale[start] = 0  # So that the next projection can find another.
            yield start

    def _gap(self, direction: Array, step: float) -> Any:
        problem, judge = self.problem, self.judge

        def disagreement(size: float) -> Any:
            above, below = problem.rounded(problem.x + size * direction), problem.rounded(problem.x - size * direction)
            numeric = judge.cotangent @ (problem.value(above) - problem.value(below))
            return (numeric - judge.dense @ (above - below)) / (2 * size)

        return (4 * disagreement(step) - disagreement(2 * step)) / 3
