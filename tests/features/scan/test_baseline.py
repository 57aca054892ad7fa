from pathlib import Path

import numpy as np
import pytest

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("now", "code"),
    [
        ({"x": [NAN, NAN, 1, 50]}, 0),
        ({"x": [NAN, 0, 1, 20]}, 0),
        ({"x": [NAN, NAN, NAN, 50]}, 1),
        ({"x": [NAN, NAN]}, 1),
        ({"x": [NAN, INF, 1, 50]}, 1),
        ({"x": [1, NAN, NAN, 50]}, 1),
        ({"x": [NAN, NAN, 1, 51]}, 1),
        ({"x": [NAN, NAN, 1, 50], "y": [NAN]}, 1),
    ],
)
def test_only_what_is_new_or_has_grown_fails(cli, now, code):
    flags = ["a.npz", "--assert", "absmax < 10"]
    np.savez("a.npz", x=[NAN, NAN, 1, 50])
    assert cli("scan", *flags, "--report", "json:known.json").code == 1
    np.savez("a.npz", **now)
    assert cli("scan", *flags, "--baseline", "known.json", "--strict").code == code


def test_a_report_that_used_a_baseline_is_one(cli):
    np.save("x.npy", [NAN, 1])
    cli("scan", "x.npy", "--report", "json:first.json")
    assert (
        len(cli("scan", "./x.npy", "--baseline", "first.json", "--report", "json:second.json").report["accepted"]) == 1
    )
    assert cli("scan", ".", "--baseline", "second.json").code == 0
    assert cli("scan", "x.npy", "--baseline", "second.json", "--assert", "max < 1").code == 1


def test_an_unreadable_file_is_never_accepted(cli):
    Path("x.npy").write_bytes(b"\x93NUMPY")
    cli("scan", "x.npy", "--report", "json:known.json")
    assert cli("scan", "x.npy", "--baseline", "known.json").code == 2
    assert "no JSON report of a scan" in cli("scan", "x.npy", "--baseline", "x.npy").said


def test_nan_that_leaves_a_fixed_mask_has_grown(cli):
    values = np.ones((4, 3))
    values[:, 0] = values[1, 1] = NAN
    np.save("x.npy", values)
    flags = ["x.npy", "--fixed-mask", "x"]
    cli("scan", *flags, "--report", "json:known.json")
    assert cli("scan", *flags, "--baseline", "known.json").code == 0
    values[3, 0], values[2, 2] = 1, NAN
    np.save("x.npy", values)
    assert cli("scan", *flags, "--baseline", "known.json").code == 1


@pytest.mark.parametrize("flags", [["--max-global-norm", 1], ["--assert", "max < 0"]])
@pytest.mark.parametrize(("growth", "code"), [(0.5e-9, 0), (2e-9, 1)])
def test_growth_within_a_summation_error_is_accepted(cli, flags, growth, code):
    np.save("x.npy", [50.0])
    cli("scan", "x.npy", *flags, "--report", "json:known.json")
    np.save("x.npy", [50 * (1 + growth)])
    assert cli("scan", "x.npy", *flags, "--baseline", "known.json").code == code
