"""tensorcheck diff"""

from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import reporting
from tensorcheck.core.report import Report
from tensorcheck.core.selection import Selection
from tensorcheck.jobs.diff.job import Settings, diff_paths
from tensorcheck.jobs.diff.results import Diff
from tensorcheck.measure.engine import Engine


@reporting
@click.command("diff", short_help="Compare two files or folders, across formats and dtypes.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--rtol", type=options.TOLERANCE, help="Accept |a - b| <= atol + rtol·|b|.")
@click.option("--atol", type=options.TOLERANCE, help="See --rtol.")
@click.option(
    "--strip-prefix", "prefixes", metavar="TEXT", multiple=True, help="Remove it from the names on both sides."
)
@options.selection
@options.engine
def command(a: str, b: str, selection: Selection, engine: Engine, **settings: Any) -> Report[Diff]:
    """Compare A with the reference B. By default exactly, or within one rounding between different float types.

    \b
    Examples:
      tensorcheck diff model-fp16/ model/
      tensorcheck diff new.pt old.safetensors --strip-prefix module. --rtol 1e-5
    """
    return diff_paths(a, b, selection, Settings(**settings), engine)
