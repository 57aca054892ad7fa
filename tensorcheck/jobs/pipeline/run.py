"""The state of a pipeline. Steps add work to it, and the data is read only when one of them needs an answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from tensorcheck.core import words
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Entry, Finding, Report, Severity
from tensorcheck.core.tensor import Tensor
from tensorcheck.jobs import nonfinite
from tensorcheck.jobs.measure import Measured, locate_nonfinite
from tensorcheck.jobs.pipeline.flow import Flow, Reading
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.measure.plan import Job
from tensorcheck.numerics.stats import Stats


class Stopped(Exception):
    """The report says why."""


class Settings(NamedTuple):
    allow: Sequence[nonfinite.Allowance] = ()
    allow_fill: bool = False
    everything: bool = False  # Whether optimizer state, and integers in a cast, are changed too.
    check_each: bool = False
    message: str = ""
    strict: bool = False


class Step(ABC):
    """One thing that a pipeline can do."""

    title: str
    number = 0

    @abstractmethod
    def plan(self, run: "Run", entry: Entry) -> None:
        """Adds changes, probes and verdicts to the run, and in time fills in the step's entry in the report."""

    def __str__(self) -> str:
        return f"step {self.number}, {self.title}," if self.number else self.title


class Run:
    def __init__(self, flows: list[Flow], settings: Settings, engine: Engine, report: Report) -> None:
        self.flows, self.settings, self.engine, self.report = flows, settings, engine, report
        self.at_end: list[Callable[[], None]] = []  # Called after the last step, to add further probes.
        self.left_alone: dict[Flow, str] = {}
        self._verdicts: list[Callable[[], None]] = []

    def then(self, verdict: Callable[[], None]) -> None:
        """To be called after the next pass, unless an earlier verdict fails."""
        self._verdicts.append(verdict)

    def settle(self, label: str = "Measuring") -> None:
        """Makes a pass over the tensors that something waits for, and gives the verdicts."""
        waiting = [flow for flow in self.flows if flow.waiting]
        self.execute(waiting, [flow.job() for flow in waiting], label)
        verdicts, self._verdicts = self._verdicts, []
        for verdict in verdicts:
            self.stop_if_failed()
            verdict()
        self.stop_if_failed()

    def execute(self, flows: Sequence[Flow], jobs: Sequence[Job], label: str) -> list[object]:
        """The first jobs are the flows' own. Returns the results of any further ones."""
        results = self.engine.fold(jobs, label)
        for flow, result in zip(flows, results, strict=False):
            if type(result) is Failure:
                self.report.errors.append(flow.each.problem(result.message))
            else:
                flow.receive(result)
        if self.report.errors:
            raise Stopped
        return results[len(flows) :]

    def stop_if_failed(self) -> None:
        if not self.report.ok or (self.settings.strict and self.report.findings):
            raise Stopped

    def find(self, rule: str, severity: Severity, flow: Flow | None, message: str) -> None:
        if severity == "error" and self.settings.message:
            message = f"{self.settings.message}: {message}"
        path, name = (flow.path, flow.name) if flow else (None, None)
        self.report.findings.append(Finding(rule, severity, path, name, message))

    def warn_of_flushed(self, step: Step, flow: Flow, before: Stats, after: Stats) -> int:
        flushed = max(after.zeros - before.zeros, 0)
        if flushed > flow.tensor.size / 100:
            share = words.percent(flushed, flow.tensor.size)
            self.find("flushed", "warning", flow, f"{step} flushes {words.count(flushed, 'value')} ({share}) to zero")
        return flushed

    def allowed(self, flow: Flow) -> set[str]:
        return nonfinite.allowed_kinds(flow.each, self.settings.allow, allow_fill=self.settings.allow_fill)

    def forbid_nonfinite(self, flows: Sequence[Flow], wording: str, allowed: Callable[[Flow], Collection[str]]) -> None:
        """Fails on NaN or Inf at this point. `wording` has {} where they are described."""
        watched = [(flow, flow.measured(), flow.snapshot()) for flow in flows]
        self.then(partial(self._report_nonfinite, watched, wording, allowed))

    def _report_nonfinite(
        self,
        watched: list[tuple[Flow, Reading[Measured], Tensor]],
        wording: str,
        allowed: Callable[[Flow], Collection[str]],
    ) -> None:
        bad = [
            (flow, reading.value, tensor, kinds)
            for flow, reading, tensor in watched
            if reading.value.stats.nonfinite and (kinds := nonfinite.present(reading.value.stats, allowed(flow)))
        ]
        found = self.engine.attempt(partial(locate_nonfinite, tensor, m, kinds) for _, m, tensor, kinds in bad)
        for (flow, measured, tensor, kinds), location in zip(bad, found, strict=True):
            described = nonfinite.counted_at(tensor, measured.stats, kinds, getattr(location, "where", ""))
            advice = "" if "--exclude" in wording else nonfinite.advice(tensor, kinds)
            self.find("nonfinite", "error", flow, wording.replace("{}", described) + advice)

    def changeable(self, step: Step, *, casting: bool) -> list[Flow]:
        """The tensors that a clip or a cast applies to. It is an error if there are none."""
        chosen = []
        for flow in self.flows:
            if reason := self._reason_to_leave(flow, casting):
                self.left_alone.setdefault(flow, reason)
            else:
                chosen.append(flow)
                if flow.tensor.may_repeat and not casting:
                    message = (
                        f"{step} bounds its stored values, but those at a repeated index add up. Coalesce it first"
                    )
                    self.find("bound", "warning", flow, message)
        if not chosen:
            self.settle()
            reasons = "; ".join(sorted(set(self.left_alone.values())))
            raise UsageError(f"{step} has nothing to change. What was selected is {reasons}")
        return chosen

    def _reason_to_leave(self, flow: Flow, casting: bool) -> str | None:
        role, opted_in = flow.tensor.role, flow.each.opted_in
        if role == "index":
            return "an index, which never changes"
        if not flow.dtype.inexact and not casting:
            return "integer or bool, which a clip leaves alone"
        if opted_in or (
            self.settings.everything and role in ("data", "optimizer") and (flow.dtype.inexact or role == "data")
        ):
            return None
        if role in ("counter", "coordinate") or (role == "optimizer" and not flow.dtype.inexact):
            return f"a {'coordinate' if role == 'coordinate' else 'counter'}, which its exact name in --include adds"
        if role == "optimizer":
            return "optimizer state, which --all adds"
        # What an earlier cast made an integer was float data when it came in.
        return None if flow.tensor.dtype.inexact else "integer or bool, which --all adds"
