"""What earlier releases wrote or read still opens. make.py had them write the files in the folders here."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from released.make import SUFFIXES, W, write_inputs

SCHEMA = Draft202012Validator(json.loads(files("tensorcheck").joinpath("report.schema.json").read_text()))
HERE = Path(__file__).parent


@pytest.fixture(params=["0.1.0", "0.2.0"])
def release(request):
    write_inputs(Path(), HERE / request.param)
    return HERE / request.param


def reports_of(release):
    return [json.loads(line) for line in (release / "reports.jsonl").read_text().splitlines()]


def test_the_reports_of_every_command_fit_the_schema(release):
    reports = reports_of(release)
    assert {report["command"] for report in reports} >= set(SCHEMA.schema["properties"]["command"]["enum"]) - {"trace"}
    for report in reports:
        SCHEMA.validate(report)


def test_every_key_of_the_policy_keeps_its_meaning(release, cli):
    findings = cli("scan").report["findings"]
    assert {(finding["rule"], finding["tensor"], finding["severity"]) for finding in findings} == {
        ("nonfinite", "bad", "error"),
        ("global-norm", None, "error"),
        ("required", "absent", "error"),
        ("dtype", "w", "error"),
        ("shape", "w", "error"),
        ("assert", "w", "error"),
        ("zero-rows", "w", "warning"),
    }


@pytest.mark.parametrize(("name", "code"), [("w", 1), ("other", 0)])
def test_the_tolerances_of_a_policy_keep_their_meaning(cli, name, code):
    np.savez("a.npz", **{name: [1.4]})
    np.savez("b.npz", **{name: [1.0]})
    assert cli("diff", "a.npz", "b.npz", "--config", HERE / "0.2.0/policy.toml").code == code


def test_a_report_serves_as_a_baseline(release, cli):
    Path("known.json").write_text(json.dumps(reports_of(release)[0]))
    assert cli("scan", "--baseline", "known.json").code == 0
    np.savez("data/a.npz", **(dict(np.load("data/a.npz")) | {"bad": [np.nan, np.nan]}))
    assert cli("scan", "--baseline", "known.json").rules == ["nonfinite"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_written_tensors_keep_their_values(release, cli, suffix):
    assert cli("cast", release / f"written{suffix}", "--to", "fp32", "-o", "read.npy").code == 0
    assert np.array_equal(np.load("read.npy"), W)
