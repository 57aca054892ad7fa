"""What every command does around its job: it makes the Runtime, prints the report, and picks the exit code."""

import contextlib
import os
import sys
from typing import Any

import click

from tensorcheck.cli import INTERRUPTED
from tensorcheck.cli.options import Checked, Parsed
from tensorcheck.core.errors import TensorcheckError, UsageError, cause_of, require_local
from tensorcheck.core.findings import failed
from tensorcheck.core.locations import without_secrets
from tensorcheck.measure import Progress
from tensorcheck.policy import PolicyRule
from tensorcheck.policy.flags import POLICY_FILE_NAME, LookUp
from tensorcheck.report import OUTPUTS, Report, render
from tensorcheck.report.page import DEFAULT_TOP, ViewOptions
from tensorcheck.runtime import Runtime

EXIT_CODES = {"ok": 0, "failed": 1, "error": 2}


def _parse_report_target(text: str) -> tuple[str, str]:
    output, _, path = text.partition(":")
    if output not in OUTPUTS or not path:
        raise UsageError(f"'{text}' is not FORMAT:PATH, where FORMAT is one of {', '.join(OUTPUTS)}")
    require_local(path, "a report")
    return output, path


_REPORT_FLAGS = [
    click.Option(
        ["--allow"],
        type=Checked("GLOB:RULE", PolicyRule.allowing),
        multiple=True,
        help="Accept nan, inf, +inf, -inf or one rule's findings in the tensors that match.",
    ),
    click.Option(
        ["--config"],
        type=click.Path(readable=False),
        help=f"The policy file. By default, the nearest {POLICY_FILE_NAME} here or above.",
    ),
    click.Option(["--no-config"], is_flag=True, help=f"Ignore {POLICY_FILE_NAME}."),
    click.Option(
        ["--format", "output"],
        type=click.Choice(OUTPUTS),
        default="text",
        metavar="FORMAT",
        help=f"One of {', '.join(OUTPUTS)}.",
    ),
    click.Option(
        ["--report", "further"],
        type=Parsed("FORMAT:PATH", _parse_report_target),
        multiple=True,
        help="Also write a report to a file.",
    ),
    click.Option(
        ["--top"],
        type=click.IntRange(0),
        default=DEFAULT_TOP,
        metavar="N",
        help=f"Rows to show: {DEFAULT_TOP}, or 0 for all.",
    ),
    click.Option(["--strict/--no-strict"], default=None, help="Fail on warnings too."),
    click.Option(["--debug"], is_flag=True, help="Show the traceback of an internal error."),
]


def reporting(command: click.Command) -> click.Command:
    """Adds the reporting flags to a command whose function takes a Runtime and its flags, and returns a Report."""

    make_report = command.callback
    assert make_report is not None

    def run(output: str, further: list[tuple[str, str]], top: int, debug: bool, no_config: bool, **flags: Any) -> int:
        if no_config and flags["config"]:
            raise click.UsageError("pass --config or --no-config, not both")
        if not (no_config or flags["config"]):
            flags["config"] = LookUp.NEAREST_POLICY_FILE
        options = ViewOptions(top, flags.pop("table_order", None))
        # Reports are written within the runtime, so that none can replace an input.
        with Runtime(flags.pop("threads", None), flags.pop("scheduler", None), _progress()) as runtime:
            try:
                report = make_report(runtime, **flags)
            except TensorcheckError as error:
                if debug or (output == "text" and not further):
                    raise
                report = Report(command.name or "", None, [failed(None, None, without_secrets(str(error)))])
            if report is None:  # Another process reports.
                return 0
            for format, path in further:
                report = _write_report_file(format, path, report, options)
        _print(output, report, options)
        return INTERRUPTED if report.interrupted else EXIT_CODES[report.status]

    def format_options(context: click.Context, formatter: click.HelpFormatter) -> None:
        from tensorcheck.cli.help import write_flags

        write_flags(command, context, formatter)

    command.callback = run
    command.params += _REPORT_FLAGS
    command.format_options = format_options  # type: ignore[method-assign, assignment]
    return command


def _progress() -> Progress | None:
    if not (sys.stderr and sys.stderr.isatty()):
        return None
    from tensorcheck.cli.progress import ProgressBar

    return ProgressBar()


def _write_report_file(output: str, path: str, report: Report[Any], options: ViewOptions) -> Report[Any]:
    """Writes one --report. If that fails, the returned report has an error for it."""
    from tensorcheck.cli import files

    try:
        files.write_text(path, render(output, report, options), report)
    except (OSError, TensorcheckError) as error:
        return report.with_item(failed(path, None, f"cannot write the report: {cause_of(error)}"))
    return report


def _print(output: str, report: Report[Any], options: ViewOptions) -> None:
    if sys.stdout is None:
        return
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if output == "text" and sys.stdout.isatty():
            from rich.console import Console

            from tensorcheck.report.terminal import draw

            draw(report, options, Console(highlight=False, markup=False, emoji=False))
        else:
            sys.stdout.write(render(output, report, options))
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe. Python would fail again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
