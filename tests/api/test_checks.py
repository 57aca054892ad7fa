import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorcheck


@pytest.mark.parametrize("shape", [(5, 4), (2, 3)])
def test_finite_values_pass_through(shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    assert tensorcheck.check_numerics(x, "unused") is x


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "Inf")])
def test_a_bad_row_fails_with_the_callers_message(value, word):
    x = np.ones((5, 4), np.float32)
    x[2] = value
    with pytest.raises(tensorcheck.NumericsError, match=f"after layer 3.*{word}.*all of row 2"):
        tensorcheck.check_numerics(x, "after layer 3")


def test_scan_takes_paths_arrays_and_nested_mappings(tmp_path):
    x = np.array([[3, np.nan], [0, 4]], ml_dtypes.bfloat16)
    np.save("x.npy", x.astype(np.float32))
    for source in (tmp_path / "x.npy", x, x.T[::-1], x.astype(float).tolist(), {"a": {"b": [x]}, "tied": x}):
        report = tensorcheck.scan(source)
        assert not report.ok
        assert not report
        assert report.to_dict()["totals"]["l2"] == 5


def test_what_cannot_be_checked_is_not_ok():
    assert not tensorcheck.scan("absent.npy").ok
    assert not tensorcheck.scan({}).ok
    assert not tensorcheck.scan([]).ok
    with pytest.raises(ValueError, match="must hold numbers"):
        tensorcheck.check_numerics(["a"])


def test_the_import_is_instant():
    subprocess.run([sys.executable, "-c", "import sys, tensorcheck; assert 'numpy' not in sys.modules"], check=True)
