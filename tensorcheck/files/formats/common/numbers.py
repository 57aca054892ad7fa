"""The plain numbers of a checkpoint or a configuration. One may be NaN, or be the run's loss."""

import cmath
import math
import re

from tensorcheck.core import words
from tensorcheck.core.tensor import ReadOptions, TensorFile
from tensorcheck.files.formats.common.rules import PYTHON_FLOAT, SUSPECT_NUMBER

METRIC_SUFFIXES = ("loss", "scale", "_norm", "growth_factor")  # A number with such a key is kept for `timeline`.
HISTORY_SUFFIXES = ("loss", "losses", "loss_history")  # The last number of a list with such a key is kept too.
_MAX_NAMES = 100  # The most metrics that are kept, and the most NaN or Inf that are each reported by name.
_NOUNS = {"gguf": "setting", "json": "setting"}
_CURRENT_LOSS = re.compile(r"(^|[./])((train|training|val|valid|eval|total|avg)_)?loss(es)?(\.\d+)?$")


class PythonNumbers:
    def __init__(self, file: TensorFile, options: ReadOptions = ReadOptions()) -> None:  # noqa: B008
        self.file, self.keeps_all = file, options.keeps_settings
        self._nonfinite_names: set[str] = set()

    def add(self, name: str, value: complex, *, ends_history: bool = False, is_attribute: bool = False) -> None:
        """Records a number if it is a metric, and reports it if it is NaN or Inf.

        Only a NaN in a dict or list fails: a best loss starts as Inf, and an object's attribute may be NaN as a
        setting.
        """
        if self.keeps_all and isinstance(value, int | float):
            self.file.settings[name] = value
        if isinstance(value, int):
            return
        is_nan = cmath.isnan(value)
        part = value.imag if math.isinf(value.imag) else value.real
        number = math.nan if is_nan else part
        if (ends_history or name.endswith(METRIC_SUFFIXES)) and len(self.file.numbers) < _MAX_NAMES:
            self.file.numbers[name] = number
        if math.isfinite(number):
            return
        is_fault = is_nan and not is_attribute
        if len(self._nonfinite_names) >= _MAX_NAMES:  # From here on, `a.1` and `a.2` are reported once, as `a.*`.
            name = re.sub(r"\d+", "*", name)
        if (key := f"{is_fault}:{name}") in self._nonfinite_names:
            return
        self._nonfinite_names.add(key)
        message, kinds = (
            f"this {_NOUNS.get(self.file.format, 'Python number')} is {words.number(number)}",
            ["nan" if is_nan else f"{number:+}"],
        )
        if is_fault:
            self.file.report(PYTHON_FLOAT, name, message, kinds=kinds)
        elif _CURRENT_LOSS.search(name):
            self.file.report(SUSPECT_NUMBER, name, message, kinds=kinds)
        else:
            self.file.tolerated_numbers[name] = number
