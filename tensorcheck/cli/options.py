"""Flags that several commands share. Each is passed to the command's Request under its own name."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import click

from tensorcheck.core.dtypes import parse_dtype
from tensorcheck.core.errors import UsageError
from tensorcheck.core.locations import location
from tensorcheck.policy.flags import conditions

MAX_THREADS = 1024  # A larger --threads is a typing error, and could exhaust the machine.

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


class Parsed(click.ParamType):  # type: ignore[type-arg]  # Generic only in later versions of click.
    """A flag's type, for a value that one of our own functions parses."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except UsageError as error:
            self.fail(str(error), param, ctx)


class Checked(Parsed):
    """A flag's type, for text that the Request parses later. Parsing it here too gives an error that names the flag."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        super().convert(value, param, ctx)
        return value


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise UsageError(f"'{text}' is not a finite number of 0 or more")


class _Location(click.Path):
    """A path, which the shell completes, or a URL."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return location(value)


PATH = _Location()
DTYPE = Parsed("DTYPE", parse_dtype)
TOLERANCE = Parsed("NUMBER", _tolerance)
CONDITION = Checked("COND", conditions)


def together(*flags: Decorator) -> Decorator:
    """One decorator that applies all of these, so that --help lists them in this order."""

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


assume_dtype = click.option(
    "--assume-dtype", type=Checked("DTYPE", parse_dtype), help="The type of raw bytes, such as bfloat16 in an .npy."
)
as_stored = click.option("--as-stored", is_flag=True, help="Do not decode quantized or packed values.")
force = click.option("--force", is_flag=True, help="Replace an output that exists.")
allow_fill = click.option(
    "--allow-fill/--no-allow-fill", default=None, help="Accept NaN where it is the declared fill value."
)
# The fields of SelectingFlags, and the settings of the Runtime.
selection = together(
    click.option("--include", metavar="GLOB", multiple=True, help="Only tensors whose names match."),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Skip tensors whose names match."),
    click.option("--exclude-file", metavar="GLOB", multiple=True, help="Skip files or folders that match."),
    assume_dtype,
    click.option("--follow-external", is_flag=True, help="Follow references out of the file's folder."),
    click.option(
        "--threads", type=click.IntRange(1, MAX_THREADS), metavar="N", help="The default is one per core, up to 16."
    ),
    click.option("--scheduler", metavar="tcp://HOST:8786", help="Read and compute on this Dask cluster."),
)
