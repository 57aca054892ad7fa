"""tensorcheck scan"""

from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import reporting
from tensorcheck.core.report import Report
from tensorcheck.engine.engine import Engine
from tensorcheck.jobs.inputs import Selection
from tensorcheck.jobs.scan import Checks, scan_paths
from tensorcheck.render.views.tensors import SORT_KEYS


@click.command("scan", short_help="Find NaN and Inf, and report norms and other statistics.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--assert",
    "conditions",
    type=options.CONDITION,
    multiple=True,
    help="Fail unless it holds for every tensor.",
)
@options.allow
@options.allow_fill
@click.option("--detail", is_flag=True, help="Draw each tensor's magnitudes against the float16 and fp8 ranges.")
@click.option("--sort", type=click.Choice(list(SORT_KEYS)), metavar="KEY", help=f"One of {', '.join(SORT_KEYS)}.")
@options.selection
@options.engine
@reporting
def command(paths: tuple[str, ...], selection: Selection, engine: Engine, **checks: Any) -> Report:
    """Find NaN and Inf in files, folders and shard indexes, and report each tensor's statistics.

    \b
    Examples:
      tensorcheck scan model.safetensors
      tensorcheck scan checkpoints/ --assert 'absmax < 65504' --allow '*.mask:-inf'
    """
    return scan_paths(paths, selection, Checks(**checks), engine)
