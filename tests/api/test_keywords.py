"""Python takes the command's flags as keywords, and gives the same report."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import h5py
import numpy as np
import pytest

import tensorcheck as tc

NOT_FOR_PYTHON = {"format", "report", "top", "debug", "no_config", "threads", "scheduler", "plot"}


@pytest.mark.parametrize("name", ["scan", "diff", "timeline"])
def test_every_flag_is_a_keyword(name):
    options = [each for each in import_module(f"tensorcheck.cli.{name}").command.params if each.opts[0][0] == "-"]
    flags = {each.opts[0][2:].replace("-", "_").replace("assert", "assert_") for each in options}
    assert flags - NOT_FOR_PYTHON - set(inspect.signature(getattr(tc, name)).parameters) == (
        {"sort"} if name == "scan" else set()
    )


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("scan a.npz --assert absmax<2", lambda: tc.scan("a.npz", assert_="absmax<2")),
        ("scan a.npz --forbid all-zero --by 0", lambda: tc.scan("a.npz", forbid="all-zero", by=0)),
        ("scan a.npz --max-global-norm 1", lambda: tc.scan("a.npz", max_global_norm=1)),
        ("diff a.npz b.npz --rename w v --common", lambda: tc.diff("a.npz", "b.npz", rename=("w", "v"), common=True)),
        ("timeline a.npz --axis 0 --assert max<2", lambda: tc.timeline("a.npz", axis=0, assert_=["max<2"])),
    ],
)
def test_the_same_report(cli, line, call):
    np.savez("a.npz", w=np.arange(4.0), z=np.zeros(4))
    np.savez("b.npz", v=np.ones(4))
    outcome = cli(*line.split())
    assert outcome.code == 1
    assert call().to_dict() == outcome.report


@pytest.mark.parametrize(
    "keywords", [{"forbid": "zeros"}, {"max_global_norm": -1}, {"max_global_norm": "1"}, {"assert_": "nope > 1"}]
)
def test_a_bad_keyword_is_a_value_error(keywords):
    with pytest.raises(ValueError, match=r"zeros|-1|'1'|nope"):
        tc.scan([1.0], **keywords)


def test_a_timeline_in_memory():
    field = np.outer([1, 1, 1, 1e20, 1e20], [1, -2])
    for report in (tc.timeline(field, axis=0), tc.timeline([{"u": step} for step in field])):
        assert [each["status"][0] for each in report.to_dict()["checkpoints"]] == list("cccff")
    assert tc.timeline(field[:3], axis=0)


def test_scans_in_threads_keep_their_own_files():
    for number in range(8):
        with h5py.File(f"{number}.h5", "w") as file:
            for name in "abcdef":
                file.create_dataset(name, data=np.full(50, float(number)), chunks=(10,))
    with ThreadPoolExecutor(8) as pool:
        reports = list(pool.map(lambda call: tc.scan(f"{call % 8}.h5").to_dict(), range(120)))
    assert [report["files"][0]["tensors"][-1]["max"] for report in reports] == [call % 8 for call in range(120)]
    assert all(report["status"] == "ok" for report in reports)


def test_a_notebook_shows_the_table_as_text():
    html = tc.scan({"<b>w</b>": np.array([1.0, np.nan])})._repr_html_()
    assert "&lt;b&gt;w" in html and "<b>" not in html
    assert "absmax" in html and "FAILED" in html
