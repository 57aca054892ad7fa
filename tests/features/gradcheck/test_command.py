from pathlib import Path

import numpy as np
import pytest

from tensorcheck.features.gradcheck import job
from tensorcheck.features.gradcheck.request import Request
from tensorcheck.measure import Progress
from tensorcheck.runtime import Runtime

OPS = """
import numpy as np

def scale(x, by):
    print("noise on stdout")
    return x * by

def scale_vjp(g, x, by):
    return g * by, (g * x).sum()

def wrong_vjp(g, x, by):
    return g * by, (g * x).mean()

def broken(x, by):
    return 1 // 0
"""


@pytest.fixture
def check(cli):
    Path("my_ops.py").write_text(OPS)
    return lambda *flags: cli("gradcheck", *flags, "--input", "by=3", "--input", "x=random:2x2")


@pytest.mark.parametrize("place", ["my_ops.py", "my_ops"])
def test_a_function_of_the_users(check, place):
    assert check("--fn", f"{place}:scale", "--vjp", "scale_vjp").code == 0
    outcome = check("--fn", f"{place}:scale", "--vjp", "wrong_vjp")
    assert (outcome.code, outcome.report["checks"][0]["worst"][0]["input"]) == (1, "by")


def test_an_exception_shows_the_users_frames_only(check):
    outcome = check("--fn", "my_ops.py:broken", "--vjp", "scale_vjp")
    assert outcome.code == 2
    assert "ZeroDivisionError" in outcome.said
    assert outcome.said.count('File "') == outcome.said.count('my_ops.py", line') == 1


def test_tolerances_loosen(check):
    assert check("--fn", "my_ops.py:scale", "--vjp", "wrong_vjp", "--atol", 99).code == 0


def test_mistakes_get_advice(check, text):
    assert "vjp" in check("--fn", "my_ops.py:scale").said
    assert "Did you mean 'scale'" in check("--fn", "my_ops.py:scael").said
    assert "Did you mean 'matmul'" in text("gradcheck", "matmull").err
    assert "log_softmax" in text("gradcheck", "--list").out


def test_a_pass_on_positive_inputs_says_so(text):
    assert "randn:" in text("gradcheck", "--expr", "abs(x)", "--input", "x=random:4").out
    assert "randn:" not in text("gradcheck", "--expr", "abs(x)", "--input", "x=randn:9").out


def test_a_sweep_pairs_equal_lists_and_crosses_others(cli):
    outcome = cli("gradcheck", "--expr", "x @ w", "--input", "x=randn:{1,2}x{3,4}", "--input", "w=randn:{3,4}")
    assert [check["elements"] for check in outcome.report["checks"]] == [6, 8, 9, 12]
    assert "Only gradcheck" in cli("eval", "x", "--input", "x=randn:{1,2}").said


def test_random_integers(cli):
    assert set(cli("eval", "x", "--input", "x=randint:200:3").report["values"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("typed", "meant"), [("x.sum(axis=0)", "sum(x, axis=0)"), ("np.log(x)", "Write log(x)"), ("x ^ 2", "x ** 2")]
)
def test_habits_from_elsewhere_get_a_hint(text, typed, meant):
    assert meant in text("eval", typed, "--input", "x=1").err


def test_a_matrix_is_shown_in_rows(text):
    assert "[ 1,  2]\n  [30,  4]" in text("eval", "x", "--input", "x=[[1,2],[30,4]]").out


@pytest.mark.parametrize(("values", "is_zero"), [("[-1,-2]", True), ("[-1,2]", False)])
def test_the_headline_says_when_the_whole_jacobian_is_zero(text, cli, values, is_zero):
    arguments = "gradcheck", "--expr", "relu(x)", "--input", f"x={values}"
    assert ("a wrong factor could not show" in text(*arguments).out.splitlines()[0]) == is_zero
    assert cli(*arguments).report["checks"][0]["is_zero"] == is_zero


@pytest.mark.parametrize("size", [6, 30_000])
def test_progress_runs_from_no_element_to_all(size):
    class Recorded(Progress):
        def begin(self, label, total, *, in_bytes=True):
            self.left = total

        def advance(self, amount):
            self.left -= amount

        def end(self):
            ends.append(self.left)

    ends = []
    with Runtime(progress=Recorded()) as runtime:
        assert job.run(Request(fn=np.sin, vjp=lambda g, x: g * np.cos(x), specs=[f"x=randn:{size}"]), runtime).ok
    assert set(ends) == {0}
