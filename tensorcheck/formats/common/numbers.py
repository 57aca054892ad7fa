"""The plain numbers of a checkpoint. They are no tensors, but may be NaN, or a run's record."""

from tensorcheck.core import words
from tensorcheck.core.tensor import TensorFile

RECORDED = ("loss", "scale", "_norm", "growth_factor")  # The endings of the keys whose numbers are kept.
HISTORIES = ("loss", "losses", "loss_history")  # Of the lists whose last number is.
_MOST = 100


class Numbers:
    def __init__(self, file: TensorFile) -> None:
        self.file, self._warnings = file, 0

    def add(self, name: str, value: float, *, is_finite: bool, ends_history: bool = False) -> None:
        if (ends_history or name.endswith(RECORDED)) and len(self.file.numbers) < _MOST:
            self.file.numbers[name] = value
        if not is_finite and self._warnings < _MOST:
            self._warnings += 1
            self.file.warn("python-float", name, f"this Python number is {words.number(value)}", value)
