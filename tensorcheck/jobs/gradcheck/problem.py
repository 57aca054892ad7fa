"""A function of several real or complex arrays, seen as a map between two flat real vectors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorcheck.autodiff.tape import is_inexact
from tensorcheck.core import words
from tensorcheck.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, from_numpy
from tensorcheck.core.errors import TensorcheckError, UsageError
from tensorcheck.jobs.gradcheck.subjects import Pullback, Subject

_BINADE_AT_ZERO = 2.0**-10
_UNDERFLOW_STEPS = 4  # Of the smallest subnormal.
_NUDGE = 1 / 64  # Of each input.
_CONVINCING_BITS = 20  # So many zero bits in the outputs are no accident.


class WrongShape(TensorcheckError):
    """The gradient does not fit the inputs, and so is wrong."""


class Space:
    """The float arrays among some, end to end. A complex value is its real part, and then its imaginary one."""

    def __init__(self, arrays: Mapping[str, Array], fixed: frozenset[str] = frozenset()) -> None:
        self.names, self.arrays = list(arrays), list(arrays.values())
        self.live = [
            at for at, (name, x) in enumerate(arrays.items()) if is_inexact(x) and x.size and name not in fixed
        ]
        self.paired = [np.iscomplexobj(self.arrays[at]) for at in self.live]
        self.sizes = [self.arrays[at].size * (2 if np.iscomplexobj(self.arrays[at]) else 1) for at in self.live]
        self.starts = np.cumsum([0, *self.sizes])
        self.size = int(self.starts[-1])
        self.dtypes: list[DType] = [from_numpy(self.arrays[at].dtype) or FLOAT64 for at in self.live]
        self.epsilon = max([FLOAT64.epsilon, *(dtype.epsilon for dtype in self.dtypes)])
        self.smallest = max([FLOAT64.smallest, *(dtype.smallest for dtype in self.dtypes)])

    def flatten(self, arrays: Sequence[Any]) -> Array:
        parts = []
        for at, paired in zip(self.live, self.paired, strict=True):
            if paired:
                parts.append(np.ascontiguousarray(arrays[at], complex).reshape(-1).view(float))
            else:
                parts.append(np.real(arrays[at]).reshape(-1))
        return np.asarray(parts[0], float) if len(parts) == 1 else np.concatenate(parts, dtype=float, casting="unsafe")

    def unflatten(self, vector: Array) -> list[Array]:
        arrays = list(self.arrays)
        for at, paired, start, size in zip(self.live, self.paired, self.starts, self.sizes, strict=False):
            part = vector[start : start + size]
            arrays[at] = (part.view(complex) if paired else part).astype(arrays[at].dtype).reshape(arrays[at].shape)
        return arrays

    def owner(self, position: int) -> int:
        """Which of the live arrays holds a position."""
        return int(np.searchsorted(self.starts, position, "right")) - 1

    def label(self, position: int) -> str:
        owner = self.owner(position)
        at = self.live[owner]
        offset, part = position - int(self.starts[owner]), ""
        if self.paired[owner]:
            offset, imaginary = divmod(offset, 2)
            part = ".imag" if imaginary else ".real"
        index = words.index(map(int, np.unravel_index(offset, self.arrays[at].shape))) if self.arrays[at].ndim else ""
        return self.names[at] + index + part

    def conjugation(self) -> Array:
        """-1 at the imaginary parts, and 1 elsewhere."""
        return np.concatenate([np.resize([1, -1 if p else 1], n) for p, n in zip(self.paired, self.sizes, strict=True)])

    def spacing(self, vector: Array) -> Array:
        """The distance from each value to the next of its type. At 0 it is a small step, not the smallest."""
        epsilon = np.repeat([dtype.epsilon for dtype in self.dtypes], self.sizes)
        smallest = np.repeat([dtype.smallest for dtype in self.dtypes], self.sizes)
        binade = np.where(vector == 0, _BINADE_AT_ZERO, power_of_two(vector))
        return np.asarray(np.maximum(binade * np.maximum(epsilon, FLOAT64.epsilon), smallest))


def power_of_two(values: Any) -> Any:
    """The largest that is no greater than each magnitude."""
    return np.ldexp(0.5, np.frexp(values)[1])


class Problem:
    def __init__(self, subject: Subject, inputs: Mapping[str, Array]) -> None:
        self.subject, self.inputs = subject, Space(inputs, subject.fixed)
        if not self.inputs.size:
            raise UsageError("there is nothing to differentiate: no input has float or complex values")
        outputs = subject.forward(self.inputs.arrays)
        self.outputs = Space({f"out{at}" if len(outputs) > 1 else "out": y for at, y in enumerate(outputs)})
        if not self.outputs.size:
            raise UsageError("there is nothing to differentiate: no output has float or complex values")
        self.x, self.y = self.inputs.flatten(self.inputs.arrays), self.outputs.flatten(outputs)
        self.spacing = self.inputs.spacing(self.x)
        self.epsilon = max(self.inputs.epsilon, self.outputs.epsilon)
        self.output_epsilon = self.outputs.epsilon
        self.underflow = _UNDERFLOW_STEPS * max(self.inputs.smallest, self.outputs.smallest)
        self._pullback: Pullback | None = None

    def notice_narrow_outputs(self, random: np.random.Generator) -> None:
        """Float64 outputs that are all float32 values, wherever one looks, were computed in float32."""
        y = self.value(self.x * (1 + random.uniform(-1, 1, self.x.size) * _NUDGE))
        moved = y[(y != self.y) & np.isfinite(y)]
        for dtype in (FLOAT32, FLOAT16, BFLOAT16):
            steps = moved / power_of_two(moved) / dtype.epsilon
            zero_bits = moved.size * np.log2(dtype.epsilon / self.outputs.epsilon)
            fills_type = np.all(steps == np.rint(steps)) and np.any(steps % 4)  # Some use its last two bits.
            if dtype.epsilon > self.output_epsilon and zero_bits > _CONVINCING_BITS and fills_type:
                self.output_epsilon = dtype.epsilon
        self.epsilon = max(self.epsilon, self.output_epsilon)

    def rounded(self, x: Array) -> Array:
        return x if self.inputs.epsilon == FLOAT64.epsilon else self.inputs.flatten(self.inputs.unflatten(x))

    def stepped(self, position: int, step: float) -> Array:
        x = self.x.copy()
        x[position] += step
        return self.rounded(x)

    def value(self, x: Array) -> Array:
        """NaN where the function refuses a point: a step may leave its domain."""
        try:
            y = self.outputs.flatten(self.subject.forward(self.inputs.unflatten(x)))
        except (TensorcheckError, IndexError):
            return np.full(self.y.size, np.nan)
        return y if y.size == self.y.size else np.full(self.y.size, np.nan)

    def pullback_at(self, x: Array) -> Pullback:
        return self.subject.pullback(self.inputs.unflatten(x))

    def vjp(self, cotangent: Array, pullback: Pullback | None = None) -> Array:
        if pullback is None:
            self._pullback = self._pullback or self.subject.pullback(self.inputs.arrays)
            pullback = self._pullback
        cotangents = self.outputs.unflatten(cotangent)
        given = list(pullback([g if at in self.outputs.live else np.zeros_like(g) for at, g in enumerate(cotangents)]))
        if len(given) != len(self.inputs.arrays):
            raise WrongShape(
                f"there are {words.count(len(given), 'gradient')} for {words.count(len(self.inputs.arrays), 'input')}"
            )
        for at in self.inputs.live:
            shape = self.inputs.arrays[at].shape
            given[at] = np.zeros(shape) if given[at] is None else given[at]
            if (found := given[at].shape) != shape:
                hint = "a transpose" if found == shape[::-1] else "a sum over the broadcast axes"
                raise WrongShape(
                    f"the gradient of {self.inputs.names[at]} has shape {found}, not {shape}: {hint} may be missing"
                )
        return self.inputs.flatten(given)

    def row(self, output: int, pullback: Pullback | None = None) -> Array:
        cotangent = np.zeros(self.y.size)
        cotangent[output] = 1
        return self.vjp(cotangent, pullback)
