"""Answers "my run went NaN: when, where, and which checkpoint is safe?"."""

import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from tensorcheck.core import words
from tensorcheck.core.report import Entry, Finding, Report
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.jobs.inputs import Selection, open_paths
from tensorcheck.jobs.policy import Policy
from tensorcheck.jobs.scan import scan_files
from tensorcheck.jobs.timeline.jumps import Series, jump_ratio, kind_of, where_above
from tensorcheck.jobs.timeline.order import checkpoints, step_of
from tensorcheck.jobs.timeline.slots import owners
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.storage.stores import open_handles

_JUMPS_LOCATED = 3


def timeline(paths: Sequence[str], selection: Selection, policy: Policy, engine: Engine) -> Report:
    report = Report("timeline")
    run = _Run(report, engine)
    for parts in checkpoints(paths, selection.exclude_files, report):
        with open_handles():
            scan = Report("scan")
            opened = open_paths(parts, selection, engine, scan)
            scan_files(opened.files, selection, policy, engine, scan)
            run.add(
                parts[0],
                dict(zip(opened.files, (located.relative for located in opened.inputs.files), strict=True)),
                scan,
            )
    report.body = run.summary()
    return report


class _Run:
    def __init__(self, report: Report, engine: Engine) -> None:
        self.report, self.engine = report, engine
        self.series: dict[str, Series] = {}
        self.checkpoints: list[Entry] = []
        self.last_clean: str | None = None
        self.first_warning: Finding | None = None
        self.first_nonfinite: Finding | None = None
        self.odd_numbers: set[str | None] = set()

    def add(self, path: str, files: Mapping[TensorFile, str], scan: Report) -> None:
        self.report.errors += [error._replace(file=error.file or path) for error in scan.errors]
        self.report.notes += [
            note for note in scan.notes if note not in self.report.notes and "holds no tensors" not in note
        ]
        failures = {(f.file, f.tensor): f for f in scan.findings if f.severity == "error"}
        typical, slots, new, jumps, spread = self._typical_sizes(), owners(list(files)), [], [], 0
        for key, file, tensor, entry in _followed(files, scan, step_of(path)):
            series = self.series.setdefault(key, Series(tensor.role))
            series.owner = series.owner or slots.get(tensor.name)
            failure = failures.get((file.path, tensor.name))
            if failure and not any(bad for _, _, bad in series.figures.values()):
                new.append(failure._replace(message=failure.message + _belonging(series)))
            now = float(entry["absmax"] or 0), float(entry["l2"])
            if not failure and (ratio := jump_ratio(key, series, now, typical)):
                jumps.append((ratio, file, tensor, series, series.peak, now))
            spread += bool(failure)
            bad = max(entry["nan"] + entry["posinf"] + entry["neginf"], 1) if failure else 0
            series.figures[len(self.checkpoints)] = (*now, bad)
            series.peak, series.nonzero = (
                (max(series.peak[0], now[0]), max(series.peak[1], now[1])),
                series.nonzero + bool(now[0]),
            )
        jumps.sort(key=lambda jump: -jump[0])
        signs = [self._describe_jump(*jump, closely=rank < _JUMPS_LOCATED) for rank, jump in enumerate(jumps)]
        numbers = self._new_odd_numbers(scan)
        if not self.first_nonfinite:
            self.report.findings += signs
            self.first_warning = self.first_warning or next(iter(signs + numbers), None)
        self.report.findings += (
            new + numbers + [f for f in scan.findings if f.severity == "warning" and f.rule != "python-float"]
        )
        self.first_nonfinite = self.first_nonfinite or next(iter(new), None)
        if not (self.first_warning or self.first_nonfinite or scan.errors):
            self.last_clean = path
        status = (
            "unreadable"
            if scan.errors
            else "nonfinite"
            if spread
            else "warning"
            if signs or numbers or self.first_warning
            else "clean"
        )
        totals = scan.body["totals"]
        self.checkpoints.append(
            {
                "path": path,
                "step": step_of(path),
                "status": status,
                "tensors": totals["tensors"],
                "nonfinite_tensors": spread,
            }
            | {"nan": totals["nan"], "inf": totals["posinf"] + totals["neginf"], "global_norm": totals["global_norm"]}
        )

    def _typical_sizes(self) -> dict[str, float]:
        sizes: dict[str, list[float]] = {}
        for key, series in self.series.items():
            sizes.setdefault(kind_of(key, series.role), []).append(series.peak[0])
        return {kind: statistics.median_high(each) for kind, each in sizes.items()}

    def _new_odd_numbers(self, scan: Report) -> list[Finding]:
        """Python numbers that have gone NaN or Inf. `best = inf` in the first checkpoint is only a start."""
        odd = [f for f in scan.findings if f.rule == "python-float" and f.tensor not in self.odd_numbers]
        self.odd_numbers.update(finding.tensor for finding in odd)
        return [finding for finding in odd if self.checkpoints or finding.message.endswith("NaN")]

    def _describe_jump(
        self,
        ratio: float,
        file: TensorFile,
        tensor: Tensor,
        series: Series,
        before: tuple[float, float],
        now: tuple[float, float],
        *,
        closely: bool,
    ) -> Finding:
        series.flagged = True
        at = int(now[1] * before[0] > 10 * now[0] * before[1])  # The norm, if that is what moved.
        message = (
            f"{('absmax', 'the norm')[at]} jumped from {words.number(before[at], 2)} to {words.number(now[at], 2)}"
        )
        if closely and not at and tensor.size > 1:
            (where,) = self.engine.attempt([partial(where_above, tensor, 10 * before[0])])
            message += "" if isinstance(where, Failure) else f", {where}"
        return Finding("jump", "warning", file.path, tensor.name, message + _belonging(series))

    def summary(self) -> Entry:
        def column(series: Series, at: int) -> list[float | None]:
            return [series.figures[n][at] if n in series.figures else None for n in range(len(self.checkpoints))]

        firsts = {"first_warning": self.first_warning, "first_nonfinite": self.first_nonfinite}
        return {
            "timeline": {
                "last_clean": self.last_clean,
                **{key: found and found._asdict() for key, found in firsts.items()},
            },
            "checkpoints": self.checkpoints,
            "series": [
                {"name": key, "role": series.role, "jumped": series.flagged}
                | {
                    "parameter": series.owner and series.owner.parameter,
                    "inferred": bool(series.owner and series.owner.inferred),
                }
                | {"absmax": column(series, 0), "l2": column(series, 1), "nonfinite": column(series, 2)}
                for key, series in self.series.items()
            ],
        }


def _followed(
    files: Mapping[TensorFile, str], scan: Report, step: int | None
) -> list[tuple[str, TensorFile, Tensor, Entry]]:
    """The float tensors, each under a key that is the same in every checkpoint."""
    counts = Counter(tensor.name for file in files for tensor in file.tensors)
    followed = []
    for (file, relative), listed in zip(files.items(), scan.body["files"], strict=True):
        label = re.sub(rf"(?<!\d)0*{step}(?!\d)", "*", relative)
        tensors = {tensor.name: tensor for tensor in file.tensors}
        for entry in listed["tensors"]:
            if (tensor := tensors[entry["name"]]).dtype.inexact and "same_as" not in entry:
                named_after_file = len(counts) == 1 and relative.startswith(f"{tensor.name}.")
                key = (
                    "tensor"
                    if named_after_file
                    else f"{label}:{tensor.name}"
                    if counts[tensor.name] > 1
                    else tensor.name
                )
                followed.append((key, file, tensor, entry))
    return followed


def _belonging(series: Series) -> str:
    return f" (the state of {series.owner.parameter}{', inferred' * series.owner.inferred})" if series.owner else ""
