import io

import numpy as np
import pytest
from rich.console import Console

import tensorcheck
from tensorcheck.render import render
from tensorcheck.render.page import ViewOptions
from tensorcheck.render.terminal import draw

LONG = "model." + "very_long_block_name." * 5 + "weight"


def on_terminal(report, width):
    console = Console(file=io.StringIO(), width=width)
    draw(report, ViewOptions(), console)
    return console.file.getvalue()


@pytest.mark.parametrize("width", [80, 160])
def test_a_table_fits_the_terminal_and_names_stay_whole(width):
    shown = on_terminal(tensorcheck.scan({LONG: np.ones((30, 40)), "b": [np.nan, 1e-7]}), width)
    assert LONG in shown
    assert all(len(line) <= width for line in shown.splitlines() if line != LONG)


def test_names_stay_text():
    report = tensorcheck.scan(
        {name: [np.nan] for name in ["[bold]x", "\x1b[2Jy", "a\n::error::z", "::stop-commands::", "##[group]"]}
    )
    piped = render("text", report, ViewOptions())
    for shown in (piped, on_terminal(report, 80)):
        assert "[bold]x" in shown
        assert "\x1b" not in shown
        assert "##[" not in shown
    assert not any(line.lstrip().startswith("::") for line in piped.splitlines())
