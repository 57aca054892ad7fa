"""tensorcheck diff"""

from collections.abc import Sequence
from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import reporting
from tensorcheck.core.report import Report
from tensorcheck.core.selection import Selection
from tensorcheck.jobs.diff.job import SORT_KEYS, Settings, diff_paths
from tensorcheck.jobs.diff.names import Rename
from tensorcheck.jobs.diff.results import Diff
from tensorcheck.measure.engine import Engine


@reporting
@click.command("diff", short_help="Compare two files or folders, across formats and dtypes.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--rtol", type=options.TOLERANCE, help="Accept |a - b| <= atol + rtol·|b|.")
@click.option("--atol", type=options.TOLERANCE, help="See --rtol.")
@click.option("--max-rel-l2", type=options.TOLERANCE, help="Accept |a - b| / |b| up to this, for each whole tensor.")
@click.option(
    "--strip-prefix", "prefixes", metavar="TEXT", multiple=True, help="Remove it from the names on both sides."
)
@click.option("--rename", metavar="REGEX TEXT", nargs=2, multiple=True, help="Replace what matches in the names.")
@click.option("--common", is_flag=True, help="Compare only the tensors that both sides have.")
@options.allow
@click.option("--sort", "order", type=click.Choice(SORT_KEYS), metavar="KEY", help=f"One of {', '.join(SORT_KEYS)}.")
@options.as_stored
@options.selection
@options.engine
def command(
    a: str,
    b: str,
    rename: Sequence[tuple[str, str]],
    as_stored: bool,
    selection: Selection,
    engine: Engine,
    **settings: Any,
) -> Report[Diff]:
    """Compare A with the reference B. By default exactly, or within one rounding between different float types.

    \b
    Examples:
      tensorcheck diff model-fp16/ model/
      tensorcheck diff model-int4/ model/ --max-rel-l2 0.15
      tensorcheck diff new.pt old.safetensors --strip-prefix module. --rtol 1e-5
    """
    selection = selection._replace(read=selection.read._replace(as_stored=as_stored))
    renames = [Rename.of(pattern, text) for pattern, text in rename]
    return diff_paths(a, b, selection, Settings(renames=renames, **settings), engine)
