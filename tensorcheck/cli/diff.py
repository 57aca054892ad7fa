"""tensorcheck diff"""

from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import reporting
from tensorcheck.features.diff import job
from tensorcheck.features.diff.request import Request
from tensorcheck.features.diff.results import Diff
from tensorcheck.policy import DIFF_MATCHES, DIFF_ORDERS, relative_limit
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime


@reporting
@click.command("diff", short_help="Compare two files or folders, across formats and dtypes.")
@click.argument("a", type=options.PATH)
@click.argument("b", type=options.PATH)
@click.option("--rtol", type=options.TOLERANCE, help="Accept |a - b| <= atol + rtol·|b|.")
@click.option("--atol", type=options.TOLERANCE, help="See --rtol.")
@click.option(
    "--max-rel-l2",
    type=options.Checked("SHARE", relative_limit),
    help="Accept |a - b| / |b| up to this, such as 15%, if no row is plainly wrong.",
)
@click.option(
    "--match", type=click.Choice(DIFF_MATCHES), help="Pair tensors by their names (the default), or by their values."
)
@click.option("--strip-prefix", metavar="TEXT", multiple=True, help="Remove this prefix from the names on both sides.")
@click.option(
    "--rename", metavar="REGEX TEXT", nargs=2, multiple=True, help="Replace the matches of REGEX in tensor names."
)
@click.option("--common", is_flag=True, default=None, help="Compare only the tensors that both sides have.")
@click.option("--sort", type=click.Choice(DIFF_ORDERS), metavar="KEY", help=f"One of {', '.join(DIFF_ORDERS)}.")
@options.as_stored
@options.selection
def command(runtime: Runtime, **flags: Any) -> Report[Diff]:
    """Compare A with the reference B. By default exactly, or within one rounding between different float types.

    \b
    Examples:
      tensorcheck diff model-fp16/ model/
      tensorcheck diff model.Q4_K_M.gguf model/ --match values --max-rel-l2 15%
      tensorcheck diff new.pt old.safetensors --strip-prefix module. --rtol 1e-5
    """
    return job.run(Request(**flags), runtime)
