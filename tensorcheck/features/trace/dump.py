"""Saves the modules' outputs. They go to a nameless file as they come, since a format must know them all first."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import ExitStack

import numpy as np

from tensorcheck.core.boxes import Box
from tensorcheck.core.dtypes import FLOAT32, FLOAT64, Array
from tensorcheck.core.errors import WriteError, cause_of
from tensorcheck.core.source import Derived, Fetcher
from tensorcheck.core.tensor import Tensor
from tensorcheck.files.formats import writer_of
from tensorcheck.files.formats.common.sinks import scratch_beside
from tensorcheck.files.formats.common.strided import Strided
from tensorcheck.inspection import saving
from tensorcheck.runtime import Runtime
from tensorcheck.tracing.events import Output


class _AsFloat64(Derived):
    def read(self, box: Box, fetcher: Fetcher) -> Array:
        return np.asarray(self.inner.read(box, fetcher), np.float64)


class Dump:
    def __init__(self, path: str, steps: range, runtime: Runtime, *, force: bool) -> None:
        self._runtime = runtime
        self.path, self.steps, self.force = path, steps, force
        with runtime.files.in_use():
            self._format = saving.format_for(path, force=force)
        # The dump is written while Python exits. If h5py is first imported then, it misses its cleanup, and crashes.
        writer_of(self._format)
        self._open = ExitStack()
        try:
            self._spool = self._open.enter_context(scratch_beside(path))
        except OSError as error:
            raise WriteError(f"cannot write {path}: {cause_of(error)}") from error
        self._sources: dict[str, Strided] = {}
        self._calls: Counter[str] = Counter()
        self._failure: OSError | None = None

    def wants(self, step: int) -> bool:
        return step in self.steps and not self._failure

    def add(self, module: Hashable, path: str, outputs: Sequence[Output], step: int) -> None:
        name = path if len(self.steps) == 1 else f"{path}@{step}"
        self._calls[name] += 1
        if self._calls[name] > 1:
            name += f"#{self._calls[name]}"
        try:
            for output in outputs:
                start = self._spool.size
                for block in output.blocks():
                    self._spool.append(block.tobytes())
                key = f"{name}:{output.key}" if output.key else name
                self._sources[key.replace("/", "_")] = Strided(self._spool, start, output.shape, block.dtype)
        except OSError as error:  # The program must not see it as its own.
            self._failure = error

    def write(self) -> list[str]:
        """All in one type, which is exact, as safetensors would put wider ones first."""
        with self._open, self._runtime.files.in_use():
            if self._failure:
                raise WriteError(f"cannot write {self.path}: {cause_of(self._failure)}")
            if not self._sources:
                raise WriteError(f"{self.path} is not written: no module returned floats in the steps asked for")
            if any(source.raw == np.float64 for source in self._sources.values()):
                tensors = [Tensor(name, FLOAT64, _AsFloat64(source)) for name, source in self._sources.items()]
            else:
                tensors = [Tensor(name, FLOAT32, source) for name, source in self._sources.items()]
            return saving.write(tensors, self.path, self._format, self._runtime.engine, force=self.force).paths
