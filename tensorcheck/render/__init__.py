"""Turns a Report into text. Each output format is one module with `render(report, options)`."""

from importlib import import_module
from typing import Any

from tensorcheck.core.report import Report
from tensorcheck.render.page import ViewOptions

OUTPUTS = ("text", "json", "junit", "github", "markdown")


def render(output: str, report: Report[Any], options: ViewOptions) -> str:
    return import_module(f"{__name__}.{output}").render(report, options)  # type: ignore[no-any-return]
