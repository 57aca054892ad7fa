"""tensorcheck gradcheck"""

import contextlib
import sys
from typing import Any

import click

from tensorcheck.autodiff.expression import Expression
from tensorcheck.cli import arrays, options
from tensorcheck.cli.output import reporting
from tensorcheck.core.dtypes import Array, DType
from tensorcheck.core.report import Report
from tensorcheck.core.tensor import ReadOptions
from tensorcheck.jobs.gradcheck import frameworks, job, loader, subjects
from tensorcheck.jobs.gradcheck.check import Options, check
from tensorcheck.jobs.gradcheck.results import Gradchecks
from tensorcheck.jobs.specs import read_inputs


@reporting
@click.command("gradcheck", short_help="Check gradients against differences, with no tuning.")
@click.argument("ops", metavar="[OP]...", nargs=-1)
@click.option("--expr", type=options.Parsed("EXPR", Expression), help="An expression of built-in ops.")
@click.option("--fn", metavar="FILE.py:NAME", help="Your own function. It is imported and run.")
@click.option("--vjp", metavar="NAME", help="A NumPy function's gradient, called as vjp(g, *inputs).")
@click.option("--framework", type=click.Choice(frameworks.FRAMEWORKS), help="If it cannot be told from the function.")
@click.option("--device", metavar="NAME", help="For PyTorch, such as cuda.")
@arrays.specs
@arrays.dtype
@options.setting(
    "tuning",
    Options,
    arrays.seed,
    click.option("--atol", type=options.TOLERANCE, default=0.0, help="Also accept errors up to this."),
    click.option(
        "--rtol", type=options.TOLERANCE, default=0.0, help="Also accept errors up to this share of an entry."
    ),
)
@options.assume_dtype
@click.option("--list", "listing", is_flag=True, help="List the built-in ops.")
def command(
    ops: tuple[str, ...],
    expr: Expression | None,
    fn: str | None,
    specs: tuple[str, ...],
    dtype: DType | None,
    tuning: Options,
    assume_dtype: DType | None,
    listing: bool,
    **of_function: Any,
) -> Report[Gradchecks]:
    """Check built-in ops (all, by default), an expression, or your own NumPy, PyTorch or JAX function.

    \b
    Examples:
      tensorcheck gradcheck --fn ops.py:my_op --input x=random:8x8
      tensorcheck gradcheck --expr 'softmax(x @ w)' --input x=random:4x3 --input w=random:3x2
    """
    if sum(map(bool, (ops, expr, fn))) > 1:
        raise click.UsageError("pass ops, --expr or --fn, but only one of them")
    if not fn and any(of_function.values()):
        raise click.UsageError("--vjp, --framework and --device go with --fn")
    if bool(specs) != bool(expr or fn):
        raise click.UsageError("--input goes with --expr or --fn, which need at least one")
    if dtype and not dtype.inexact:
        raise click.UsageError(f"{dtype} has no gradients: pass a float or complex --dtype")
    if listing:
        return job.list_ops(ops)
    if not specs:
        return job.check_ops(ops, dtype, tuning)
    inputs = read_inputs(specs, dtype, tuning.seed, ReadOptions(assume_dtype))
    if expr:
        return job.report_of([check(expr.text, subjects.ExpressionSubject(expr, list(inputs)), inputs, tuning)])
    return _check_function(fn or "", inputs, tuning, **of_function)


def _check_function(
    fn: str, inputs: dict[str, Array], tuning: Options, vjp: str | None, **where: Any
) -> Report[Gradchecks]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the function prints must not spoil the report.
            function = loader.load(fn)
            subject = frameworks.function_subject(function, vjp and loader.load(vjp, fn), **where)
            inputs = {name: inputs[name] for name in subjects.in_call_order(function, list(inputs))}
            return job.report_of([check(fn, subject, inputs, tuning)])
    except subjects.UserCodeError as error:
        return job.report_of_error(fn, error)
