"""Runs tasks on threads, and merges their results in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from tensorcheck.core.errors import ReadError, cause_of
from tensorcheck.core.source import Fetcher
from tensorcheck.measure.plan import Job, Task, plan

Item = TypeVar("Item")
Result = TypeVar("Result")

REMOTE_THREADS = 16
_TINY_BYTES = 1 << 15


class Failure(NamedTuple):
    """Stands in for the result of a job whose source could not be read."""

    message: str

    def merge(self, other: Any) -> "Failure":
        return self


class Progress:
    """Is told how a pass goes. This one does nothing with it."""

    def begin(self, label: str, nbytes: int) -> None: ...

    def advance(self, nbytes: float) -> None: ...

    def end(self) -> None: ...


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.fetcher = Fetcher()
        self.stopping = threading.Event()


_state = _ThreadState()


def _merge(results: dict[int, Any], position: int, result: Any) -> None:
    earlier = results.get(position)
    results[position] = result if earlier is None or type(result) is Failure else earlier.merge(result)


def run_task(task: Task) -> tuple[dict[int, Any], int]:
    """Each job's result, and about how many bytes were read."""
    fetcher, stopping = _state.fetcher, _state.stopping
    fetcher.expect(task.extent)
    results: dict[int, Any] = {}
    done = 0
    for position, job, box in task.pieces:
        if stopping.is_set():
            break
        if type(results.get(position)) is Failure:
            continue
        try:
            block = job.source.read(box, fetcher)
        except Exception as error:  # Each format's library has errors of its own.
            results[position] = Failure(cause_of(error))
            continue
        _merge(results, position, job.work(block, box))
        done += min(block.nbytes, job.nbytes)
    fetcher.expect(None)
    return results, done


def _attempt(call: Callable[[], Result]) -> Result | Failure:
    try:
        return call()
    except (ReadError, OSError) as error:
        return Failure(cause_of(error))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Engine:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        # Past 16, the memory bus is the limit, and more threads only cost memory.
        self.threads, self._chosen = threads or min(usable_cores(), 16), threads is not None
        self.remote = False  # Whether reads wait for a network, so that more threads than cores pay.
        self.progress = progress or Progress()

    def local(self) -> "Engine":
        """An engine on this machine."""
        return self

    def close(self) -> None: ...

    def fold(self, jobs: Sequence[Job], label: str) -> list[Any]:
        """Each job's merged result: a Failure if it could not be read, or None if it has no blocks."""
        merged: dict[int, Any] = {}
        self.progress.begin(label, nbytes := sum(job.nbytes for job in jobs))
        outcomes = self.map(run_task, plan(jobs), tiny=nbytes < _TINY_BYTES * len(jobs))
        try:
            for results, done in outcomes:
                for position, result in results.items():
                    _merge(merged, position, result)
                self.progress.advance(done)
        finally:
            outcomes.close()
            self.progress.end()
        return [merged.get(position) for position in range(len(jobs))]

    def attempt(self, calls: Iterable[Callable[[], Result]]) -> list[Result | Failure]:
        """For work that reads a tensor in an order of its own."""
        return list(self.map(_attempt, calls))

    def map(
        self, function: Callable[[Item], Result], items: Iterable[Item], *, tiny: bool = False
    ) -> Generator[Result, None, None]:
        """With `tiny`, the work is mostly Python's, and threads would only take turns at the GIL."""
        if self.remote:
            return map_on_threads(function, items, self.threads if self._chosen else REMOTE_THREADS)
        return map_on_threads(function, items, 1 if tiny else self.threads)


def map_on_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Results in order. Only a few items are in flight, so that memory stays constant."""
    remaining = iter(items)
    head = list(islice(remaining, 2))
    if threads == 1 or len(head) < 2:
        yield from map(function, chain(head, remaining))
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    stopping = threading.Event()
    pool = ThreadPoolExecutor(threads, initializer=lambda: setattr(_state, "stopping", stopping))
    running: deque[Future[Result]] = deque()
    try:
        for item in chain(head, remaining):
            running.append(pool.submit(function, item))
            if len(running) > 4 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
