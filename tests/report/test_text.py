import io
import shlex

import numpy as np
import pytest
from rich.console import Console

import tensorcheck
from tensorcheck.cli import COMMANDS
from tensorcheck.report import render
from tensorcheck.report.page import ViewOptions
from tensorcheck.report.terminal import draw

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


def test_a_family_of_like_findings_is_one_line(text):
    np.savez("m.npz", **{f"layers.{i}.weight": [np.nan] for i in range(12)}, other=[np.inf])
    failures = [line for line in text("scan", "m.npz").out.splitlines() if line.startswith("fail ")]
    assert len(failures) == 2
    assert "layers.*.weight: 12 tensors, such as layers.0.weight" in failures[0]
    assert text("scan", "m.npz", "--top", 0).out.count("fail ") == 13


def test_data_comes_first(text):
    np.savez("m.npz", step=np.int64(10**6), w=np.float32([0.1]))
    shown = text("scan", "m.npz").out
    assert shown.index("\nw ") < shown.index("\nstep ")


@pytest.mark.parametrize("targets", ["int8", "int8,int16"])
def test_a_cast_that_wipes_out_a_tensor_does_not_fit(text, targets):
    np.save("w.npy", np.float32([0.01, 0.02, 0.03, 2]))
    shown = text("cast", "w.npy", "--to", targets).out
    assert (" fits" in shown, "mostly zero" in shown) == (False, True)


def test_a_norm_of_no_values_is_not_shown_as_zero(text):
    np.save("a.npy", [np.nan, np.nan])
    out = text("scan", "a.npy").out
    assert "Global norm: not finite" in out and out.split()[-1] == "-"


def test_values_that_differ_look_different(text):
    np.save("a.npy", [100000.1471])
    np.save("b.npy", [100000.1472])
    assert "100000.1471 in A, 100000.1472 in B" in text("diff", "a.npy", "b.npy").out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["clip", "--global-norm"], "For example: tensorcheck clip grads.npz --global-norm 1"),
        (["clip", "--value", "x.npy"], "--value -8 8"),
        (["check", "."], "Did you mean 'scan'?"),
    ],
)
def test_wrong_usage_shows_a_way_forward(text, arguments, said):
    assert said in text(*arguments).err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_begins_with_a_commands_own_flags(text, command):
    own, _, shared = text(command, "--help").out.partition("Options:")[2].partition("\n\n")
    assert "--" in own and "--format" in shared and "--threads" not in own


def failures_in(outcome):
    return [line for line in outcome.out.splitlines() if line.startswith("fail ")]


def test_a_finding_names_its_file_only_if_there_are_several(text):
    np.savez("a.npz", w=[np.nan])
    np.savez("b.npz", w=[1.0])
    assert failures_in(text("scan", "a.npz"))[0].startswith("fail  w: ")
    assert failures_in(text("clip", "a.npz", "--norm", 1))[0].startswith("fail  w: ")
    assert failures_in(text("scan", "a.npz", "b.npz"))[0].startswith("fail  a.npz: w: ")


def test_the_flag_that_is_offered_for_a_family_accepts_all_of_it(text):
    np.savez("m.npz", **{f"layers.{i}.weight": [np.nan if i < 5 else np.inf] for i in range(10)})
    offered = [word for line in failures_in(text("scan", "m.npz")) for word in shlex.split(line)[-2:]]
    assert len(offered) == 4
    assert text("scan", "m.npz", *offered).code == 0


def test_advice_that_fits_one_of_a_family_says_so(text):
    np.savez("a.npz", **{f"layers.{i}.weight": [1 + 10.0**-i, 5] for i in range(1, 6)})
    np.savez("b.npz", **{f"layers.{i}.weight": [1.0, 5] for i in range(1, 6)})
    [failure] = failures_in(text("diff", "a.npz", "b.npz"))
    assert "(layers.1.weight only)" in failure


@pytest.mark.parametrize(
    ("flags", "said"), [([], "Tolerance: none"), (["--atol", "0.25"], "Tolerance: atol 0.25 and rtol 0")]
)
def test_a_failed_diff_shows_its_tolerance(text, flags, said):
    np.save("a.npy", [1.0])
    np.save("b.npy", [2.0])
    assert said in text("diff", "a.npy", "b.npy", *flags).out
