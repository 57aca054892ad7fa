"""A progress bar on stderr, for passes that turn out to be long."""

import time
from typing import TYPE_CHECKING

from tensorcheck.measure import Progress

if TYPE_CHECKING:
    import rich.progress

DELAY_SECONDS = 0.5  # A shorter pass shows no bar, and so does not spend time importing rich.


class ProgressBar(Progress):
    def begin(self, label: str, total: int, *, in_bytes: bool = True) -> None:
        self._label, self._total, self._in_bytes, self._done = label, total, in_bytes, 0.0
        self._start = time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def advance(self, amount: float) -> None:
        self._done += amount
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done)
        elif time.monotonic() - self._start > DELAY_SECONDS:
            self._bar = _new_bar(self._in_bytes)
            self._bar.add_task(self._label, total=self._total, completed=int(self._done))
            self._bar.start()

    def end(self) -> None:
        if self._bar:
            self._bar.stop()


def _new_bar(in_bytes: bool) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    in_transfer = [progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()]
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(in_transfer if in_bytes else [progress.TaskProgressColumn()]),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # A function under gradcheck may print.
        refresh_per_second=5,
    )
