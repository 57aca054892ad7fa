"""The policy, in diff, in Python and in a commit hook."""

from pathlib import Path

import numpy as np
import pytest

import tensorcheck


def test_each_variable_has_its_tolerance(cli):
    Path("tensorcheck.toml").write_text('[diff]\natol = 1\n[[diff.rule]]\ntensors = "q"\nrtol = 0.01\n')
    np.savez("gold.npz", p=[300.0], q=[1e-6])
    np.savez("near.npz", p=[300.5], q=[1.001e-6])
    np.savez("far.npz", p=[300.0], q=[2e-6])
    assert [cli("diff", name, "gold.npz").code for name in ("near.npz", "far.npz")] == [0, 1]
    assert cli("diff", "near.npz", "gold.npz", "--no-config").code == 1
    assert cli("diff", "near.npz", "gold.npz", "--atol", "0.1").code == 1
    assert tensorcheck.diff("near.npz", "gold.npz", config="tensorcheck.toml")
    assert not tensorcheck.diff("near.npz", "gold.npz")


def test_python_scans_by_a_policy():
    Path("p.toml").write_text(
        '[[rule]]\ntensors = "mask"\nallow = "-inf"\n[[rule]]\ntensors = "w"\nassert = "max < 2"\n'
    )
    values = {"mask": np.array([-np.inf]), "w": np.array([1.0])}
    assert tensorcheck.scan(values, config="p.toml") and not tensorcheck.scan(values)
    assert not tensorcheck.scan(values | {"w": np.array([3.0])}, config="p.toml")
    for choice in ({"allow": ["mask:-inf"]}, {"exclude": ["mask"]}, {"include": "w"}):
        assert tensorcheck.scan(values, **choice)


@pytest.mark.parametrize(
    "policy",
    ['exclude-file = "x.npy"', 'include = "w"', 'strict = true\n[[rule]]\nfiles = "other.npy"\nrequired = true'],
)
def test_a_commit_need_not_hold_what_the_policy_is_for(cli, policy):
    Path("tensorcheck.toml").write_text(policy)
    np.save("x.npy", [1.0])
    assert (cli("scan", "x.npy").code > 0, cli("scan", "--staged", "x.npy").code) == (True, 0)


def test_an_empty_policy_is_a_warning(cli):
    Path("tensorcheck.toml").touch()
    np.save("x.npy", [1.0])
    assert "the policy is empty" in cli("scan", "x.npy").said


def test_replacing_is_counted_and_leaves_the_rest(cli):
    np.save("x.npy", np.float32([3, np.nan, -np.inf, -0.0]))
    assert cli("run", "x.npy", "--replace", "nan", "0", "-o", "y.npy").code == 1
    outcome = cli("run", "x.npy", "--replace", "nan", "0", "--replace", "-inf", "-9", "-o", "y.npy")
    assert np.load("y.npy").tobytes() == np.float32([3, 0, -9, -0.0]).tobytes()
    assert [step["replaced"] for step in outcome.report["steps"]] == [1, 1]
    assert cli("run", "x.npy", "--replace", "inf", "1e99").code == 2
