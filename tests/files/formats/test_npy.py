import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tensorcheck.core import limits


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">f8", "<c8", ">c16", np.longdouble])
@pytest.mark.parametrize("order", "CF")
def test_the_first_bad_index_is_logical(cli, dtype, order):
    values = np.ones((300, 700), dtype, order)
    values[299, 0], values[2, 650] = np.nan, np.inf
    np.save("a.npy", values)
    tensor = cli("scan", "a.npy").tensors["a"]
    assert (tensor["nan"], tensor["posinf"], tensor["first_nonfinite"]) == (1, 1, [2, 650])
    assert tensor["l2"] == pytest.approx((values.size - 2) ** 0.5)


def test_scalars_and_empty_arrays(cli):
    np.savez("a.npz", scalar=np.float32("nan"), empty=np.zeros((0, 3)), flag=np.array([True, False]))
    tensors = cli("scan", "a.npz").tensors
    assert tensors["scalar"]["first_nonfinite"] == []
    assert (tensors["empty"]["mean"], tensors["empty"]["l2"]) == (None, 0)
    assert tensors["flag"]["mean"] == 0.5


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="long double is float64 here")
def test_a_value_beyond_float64_is_a_decimal_string(cli):
    np.save("a.npy", np.array(["1e400"], np.longdouble))
    outcome = cli("scan", "a.npy")
    assert (outcome.code, outcome.tensors["a"]["max"]) == (0, "1e+400")


def test_each_numeric_field_of_a_record_is_a_tensor(cli):
    inner = np.dtype([("v", ">f8", (2,)), ("when", "m8[s]")], align=True)
    values = np.zeros(70_000, np.dtype([("id", "u1"), ("label", "U3"), ("at", inner)], align=True))
    values["at"]["v"][69_999, 1] = np.nan
    np.save("a.npy", values)
    outcome = cli("scan", "a.npy")
    assert list(outcome.tensors) == ["a.id", "a.at.v", "a.at.when"]
    assert outcome.tensors["a.at.v"]["first_nonfinite"] == [69_999, 1]
    assert [item["reason"] for item in outcome.report["files"][0]["skipped"]] == ["text"]


def test_appended_arrays_all_count(cli):
    with open("a.npy", "wb") as file:
        for value in (1.0, 2.0, np.nan):
            np.save(file, [value])
    assert cli("scan", "a.npy").tensors["a.2"]["nan"] == 1


def test_a_lost_type_must_be_named(cli):
    np.save("a.npy", np.array([np.nan, 3], ml_dtypes.bfloat16))
    assert "--assume-dtype" in cli("scan", "a.npy").said
    assert cli("scan", "a.npy", "--assume-dtype", "bf16").tensors["a"]["max"] == 3


def test_e5m2(cli):
    np.save("a.npy", np.array([np.inf, 3], ml_dtypes.float8_e5m2))
    assert cli("scan", "a.npy").tensors["a"]["posinf"] == 1


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_members_of_an_npz(cli, compression):
    values = np.zeros((700, 500), order="F")
    values[5] = np.nan
    with zipfile.ZipFile("a.npz", "w", compression) as archive, archive.open("x/y.npy", "w") as member:
        np.save(member, values)
    assert "500 NaN (0.143%) in all of row 5" in cli("scan", "a.npz").said


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_byte_fails_the_checksum(cli, save):
    save("a.npz", x=np.random.default_rng(0).random(1000))
    data = bytearray(Path("a.npz").read_bytes())
    data[len(data) // 2] ^= 1
    Path("a.npz").write_bytes(data)
    outcome = cli("scan", "a.npz")
    assert outcome.code == 2
    assert "corrupt" in outcome.said


def test_too_many_members_are_refused_before_the_directory_is_read(cli, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    monkeypatch.setattr(limits, "TENSORS", 2)
    np.savez("a.npz", 1, 2, 3)
    assert "members is 3, over the limit of 2" in cli("scan", "a.npz").said


def test_ragged_lists_are_numbers(cli):
    np.save("a.npy", np.array([[3.0, 4], [np.nan]], object))
    found = cli("scan", "a.npy").tensors["a"]
    assert (found["first_nonfinite"], found["l2"]) == ([2], 5)
    np.save("b.npy", np.array([[3.0], [4, np.nan]], object))
    assert cli("diff", "a.npy", "b.npy", "--allow", "*:nan").code == 1
