"""Runs a pipeline over files: plans its steps, makes the last pass, and writes only if all is well."""

import contextlib
from collections.abc import Mapping, Sequence

from tensorcheck.core import boxes, globs
from tensorcheck.core.errors import NumericsError, WriteError
from tensorcheck.core.report import Entry, Problem, Report
from tensorcheck.core.source import Retiled
from tensorcheck.core.tensor import Tensor, TensorFile
from tensorcheck.formats.common.sinks import Sink
from tensorcheck.jobs import listing, nonfinite
from tensorcheck.jobs.inputs import Selected, Selection, check_unchanged, open_paths, select
from tensorcheck.jobs.measure import entry_of, locate_nonfinite, verify_checksums
from tensorcheck.jobs.pipeline.flow import Flow, copy_job
from tensorcheck.jobs.pipeline.outputs import Destination, Outputs
from tensorcheck.jobs.pipeline.run import Run, Settings, Step, Stopped
from tensorcheck.measure.engine import Engine, Failure
from tensorcheck.storage.stores import open_handles


def run_pipeline(
    command: str,
    paths: Sequence[str],
    steps: Sequence[Step],
    selection: Selection,
    destination: Destination,
    settings: Settings,
    engine: Engine,
) -> Report:
    report = Report(command, {"steps": [], "dry_run": not destination.writes, "written": []})
    with open_handles(), contextlib.suppress(Stopped):
        if destination.writes and (local := engine.local()) is not engine:
            engine = local
            report.notes.append("Writes are not distributed: this ran on this machine, without the cluster")
        opened = open_paths(paths, selection, engine, report)
        selected = _without_excluded_ties(select(opened.files, selection, report), selection, report)
        report.errors += [each.problem(failure.message) for each, failure in verify_checksums(selected, engine).items()]
        if report.errors:
            raise Stopped
        outputs = Outputs(destination, paths, opened, report)
        run = Run([Flow(each) for each in selected], settings, engine, report)
        try:
            plan_steps(run, steps)
            _plan_last_checks(run, opened.files)
            _last_pass(run, outputs, opened.files)
        except NumericsError as error:
            run.find("fill", "error", None, str(error))
        except WriteError as error:
            report.errors.append(Problem(None, None, str(error)))
    if destination.writes and not report.body["written"]:
        report.findings[:] = [
            f._replace(message=f"{f.message}; nothing was written") if f.severity == "error" else f
            for f in report.findings
        ]
    return report


def _without_excluded_ties(selected: list[Selected], selection: Selection, report: Report) -> list[Selected]:
    """Changing one name of a tied tensor would change the others."""
    excluded = {
        (file, tensor.tie)
        for file in {each.file for each in selected}
        for tensor in file.tensors
        if tensor.tie and globs.matches_any(tensor.name, selection.exclude)
    }
    kept = [each for each in selected if (each.file, each.tensor.tie) not in excluded]
    report.notes += [
        f"{each.tensor.name} is left out, as it is tied to an excluded name"
        for each in selected
        if (each.file, each.tensor.tie) in excluded
    ]
    if selected and not kept:
        report.errors.append(Problem(None, None, "nothing to change: every tensor is excluded, or tied to one that is"))
    return kept


def plan_steps(run: Run, steps: Sequence[Step]) -> None:
    for number, step in enumerate(steps, 1):
        step.number = number if run.report.command == "run" else 0
        entry: Entry = {"step": step.title}
        run.report.body["steps"].append(entry)
        step.plan(run, entry)
        if run.settings.check_each:
            run.forbid_nonfinite(run.flows, f"after {step} it holds {{}}", run.allowed)


def _plan_last_checks(run: Run, files: Sequence[TensorFile]) -> None:
    for watch in run.at_end:
        watch()
    measured = {flow: flow.measured() for flow in run.flows}

    def describe() -> None:
        entries = {}
        for flow, reading in measured.items():
            entries[flow.tensor] = entry = entry_of(flow.tensor, flow.dtype, reading.value.stats)
            if kinds := nonfinite.present(reading.value.stats):
                entry["first_nonfinite"] = list(locate_nonfinite(flow.snapshot(), reading.value, kinds).first)
            if flow in run.left_alone and not flow.changes:
                entry["left_alone"] = run.left_alone[flow]
            if accepted := nonfinite.counted(reading.value.stats, run.allowed(flow)):
                entry["allowed"] = accepted
            listing.add_other_names(flow.each, entries)
            if unwritten := nonfinite.unwritten_finding(
                flow.each, run.allowed(flow), allow_fill=run.settings.allow_fill
            ):
                run.report.findings.append(unwritten)
        totals = listing.totals({flow.each: reading.value.stats for flow, reading in measured.items()}, entries)
        totals["bytes"] = sum(flow.dtype.bytes_for(flow.tensor.size) for flow in run.flows)
        run.report.body.update(totals=totals, files=listing.file_entries(files, entries))

    run.then(describe)
    wording = "the result still holds {}, from the input"
    run.forbid_nonfinite(run.flows, wording, lambda flow: run.allowed(flow) | flow.excused)


def _last_pass(run: Run, outputs: Outputs, files: Sequence[TensorFile]) -> None:
    flows: dict[TensorFile, list[Flow]] = {file: [] for file in files}
    for flow in run.flows:
        flows[flow.each.file].append(flow)
    outputs.prepare(flows)
    with outputs.staging():
        for file in files:
            with outputs.sinks(file) as sinks:
                if sinks:
                    write_pass(run, flows[file], sinks, f"Writing {file.path}")
        run.settle("Checking")
        check_unchanged(files, run.report)
        run.stop_if_failed()
        outputs.commit()


def write_pass(run: Run, flows: Sequence[Flow], sinks: Mapping[Tensor, Sink], label: str) -> None:
    """Changes, measures and writes each block at one go. Sinks of tensors that no flow carries get copies."""
    own = {flow.tensor for flow in flows}
    by_tie = {flow.tensor.tie: flow for flow in flows if flow.tensor.tie}
    jobs = [flow.job(sinks.get(flow.tensor)) for flow in flows]
    copied = [tensor for tensor in sinks if tensor not in own]
    for tensor in copied:
        sink, flow = sinks[tensor], by_tie.get(tensor.tie)
        tile = boxes.common_tile(tensor.source.tile, sink.tile or tensor.source.tile)
        source = flow.source(tensor, sink.tile) if flow else Retiled(tensor.source, tile)
        jobs.append(copy_job(source, flow.changes if flow else (), sink, tensor.nbytes))
    for tensor, result in zip(copied, run.execute(flows, jobs, label), strict=True):
        if isinstance(result, Failure):
            raise WriteError(f"{tensor.name} cannot be copied: {result.message}")
