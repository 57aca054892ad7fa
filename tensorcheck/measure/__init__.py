"""Passes over the values of tensors. The Engine runs tasks on threads, and merges their results in order."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorcheck.core.boxes import Box, overlap
from tensorcheck.core.dtypes import Array
from tensorcheck.core.errors import ReadError, cause_of, why_unreadable
from tensorcheck.core.source import Fetcher, Source
from tensorcheck.core.threads import REMOTE_THREADS, Item, Result, map_on_threads, stop_if_cancelled
from tensorcheck.measure.plan import Job, Task, plan

if TYPE_CHECKING:
    from tensorcheck.core.checksums import Checksum, Run

_MAX_THREADS = 16  # Past this, the memory bus is the limit, and more threads only cost memory.
_TINY_BYTES = 1 << 15  # Work on tensors that are smaller than this on average runs on one thread.


class Failure(NamedTuple):
    """Stands in for the result of a job whose source could not be read."""

    message: str

    def merge(self, other: Any) -> "Failure":
        return self


class Progress:
    """Receives the progress of a pass. This base class ignores it."""

    def begin(self, label: str, total: int, *, in_bytes: bool = True) -> None: ...

    def advance(self, amount: float) -> None: ...

    def end(self) -> None: ...


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.fetcher = Fetcher()


_state = _ThreadState()


def read_block(source: Source, box: Box, fetcher: Fetcher) -> Array:
    """The values in a box. Any error of the format's library becomes a ReadError."""
    try:
        return source.read(box, fetcher)  # type: ignore[no-any-return]
    except Exception as error:
        raise ReadError(why_unreadable(error)) from error


def read_blocks(source: Source, region: Box | None = None) -> Iterator[tuple[Array, Box]]:
    """Each stored block with its box, or only those that touch `region`. A block is valid until the next is read."""
    fetcher = Fetcher()
    for box in source.blocks():
        if region is None or overlap(box, region) is not None:
            yield read_block(source, box, fetcher), box


def are_tiny(sizes: Sequence[int]) -> bool:
    """Whether work on inputs of these sizes in bytes is mostly Python's, so that threads would only share the GIL."""
    return sum(sizes) < _TINY_BYTES * len(sizes)


def _merge(results: dict[int, Any], position: int, result: Any) -> None:
    """Merges a block's result into that of its job. A Failure replaces any result, and then stays."""
    earlier = results.get(position)
    results[position] = result if earlier is None or type(result) is Failure else earlier.merge(result)


class TaskResult(NamedTuple):
    results: dict[int, Any]  # By the job's position.
    runs: list[tuple[int, "Checksum", "Run"]]  # The CRCs computed while reading, each with its job's position.
    nbytes: int  # Roughly how many bytes were read, for the progress bar.


def run_task(task: Task) -> TaskResult:
    """Reads each block of a task, runs its job's probe on it, and merges the results of each job."""
    fetcher = _state.fetcher
    fetcher.expect(task.extent)
    results: dict[int, Any] = {}
    runs, nbytes = [], 0
    for position, job, box in task.pieces:
        stop_if_cancelled()
        if type(results.get(position)) is Failure:
            continue
        try:
            block = job.source.read(box, fetcher)
        except Exception as error:  # Each format's library has errors of its own.
            results[position] = Failure(why_unreadable(error))
            fetcher.runs.clear()
            continue
        while fetcher.runs:
            runs.append((position, *fetcher.runs.popitem()))
        _merge(results, position, job.work(block, box))
        nbytes += min(block.nbytes, job.nbytes)
    fetcher.expect(None)
    return TaskResult(results, runs, nbytes)


def _attempt(call: Callable[[], Result]) -> Result | Failure:
    try:
        return call()
    except (ReadError, OSError) as error:
        return Failure(cause_of(error))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Engine:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        self.threads, self._user_chose_threads = threads or min(usable_cores(), _MAX_THREADS), threads is not None
        self.remote = False  # Whether reads wait for a network, in which case more threads than cores are faster.
        self.progress = progress or Progress()
        self._verified: set[Checksum] = set()

    def local(self) -> "Engine":
        """An engine that runs on this machine, for work that a cluster cannot do."""
        return self

    def close(self) -> None: ...

    def fold(self, jobs: Sequence[Job], label: str, finish: Callable[[int, Any], Any] | None = None) -> list[Any]:
        """Runs the jobs in one pass, and returns the merged result of each.

        A result is None if the job has no blocks, and a Failure if its source is unreadable or corrupt. As soon as a
        result is complete, it is replaced by `finish(position, result)`. That keeps large results from piling up.
        """
        merged: dict[int, Any] = {}
        finished = 0

        def finish_up_to(stop: int) -> None:
            nonlocal finished
            for position in range(finished, stop):
                if finish and type(result := merged.get(position)) is not Failure:
                    merged[position] = finish(position, result)
            finished = max(finished, stop)

        runs: dict[Checksum, list[Run]] = {}
        readers: set[tuple[int, Checksum]] = set()  # Which job read which member, so that a wrong CRC fails that job.
        sizes = [job.nbytes for job in jobs]
        self.progress.begin(label, sum(sizes))
        outcomes = self.map(run_task, plan(jobs), tiny=are_tiny(sizes))
        try:
            for done in outcomes:
                finish_up_to(min(done.results, default=0))
                for position, result in done.results.items():
                    _merge(merged, position, result)
                for position, checksum, run in done.runs:
                    runs.setdefault(checksum, []).append(run)
                    readers.add((position, checksum))
                self.progress.advance(done.nbytes)
        finally:
            outcomes.close()
            self.progress.end()
        finish_up_to(len(jobs))
        if damaged := self._damaged(runs):
            for position, checksum in readers:
                if checksum in damaged and type(merged.get(position)) is not Failure:
                    merged[position] = damaged[checksum]
        return [merged.get(position) for position in range(len(jobs))]

    def verify(self, members: Iterable["Checksum"]) -> dict["Checksum", Failure]:
        """The members whose bytes do not match their checksums. Those that a pass has verified are not read again."""
        return self._damaged({checksum: [] for checksum in members})

    def _damaged(self, runs: Mapping["Checksum", list["Run"]]) -> dict["Checksum", Failure]:
        if not runs:
            return {}
        from tensorcheck.measure.verification import damaged_members

        return damaged_members(self, self._verified, runs)

    def attempt(self, calls: Iterable[Callable[[], Result]], *, tiny: bool = False) -> list[Result | Failure]:
        """Runs calls that read tensors by themselves, outside a pass. A call that cannot read gives a Failure."""
        return list(self.map(_attempt, calls, tiny=tiny))

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, tiny: bool = False
    ) -> Generator[Result, None, None]:
        """The function's result for each item, in order. Local work that is `tiny` (see `are_tiny`) uses one thread."""
        if self.remote:
            return map_on_threads(function, items, self.threads if self._user_chose_threads else REMOTE_THREADS)
        return map_on_threads(function, items, 1 if tiny else self.threads)
