"""Judges one column of the Jacobian: the derivatives of all outputs by one input element."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import TensorcheckError
from tensorcheck.jobs.gradcheck import differences
from tensorcheck.jobs.gradcheck.differences import Estimate, Line
from tensorcheck.jobs.gradcheck.problem import Problem

DENSE = -1  # Stands for the dense cotangent, in place of an output's position.
_MOST_ROWS = 6
_ACROSS = (-1.93, -1.41, -0.87, -0.37, 0.29, 0.73, 1.31, 1.87)  # In steps.
_COTANGENT_SIZES = (0.625, 0.75, 1.25, 1.5, 1.75)
_LEAST_SLACK, _SLACK_EPSILONS = 1e-6, 4
_WIDE_EPSILON = 1e-10  # Between float64's and float32's.
_CLOSE_WHEN_NARROW = 5e-5
_SMOOTH_MARGIN = 30  # A quick estimate counts while its kink is within so many times `close`.
_TIGHT = 1e-7  # No noise or fine feature could hide under so tight a relative bar, at two unrelated steps.
_UNRELATED_STEP = 0.707
_TIGHT_MARGIN = 10
_PROBE_STEP = 1 / 16  # Of the input's scale, to see which outputs move.
_NAN_MOVE = 1e-300  # An output that turns NaN is followed, but ranks last.
_DENSE_SIGMAS = 4  # The outputs' errors add up like noise.
_KINK_SHARE_OF_ERROR, _KINK_SHARE_OF_SLOPE = 0.3, 0.1
_ROUGHNESS_MARGIN = 3
_SMOOTH_DEGREE = 3


class Column(NamedTuple):
    """The last entry of each array is that of the dense cotangent."""

    position: int
    rows: Array
    analytic: Array
    numeric: Array
    tolerance: Array
    on_kink: bool
    leeway: Array  # The user's own tolerance.

    @property
    def skipped(self) -> bool:
        """A kink excuses any finite gradient."""
        return self.on_kink and bool(np.isfinite(self.analytic).all())

    @property
    def gap(self) -> Array:
        return np.asarray(np.abs(self.analytic - self.numeric))

    @property
    def wrong(self) -> Array:
        agrees = self.gap <= np.maximum(self.tolerance, self.leeway)
        return np.asarray((~agrees & np.isfinite(self.tolerance)) | ~np.isfinite(self.analytic))

    @property
    def size(self) -> float:
        return float(np.maximum(np.abs(self.analytic), np.abs(self.numeric))[:-1].max())

    @property
    def resolution(self) -> float:
        """The tolerance at its largest entry."""
        if not self.size:
            return float(self.tolerance[:-1].min())
        return float(self.tolerance[np.maximum(np.abs(self.analytic), np.abs(self.numeric))[:-1].argmax()])


class Judge:
    def __init__(self, problem: Problem, random: np.random.Generator, atol: float, rtol: float) -> None:
        self.problem, self.random, self.atol, self.rtol = problem, random, atol, rtol
        self.slack = max(_LEAST_SLACK, _SLACK_EPSILONS * problem.epsilon)  # For rounding in the analytic gradient.
        # Agreement that needs no second look.
        self.close = max(self.slack, _CLOSE_WHEN_NARROW if problem.epsilon > _WIDE_EPSILON else 0)
        self.cotangent = self.new_cotangent()
        self.dense = problem.vjp(self.cotangent)
        self.jacobian: Array | None = None
        self.careful_columns = 0
        self._largest_output = float(np.abs(problem.y).max())

    def new_cotangent(self) -> Array:
        """Mixed signs and sizes, which every float type holds: some wrong gradients are right on unit vectors."""
        size = self.problem.y.size
        signs = self.random.permutation(np.resize([-1, 1], size))
        return np.asarray(signs * self.random.choice(_COTANGENT_SIZES, size))

    def line(self, position: int, outputs: Any = slice(None)) -> Line:
        problem = self.problem

        def at(step: float) -> tuple[Array, float]:
            x = problem.stepped(position, step)
            return problem.value(x)[outputs], x[position] - problem.x[position]

        size, spacing = abs(problem.x[position]), problem.spacing[position]
        return Line(at, problem.y[outputs], size, spacing, problem.output_epsilon, self._largest_output)

    def judge(self, position: int) -> Column:
        outputs, rows, analytic = self._analytic(position)
        line = self.line(position, outputs)

        def compare(estimate: Estimate, error: Any) -> Column:
            return self._compare(position, outputs, rows, analytic, estimate, error)

        def decide(estimate: Estimate, error: Any) -> Column:
            steps = np.append(estimate.step[rows], estimate.step[estimate.slope != 0].max(initial=estimate.step.min()))
            return self._allowing_roughness(compare(estimate, error), steps)

        for step in dict.fromkeys(map(float, differences.quick_steps(line.x, line.spacing, self.problem.epsilon))):
            estimate = differences.quick(line, step)
            size = np.abs(estimate.slope).max()
            if np.isfinite(estimate.error).all() and estimate.kink.max() <= _SMOOTH_MARGIN * self.close * size:
                # Outputs that all stand still may only be rounding a slope away.
                at_rest = 0 if size or analytic.any() else line.rounding(line.y) / step
                column = compare(estimate, np.where(estimate.slope == 0, at_rest, (self.close - self.slack) * size))
                if not column.wrong.any():
                    return column
                if estimate.error.max() < _TIGHT * size:
                    error = estimate.error + np.abs(
                        differences.quick(line, step * _UNRELATED_STEP).slope - estimate.slope
                    )
                    if error.max() < _TIGHT * size:
                        return decide(estimate, _TIGHT_MARGIN * error)
        self.careful_columns += 1
        estimate = differences.careful(line)
        return decide(estimate, estimate.error)

    def _analytic(self, position: int) -> tuple[Array, Array, Array]:
        """The outputs to follow, which of those have analytic entries, and the entries."""
        if self.jacobian is not None:
            everything = np.arange(self.problem.y.size)
            return everything, everything, self.jacobian[:, position]
        line = self.line(position)
        step = max(line.x, 1) * _PROBE_STEP
        moves = np.nan_to_num(sum(np.abs(line.at(sign * step)[0] - line.y) for sign in (1, -1)), nan=_NAN_MOVE)
        outputs = np.flatnonzero(moves)
        if not outputs.size:
            outputs = np.array([min(position, moves.size - 1)])
        rows = np.argsort(-moves[outputs])[:_MOST_ROWS]
        return outputs, rows, np.array([self.problem.row(int(output))[position] for output in outputs[rows]])

    def _compare(
        self, position: int, outputs: Array, rows: Array, analytic: Array, estimate: Estimate, error: Any
    ) -> Column:
        slope, weights = estimate.slope, self.cotangent[outputs]
        known = np.isfinite(error)
        size = np.abs(slope[known]).max(initial=0)
        tolerance = error + self.slack * size + self.problem.underflow
        # An output that does not move, and is said not to, adds nothing to the dense sum.
        idle = slope == 0
        idle[rows] &= analytic == 0
        spread = np.where(idle & known & (size > tolerance), 0, np.abs(weights) * tolerance)
        dense_error = min(spread.sum(), _DENSE_SIGMAS * np.linalg.norm(spread))
        dense_tolerance = dense_error + self.slack * np.abs(weights * slope).sum()
        numeric = np.append(slope[rows], weights @ slope)
        kink = estimate.kink
        kinked = known & (kink > _KINK_SHARE_OF_ERROR * error) & (kink > _KINK_SHARE_OF_SLOPE * size) & (kink > 0)
        return Column(
            position=position,
            rows=np.append(outputs[rows], DENSE),
            analytic=np.append(analytic, self.dense[position]),
            numeric=numeric,
            tolerance=np.append(tolerance[rows], dense_tolerance),
            on_kink=bool(kinked.any()),
            leeway=self.atol + self.rtol * np.abs(numeric),
        )

    def _allowing_roughness(self, column: Column, steps: Array) -> Column:
        """Before failing, looks at the analytic entry across the step that the numeric one averages over.

        As far as it strays from a smooth curve there, by its own rounding or by detail that the step cannot
        resolve, the two may differ. `steps` has one for each entry.
        """
        tolerance, gap = column.tolerance.copy(), column.gap
        wrong = np.flatnonzero(column.wrong & np.isfinite(gap))
        for entry in wrong[np.argsort(-gap[wrong] / tolerance[wrong])]:
            tolerance[entry] += _ROUGHNESS_MARGIN * self._roughness(column, int(entry), steps[entry])
            if gap[entry] > tolerance[entry]:
                break
        return column._replace(tolerance=tolerance)

    def _roughness(self, column: Column, entry: int, step: float) -> float:
        problem, row, position = self.problem, int(column.rows[entry]), column.position
        samples = {0.0: column.analytic[entry]}
        for offset in _ACROSS:
            x = problem.stepped(position, offset * max(step, 2 * problem.spacing[position]))
            with contextlib.suppress(TensorcheckError):  # The point may be outside the function's domain.
                pullback = problem.pullback_at(x)
                gradient = problem.vjp(self.cotangent, pullback) if row == DENSE else problem.row(row, pullback)
                if np.isfinite(gradient[position]):
                    samples[(x[position] - problem.x[position]) / step] = gradient[position]
        offsets, values = np.array(list(samples.items())).T
        return float(np.abs(values - np.polyval(np.polyfit(offsets, values, _SMOOTH_DEGREE), offsets)).max())
