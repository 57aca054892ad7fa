"""tensorcheck timeline"""

from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import reporting
from tensorcheck.core.errors import cause_of
from tensorcheck.core.report import Problem, Report
from tensorcheck.jobs.inputs import Selection
from tensorcheck.jobs.policy import Policy
from tensorcheck.jobs.timeline.job import timeline
from tensorcheck.measure.engine import Engine
from tensorcheck.render import plot


@reporting
@click.command("timeline", short_help="Find when and where a run went NaN, and which checkpoint is safe.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
@click.option("--plot", "picture", type=click.Path(dir_okay=False), help="Draw the norms into a .png, .svg or .pdf.")
@options.allow
@options.allow_fill
@options.selection
@options.engine
def command(
    paths: tuple[str, ...], picture: str | None, allow: Any, allow_fill: Any, selection: Selection, engine: Engine
) -> Report:
    """Follow every tensor through checkpoints (files or folders), or through one folder that holds them.

    \b
    Example:
      tensorcheck timeline run/ --plot run.png
    """
    if picture:
        plot.require()
    report = timeline(paths, selection, Policy(options.rules_allowing(allow), bool(allow_fill)), engine)
    try:
        if picture:
            plot.draw(report, picture)
            report.notes.append(f"Drew {picture}")
    except (OSError, ValueError) as error:
        report.errors.append(Problem(picture, None, f"cannot draw the plot: {cause_of(error)}"))
    return report
