import os
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest

import tensorcheck as tc

DAYS = np.array(["2020-02-28", "2020-03-01", "NaT"], "M8[D]")


def cf(path, values, units, calendar="standard"):
    with h5py.File(path, "w") as file:
        file.create_dataset("when", data=values).attrs.update(units=units, calendar=calendar)
    return path


@pytest.mark.parametrize("unit", ["h", "s", "ns", "10s"])
def test_dates_are_instants(cli, unit):
    np.save("a.npy", DAYS.astype(f">M8[{unit}]")), np.save("b.npy", DAYS)
    assert cli("diff", "a.npy", "b.npy", "--strict").code == 0
    np.save("a.npy", DAYS.astype(f"M8[{unit}]") + np.array([0, 1, 0]))
    outcome = cli("diff", "a.npy", "b.npy", "--rtol=1e-30", "--max-rel-l2=15%")
    assert outcome.code == 1 and "but 2020-03-01 in b.npy" in outcome.said


def test_a_scan_prints_dates(cli):
    np.savez("a.npz", when=DAYS, month=np.array(["1999-12"], "M8[M]"), wait=np.array([90], "m8[m]"))
    found = cli("scan", "a.npz", "--assert=absmax<1").tensors
    assert (found["when"]["missing"], found["when"]["dates"]) == (1, ["2020-02-28", "2020-03-01"])
    assert (found["month"]["dates"][0], found["wait"]["dates"][0]) == ("1999-12-01", "1.5 h")


@pytest.mark.parametrize(("calendar", "days"), [("standard", 2), ("noleap", 1), ("360_day", 3), ("julian", 2)])
def test_calendars(calendar, days):
    """From the 28th of February 2020 to the 1st of March."""
    b = cf("b.h5", [0.0, 1 / 24], "days since 2020-03-01", calendar)
    assert tc.diff(cf("a.h5", [24 * days, 24 * days + 1], "hours since 2020-02-28 00:00", calendar), b, strict=True).ok
    assert not tc.diff(cf("a.h5", [0.0, 1 / 24], "days since 2020-02-28", calendar), b, rtol=1e-3).ok


def test_what_is_no_date():
    assert tc.diff(cf("a.h5", [6, 54], "hours since 2020-02-27 12:00 -06:00"), {"when": DAYS[:2]}).ok
    assert not tc.diff(cf("a.h5", [0, 2], "days since 2020-02-28", "noleap"), {"when": DAYS[:2]}).ok
    for other in DAYS.view("i8"), DAYS.view("m8[D]"), DAYS[[0, 2, 2]]:
        assert not tc.diff(DAYS, other).ok


@pytest.mark.parametrize(
    "names",
    [
        ["2023/12/31/u", "2024/01/09/u", "2024/01/10/u"],
        ["2023/12/u", "2024/2/u", "2024/10/u"],
        ["2024/01/01/u_18", "2024/01/02/u_00", "2024/01/02/u_06"],
        ["2023/12/31", "2024/01/01", "2024/01/02"],
        ["year=2023/month=12/day=9/u", "year=2024/month=2/day=1/u", "year=2024/month=10/day=1/u"],
    ],
)
def test_folders_by_date(cli, names):
    for position, name in enumerate(names):
        os.makedirs(os.path.dirname(f"run/{name}"), exist_ok=True)
        np.savez(f"run/{name}.npz", u=np.full(2, np.nan if position == 2 else 1))
    checkpoints = cli("timeline", "run").report["checkpoints"]
    assert [each["status"] for each in checkpoints] == ["clean", "clean", "nonfinite"]
    assert all(f"run/{name}.npz".startswith(each["path"]) for name, each in zip(names, checkpoints, strict=True))


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", ["M8[D]", ">M8[ns]", "m8[5h]"])
def test_a_pickle_keeps_the_unit(kind, protocol):
    times = np.array([1, 2]).astype(kind)
    Path("a.pkl").write_bytes(pickle.dumps({"t": times}, protocol))
    assert tc.diff("a.pkl", {"t": times}).ok
    assert not tc.diff("a.pkl", {"t": np.array([1, 2], f"{times.dtype.kind}8[s]")}).ok
