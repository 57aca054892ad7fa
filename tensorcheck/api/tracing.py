"""`with tensorcheck.trace():`"""

import warnings
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

from tensorcheck.api.result import Report, public
from tensorcheck.core.errors import NumericsError, TensorcheckError
from tensorcheck.features.trace.block import Block
from tensorcheck.features.trace.request import Request
from tensorcheck.report import problems, render
from tensorcheck.report.page import ViewOptions


class trace:
    """Finds where the NaN and Inf of the code in its block are born.

    It raises NumericsError at the first one that does harm, or with `keep_going` at the end of the block. So it does
    if a module's output would overflow a type in `fits`. `report` has the details.
    Each other keyword is the flag of that name.
    """

    def __init__(self, fits: Iterable[Any] = (), keep_going: bool = False, **flags: Any) -> None:
        self._block = Block(Request(fits, keep_going, **flags), self._failure)
        self._raised: NumericsError | None = None

    @property
    def report(self) -> Report:
        """So far, or of the whole block once it has ended."""
        return public(self._block.report())

    def _failure(self) -> NumericsError:
        self._raised = NumericsError(render("text", self.report, ViewOptions()).removeprefix("FAILED  ").rstrip())
        return self._raised

    def __enter__(self) -> Self:
        self._block.begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        was_stopped = error is not None and error is self._raised
        self._raised = None  # Its traceback holds the program's tensors.
        is_explained = self._block.end(error, was_stopped=was_stopped)
        if error is not None and not is_explained:
            return
        report = self.report
        if report.failures:
            raise self._failure() from error
        if report.errors:
            raise TensorcheckError(report.errors[0].message)
        for each in problems.of_findings(report.findings):
            warnings.warn(str(each), RuntimeWarning, stacklevel=2)
