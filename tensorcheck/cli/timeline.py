"""tensorcheck timeline"""

import os
from dataclasses import replace
from typing import Any

import click

from tensorcheck.cli import files, options
from tensorcheck.cli.output import reporting
from tensorcheck.core import extras
from tensorcheck.core.errors import cause_of, require_local
from tensorcheck.core.findings import failed
from tensorcheck.features.timeline import job, plot
from tensorcheck.features.timeline.request import Request
from tensorcheck.features.timeline.results import Timeline
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime


@reporting
@click.command("timeline", short_help="Find when and where a run went wrong, and which checkpoint is safe.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--axis",
    metavar="AXIS",
    help="Each index of this axis is a step: a number, or a dimension's name. For one file, time by default.",
)
@click.option("--assert", "assert_", type=options.CONDITION, multiple=True, help="Fail unless it holds at every step.")
@click.option("--plot", "plot_path", type=click.Path(dir_okay=False), help="Draw the norms into a .png, .svg or .pdf.")
@options.allow_fill
@options.selection
def command(runtime: Runtime, paths: tuple[str, ...], plot_path: str | None, **flags: Any) -> Report[Timeline]:
    """Follow every tensor through checkpoints (files or folders), one folder that holds them, or one file's steps.

    \b
    Examples:
      tensorcheck timeline run/ --plot run.png
      tensorcheck timeline ocean.nc --axis time --assert 'absmax < 400'
    """
    if plot_path:
        require_local(plot_path, "a plot")
        extras.require("matplotlib", "plot", "--plot")
    report = job.run(Request(paths, **flags), runtime)
    if not plot_path:
        return report
    try:
        with files.new_file(plot_path, report) as staged:
            plot.draw(report, staged, os.path.splitext(plot_path)[1][1:] or "png")
    except (OSError, ValueError) as error:
        return report.with_item(failed(plot_path, None, f"cannot draw the plot: {cause_of(error)}"))
    return replace(report, notes=[*report.notes, f"Drew {plot_path}"])
