"""What clip, cast and run share."""

import functools
from collections.abc import Sequence
from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import is_strict
from tensorcheck.core.errors import UsageError
from tensorcheck.core.report import Report
from tensorcheck.jobs.pipeline.job import run_pipeline
from tensorcheck.jobs.pipeline.outputs import Destination
from tensorcheck.jobs.pipeline.run import Settings
from tensorcheck.numerics.cast import OVERFLOW_POLICIES


def _axes(text: str) -> Sequence[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"'{text}' is not a list of axes, such as 0,1") from None


axes = click.option("--axes", type=options.Parsed("0,1", _axes), help="Take a norm along these axes, for each slice.")
overflow = click.option(
    "--overflow",
    type=click.Choice(OVERFLOW_POLICIES),
    default="error",
    help="For values out of range: refuse (the default), clamp, or let them overflow.",
)


def _destination(out: str | None, in_place: bool, force: bool) -> Destination:
    if out is not None and in_place:
        raise click.UsageError("pass -o or --in-place, not both")
    return Destination(out, in_place, force)


def pipeline_command(steps_of: options.Command) -> options.Command:
    """For a function that turns a command's own flags, and whether it writes, into steps."""

    @click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=options.PATH)
    @options.setting(
        "destination",
        _destination,
        click.option(
            "-o",
            "--output",
            "out",
            type=click.Path(readable=False),
            help="The file, or for several inputs the folder, to write.",
        ),
        click.option("--in-place", is_flag=True, help="Replace the inputs. With neither this nor -o, it is a dry run."),
        options.force,
    )
    @options.setting(
        "settings",
        lambda allow, allow_fill, everything, message: Settings(allow, bool(allow_fill), everything, message=message),
        click.option("--all", "everything", is_flag=True, help="Also change optimizer state and, in a cast, integers."),
        options.allow,
        options.allow_fill,
        click.option("--message", default="", help="Words of your own, to add to a failed check."),
    )
    @options.selection
    @options.engine
    @functools.wraps(steps_of)
    def command(
        paths: Any, selection: Any, destination: Destination, settings: Settings, engine: Any, **own: Any
    ) -> Report:
        settings = settings._replace(strict=is_strict(), check_each=own.pop("check_each", False))
        steps = steps_of(writes=destination.writes, **own)
        name = click.get_current_context().command.name or ""
        return run_pipeline(name, list(paths), steps, selection, destination, settings, engine)

    return command
