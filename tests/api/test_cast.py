from fractions import Fraction
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorcheck as tc
from tensorcheck.core.dtypes import DTYPES

RANDOM = np.random.default_rng(0)
SAMPLES = [
    np.arange(-10, 10),
    np.linspace(-10, 10, 17),
    np.array([0, 1, -1, 1e-6, -1e-6, 1e-15, -1e-15]),
    RANDOM.normal(0, 10, 50),
    RANDOM.normal(0, 1e6, 50),
]
PAIRS = [
    *product(["float32", "float64", "int32", "int64"], repeat=2),
    ("bool", "float32"),
    ("uint8", "float32"),
    ("bool", "int32"),
]


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_ordinary_values_match_numpy(source, target):
    for sample in SAMPLES:
        x = (sample.astype(int) if source == "uint8" else sample).astype(source)
        np.testing.assert_array_equal(tc.cast(x, target), x.astype(target), strict=True)


def test_every_pair_of_types_keeps_a_one():
    names = [name for name, dtype in DTYPES.items() if dtype.in_numpy or hasattr(ml_dtypes, name)]
    for source, target in product(names, repeat=2):
        assert tc.cast(tc.cast(tc.cast([[1.0]], source), target), "complex128").tolist() == [[1]]


def test_bfloat16_and_back():
    x = RANDOM.uniform(-100, 100, 100).astype(np.float32)
    np.testing.assert_allclose(tc.cast(tc.cast(x, ml_dtypes.bfloat16), np.float32), x, rtol=1 / 128)


@pytest.mark.parametrize(("bits", "target"), list(product([32, 64], [np.float32, np.float64])))
def test_the_extreme_integers(bits, target):
    x = np.array([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1], f"int{bits}")
    assert tc.cast(x, target).tolist() == [target(value) for value in x.tolist()]


@pytest.mark.parametrize("target", ["float64", "float16", "bfloat16", "e5m2"])
def test_nan_and_inf_are_kept_between_floats(target):
    x = np.float32([np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(tc.cast(x, target).astype(np.float32), x)


@pytest.mark.parametrize(
    ("x", "target", "wanted"),
    [
        (1 + 2**-8 + 2**-30, "bf16", 1.0078125),
        (65519.999, "fp16", 65504),
        (2**25 + 2**17 + 1, "bf16", 33816576),
        (2**60 + 2**52 + 1, "bf16", 2**60 + 2**53),
        (-(2**60 + 2**52 + 1), "bf16", -(2**60 + 2**53)),
        (-0.9, "uint8", 0),
        (2.9, "e8m0", 2),
    ],
)
def test_rounded_once(x, target, wanted):
    assert float(tc.cast(x, target)) == wanted


@given(
    st.sampled_from(["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"]),
    st.floats(1e-9, 400),
    st.sampled_from([-1, 0, 1]),
)
def test_float64_goes_to_the_nearest_value_even_beside_a_tie(name, near, side):
    dtype = DTYPES[name].to_numpy()
    codes = np.array(near).astype(dtype).view(f"u{dtype.itemsize}") + np.arange(2, dtype=f"u{dtype.itemsize}")
    low, high = codes.view(dtype).astype(float)
    x = (low + high) / 2 * (1 + side * 2**-50)
    gaps = [abs(Fraction(x) - Fraction(value)) for value in (low, high)]
    assert float(tc.cast(x, name)) == (low, high)[codes[0] % 2 if gaps[0] == gaps[1] else int(gaps[1] < gaps[0])]


@pytest.mark.parametrize(
    ("x", "target", "saturated", "raw"),
    [
        ([1000, np.inf, -1000], "e4m3", [448, 448, -448], [np.nan] * 3),
        ([3e9, np.nan, np.inf, -np.inf], "int32", [2**31 - 1, 0, 2**31 - 1, -(2**31)], [-(2**31)] * 4),
        ([2.0**63, np.nan], "int64", [2**63 - 1, 0], [-(2**63)] * 2),
        ([65520.0], "float16", [65504], [np.inf]),
        ([-1e39], "float32", [np.finfo("f4").min], [-np.inf]),
        ([300, -1], "uint8", [255, 0], [44, 255]),
        ([9, -9], "int4", [7, -8], [-7, 7]),
        ([7.0, np.nan], "float4_e2m1fn", [6, 0], [6, 0]),
        ([1e39 + 1j], "complex64", [np.finfo("f4").max + 1j], [np.inf + 1j]),
    ],
)
def test_the_three_policies(x, target, saturated, raw):
    for value in x:
        with pytest.raises(tc.NumericsError, match="saturate"):
            tc.cast(value, target)
    for policy, wanted in (("saturate", saturated), ("raw", raw)):
        got = tc.cast(x, target, policy)
        np.testing.assert_array_equal(got if got.dtype.isbuiltin == 1 else got.astype(float), wanted)


def test_an_imaginary_part_is_not_dropped_in_silence():
    assert tc.cast([2 + 0j], "float32") == 2 == tc.cast([2 + 1j], "float32", "raw")
    with pytest.raises(tc.NumericsError, match="imaginary"):
        tc.cast([2 + 1j], "float32", "saturate")


@pytest.mark.parametrize("target", ["string", str])
def test_text_is_no_target(target):
    with pytest.raises(ValueError, match=r"Cast.*int64.*string"):
        tc.cast(np.int64([1]), target)


def test_a_sparse_tensor_keeps_its_structure():
    result = tc.cast(tc.SparseTensor([[0], [1], [2]], np.int64([1, 2, 3]), [3]), "float32")
    assert (result.indices, result.dense_shape) == ([[0], [1], [2]], [3])
    np.testing.assert_array_equal(result.values, np.float32([1, 2, 3]), strict=True)
