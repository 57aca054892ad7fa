"""tensorcheck trace"""

import re
import sys
from typing import Any

import click

from tensorcheck.cli import options
from tensorcheck.cli.output import reporting
from tensorcheck.core.errors import UsageError
from tensorcheck.features.trace import job, ranks
from tensorcheck.features.trace.job import Program
from tensorcheck.features.trace.request import Request, fit_types, for_this_rank
from tensorcheck.features.trace.results import Trace
from tensorcheck.report import Report
from tensorcheck.runtime import Runtime


def _steps(text: str) -> range:
    if text.isdecimal():
        return range(int(text), int(text) + 1)
    match = re.fullmatch(r"(\d*):(\d*)", text)
    if not (steps := match and range(int(match[1] or 0), int(match[2] or sys.maxsize))):
        raise UsageError(f"'{text}' is not FIRST:STOP, as in 100:110, with STOP after FIRST")
    return steps


class _OnEachRank(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        """With {rank} in a path, each rank has a report of its own. Otherwise one speaks for all on this machine."""
        paths = [path for _, path in ctx.params["further"]] + [ctx.params["capture"] or ""]
        alone = ctx.meta["reports_alone"] = ranks.local_ranks() < 2 or any("{rank}" in path for path in paths)
        ctx.params["further"] = [
            (kind, for_this_rank(path, is_shared=not alone)) for kind, path in ctx.params["further"]
        ]
        return super().invoke(ctx)


@reporting
@click.command(
    "trace",
    short_help="Find the op, line and step at which a program's NaN is born.",
    cls=_OnEachRank,
    context_settings={"allow_interspersed_args": False},
)
@click.argument("target", metavar="SCRIPT", type=click.Path(readable=False))
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.option(
    "--fits",
    type=options.Checked("DTYPE,...", fit_types),
    help="Say which modules' outputs would overflow these types.",
)
@click.option("--dump", metavar="FILE", type=click.Path(readable=False), help="Save the modules' outputs of one step.")
@click.option("--steps", type=options.Parsed("FIRST:STOP", _steps), help="Check, and dump, only these steps.")
@click.option("--fill-empty", is_flag=True, help="Fill uninitialised memory with NaN, to find who reads it.")
@click.option("--keep-going", is_flag=True, help="Do not stop at the first harm.")
@click.option(
    "--first-step", type=click.IntRange(0), default=0, metavar="N", help="Count steps from N, as your log does."
)
@click.option("--guard", is_flag=True, help="Check a PyTorch run once a step, and replay only a step that goes bad.")
@click.option(
    "--capture", metavar="FOLDER", help="With --guard, save the bad step's inputs, the weights and the report."
)
@click.option("--pdb", is_flag=True, help="Open the debugger where the first harm is seen.")
@options.force
def command(
    runtime: Runtime, target: str, arguments: tuple[str, ...], is_module: bool, fits: str | None, **flags: Any
) -> Report[Trace] | None:
    """Run a NumPy, PyTorch or JAX program unedited, and name the origin of a NaN or Inf that does harm.

    All after SCRIPT is the script's own.

    \b
    Examples:
      tensorcheck trace train.py --lr 3e-4
      tensorcheck trace --fits fp16 -m package.infer
      tensorcheck trace --dump outputs.safetensors infer.py
    """
    context = click.get_current_context()
    program = Program(target, arguments, is_module, context.params["output"] != "text", context.meta["reports_alone"])
    return job.run(Request(fits=fits or (), **flags), program, runtime)
