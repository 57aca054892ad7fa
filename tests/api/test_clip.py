from decimal import Decimal

import exact
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorcheck as tc

A, B = np.float32([[-3, 0, 0], [4, 0, 0]]), np.float32([[-3, 0, 0], [4, 0, 3]])
P, Q, Z = np.float32([[-2, 0, 0], [4, 0, 0]]), np.float32([1, -2]), np.zeros((2, 3), np.float32)
CLIPPED_P, CLIPPED_Q = [[-1.6, 0, 0], [3.2, 0, 0]], [0.8, -1.6]
FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64]


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-6)


def widened(x):
    return x.astype(complex if np.iscomplexobj(x) else float)


def test_value():
    assert_close(tc.clip_by_value(np.float32([[-5, 2, 3], [4, 5, 6]]), -4.4, 4.4), [[-4.4, 2, 3], [4, 4.4, 4.4]])
    assert_close(tc.clip_by_value(np.float32([np.nan, np.inf, -np.inf]), -4, 4), [np.nan, 4, -4])
    assert_close(tc.clip_by_value([[1, 5], [7, 0]], [[2], [1]], [3, 4]), [[2, 4], [3, 1]])


@pytest.mark.parametrize(
    "clip",
    [
        lambda x: tc.clip_by_value(x, [1, 2], [3, 4]),
        lambda x: tc.clip_by_value(x, 1, [3, 4]),
        lambda x: tc.clip_by_norm(x, [1, 2]),
        lambda x: tc.clip_by_norm(x, -1),
        lambda x: tc.clip_by_norm(x, np.nan),
        lambda x: tc.clip_by_norm(x, 1, axes=[3]),
        lambda x: tc.clip_by_value(x, 2, 1),
        lambda x: tc.clip_by_value(x.astype(ml_dtypes.bfloat16), 1.001, 1.002),
        lambda x: tc.clip_by_value(x.astype(complex), 0, 1),
    ],
)
def test_bad_arguments(clip):
    with pytest.raises(ValueError) as raised:
        clip(np.ones((2, 3, 1), np.float32))
    assert isinstance(raised.value, tc.TensorcheckError)


@pytest.mark.parametrize(
    ("x", "bound", "axes", "wanted"),
    [
        (A, 4, None, [[-2.4, 0, 0], [3.2, 0, 0]]),
        (B, 4, [0], [[-2.4, 0, 0], [3.2, 0, 3]]),
        (B, 4, [1], [[-3, 0, 0], [3.2, 0, 2.4]]),
        (B, [[1.5], [5]], -1, [[-1.5, 0, 0], [4, 0, 3]]),
        (Z, 0, None, Z),
        (np.float32([3e20, 4e20]), 1, None, [0.6, 0.8]),
        (np.array([3e200, 4e200]), 1, None, [0.6, 0.8]),
        (np.array([[3e200, 4e200], [3e-200, 0]]), 1, 1, [[0.6, 0.8], [0, 0]]),
        (np.array([3 + 4j]), 1, None, [0.6 + 0.8j]),
        (np.float32(-7), 2, None, -2),
    ],
)
def test_norm(x, bound, axes, wanted):
    clipped = tc.clip_by_norm(x, bound, axes)
    assert clipped.dtype == x.dtype
    assert_close(clipped, wanted)


def test_a_scale_below_float64s_range():
    np.testing.assert_allclose(tc.clip_by_norm([3e300, 4e300], 1e-300), [6e-301, 8e-301], rtol=1e-14)


@pytest.mark.parametrize(
    ("x", "bound", "axes"),
    [(A, 6, None), (A, 5, None), (Z, 6, None), (B, 6, [1]), (np.float32([3e-7, 4e-7]), 1e-6, None)],
)
def test_what_is_within_the_bound_stays_bit_for_bit(x, bound, axes):
    assert tc.clip_by_norm(x, bound, axes).tobytes() == x.tobytes()


@pytest.mark.parametrize("bound", [4, np.array(4.0)])
def test_global_norm(bound):
    (p, nothing, q, also_nothing), norm = tc.clip_by_global_norm((P, None, Q, None), bound)
    assert (norm, nothing, also_nothing) == (5, None, None)
    assert_close(p, CLIPPED_P)
    assert_close(q, CLIPPED_Q)


@pytest.mark.parametrize(("xs", "norm"), [((P, Q), 5), ((Z, Z), 0), ((), 0)])
def test_global_norm_within_the_bound(xs, norm):
    clipped, found = tc.clip_by_global_norm(xs, 6)
    assert (found, [x.tobytes() for x in clipped]) == (norm, [x.tobytes() for x in xs])


def test_indexed_slices_stay_so():
    (_, slices), norm = tc.clip_by_global_norm([P, tc.IndexedSlices(Q, [3, 4])], 4)
    assert (norm, slices.indices) == (5, [3, 4])
    assert_close(slices.values, CLIPPED_Q)
    assert tc.clip_by_global_norm([tc.IndexedSlices([1], [0], (1,))], 1)[0][0].dense_shape == (1,)


def test_repeated_indices_add_up():
    slices = tc.IndexedSlices(np.float32([3, 3]), [0, 0], (4,))
    assert tc.global_norm([slices]) == tc.global_norm([tc.SparseTensor([[1, 2], [1, 2]], [3.0, 3.0], [3, 3])]) == 6
    assert_close(tc.clip_by_norm(slices, 3).values, [1.5, 1.5])
    assert_close(tc.clip_by_average_norm(slices, 0.5).values, [1, 1])
    assert_close(tc.clip_by_value(slices, 0, 4).values, [4])
    assert_close(tc.clip_by_norm(tc.IndexedSlices([[3.0, 0], [0, 4]], [2, 2]), 1, axes=1).values, [[0.6, 0], [0, 0.8]])


@pytest.mark.parametrize(
    ("x", "bound", "wanted"), [(A, 0.8, A * 0.96), (A, np.array(0.8), A * 0.96), (A, 0.9, A), (Z, 0.9, Z)]
)
def test_average_norm(x, bound, wanted):
    assert_close(tc.clip_by_average_norm(x, bound), wanted)


@pytest.mark.parametrize(
    ("x", "norm"),
    [
        (np.float32([3e20, 4e20]), 5e20),
        ([3e200, 4e200], 5e200),
        (np.float16([6e4, 6e4]), 84852.81),
        (np.float32([3e-30, 4e-30]), 5e-30),
        ([3e-200, 4e-200], 5e-200),
    ],
)
def test_norms_neither_overflow_nor_underflow(x, norm):
    assert tc.global_norm([x]) == pytest.approx(norm, rel=1e-7, abs=0)


def test_one_nan_is_named_and_spoils_nothing():
    assert np.isnan(tc.global_norm([P, [np.nan]]))
    with pytest.raises(tc.NumericsError, match=r"xs\['b'\].*1 NaN"):
        tc.clip_by_global_norm({"a": P, "b": [1, np.nan]}, 1)


def test_mixed_types_are_kept_and_integers_left_alone():
    xs = [np.float16([3]), np.array([4.0]), np.array([9])]
    with pytest.warns(UserWarning, match="not clipped"):
        clipped, norm = tc.clip_by_global_norm(xs, 1)
    assert (norm, [x.dtype for x in clipped], clipped[2]) == (5, [x.dtype for x in xs], 9)


def test_narrow_bounds_round_inward():
    x = np.array([-1, 1, -0.0], ml_dtypes.bfloat16)
    assert tc.clip_by_value(x, -0.1, 0.1).astype(float).tolist() == [-0.099609375, 0.099609375, 0]
    assert np.signbit(tc.clip_by_value(x, 0, 1)[2])


@given(
    st.sampled_from(FLOATS), st.integers(1, 60), st.floats(-44, 1), st.sampled_from([None, 0, 1]), st.integers(0, 99)
)
def test_the_stored_norm_never_exceeds_the_bound(dtype, length, power, axis, seed):
    x = np.random.default_rng(seed).normal(0, 9, (3, length)).astype(dtype)
    before, bound = x.copy(), 10 ** (power if seed % 3 == 0 else power / 30)
    clipped = widened(tc.clip_by_norm(x, bound, axis))
    for part in [clipped] if axis is None else np.moveaxis(clipped, axis, -1):
        assert exact.norm(part) <= Decimal(bound)
    assert x.tobytes() == before.tobytes()


@pytest.mark.parametrize("bound", [1, 3, 7, 20])
def test_little_of_a_bfloat16_norm_is_lost(bound):
    x = np.random.default_rng(0).standard_normal(100_000).astype(ml_dtypes.bfloat16)
    assert 0.999 * bound < np.linalg.norm(tc.clip_by_norm(x, bound).astype(float)) <= bound


@pytest.mark.parametrize(("shape", "axis"), [((900, 700), 0), ((900, 700), 1), ((2, 1_100_000), 0)])
def test_slices_that_span_blocks(shape, axis):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    norms = np.linalg.norm(x.astype(float), axis=axis, keepdims=True)
    bound = float(np.median(norms)) * 1.00001
    clipped = tc.clip_by_norm(x, bound, axis)
    assert_close(clipped, x * np.minimum(bound / norms, 1))
    assert (clipped == x)[np.broadcast_to(norms < bound, shape)].all()
