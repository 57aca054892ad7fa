"""The C kernels, their twin and ml_dtypes agree."""

import ml_dtypes
import numpy as np
import pytest

from tensorcheck.arrays.numerics import twin
from tensorcheck.arrays.numerics.decode import flat
from tensorcheck.core.dtypes import DTYPES, E8M0

NARROW = [d for d in DTYPES.values() if d.kind == "float" and d.narrow and d is not E8M0]
SCANNED = [
    d for d in DTYPES.values() if d.kind in ("float", "int", "uint") and d.bits in (8, 16, 32, 64) and d is not E8M0
]


def every_pattern(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.storage.itemsize}")


def unaligned(array, offset):
    memory = np.zeros(array.nbytes + offset, np.uint8)
    memory[offset:] = array.view(np.uint8)
    return memory[offset:].view(array.dtype)


def assert_same_scan(got, wanted):
    assert got[:8] == wanted[:8]
    if got[0]:
        scale = max(abs(got[6]), abs(got[7]))
        assert got[8] + got[9] == pytest.approx(wanted[8] + wanted[9], abs=1e-12 * scale)
        assert got[10:] == pytest.approx(wanted[10:], rel=1e-10, abs=0)


@pytest.mark.parametrize("dtype", SCANNED, ids=str)
def test_scan_equals_its_twin_at_odd_lengths_and_unaligned_starts(kernel, dtype):
    random = np.random.default_rng(0)
    for length in (0, 1, 15, 17, 63, 4095, 4097, 12289):
        noise = random.integers(0, 256, length * dtype.storage.itemsize, np.uint8).view(dtype.storage)
        if dtype.name == "float64":
            noise = np.where(random.random(length) < 0.01, -np.inf, random.normal(0, 1e30, length))
        near_100 = random.normal(100 if dtype.largest > 200 else 8, 1, length).astype(dtype.to_numpy())
        for values in (noise, near_100.view(dtype.storage)):
            values = unaligned(values, length % 7)
            assert_same_scan(kernel.scan(values, dtype.layout), twin.scan(values, dtype.layout))


@pytest.mark.parametrize("dtype", [d for d in SCANNED if d.bits <= 16], ids=str)
def test_scan_equals_its_twin_on_every_bit_pattern(kernel, dtype):
    patterns = every_pattern(dtype).view(dtype.storage)
    for part in [patterns, *np.split(patterns, 256)]:
        assert_same_scan(kernel.scan(part, dtype.layout), twin.scan(part, dtype.layout))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_widen_gives_the_value_of_every_bit_pattern(kernel, dtype):
    codes = every_pattern(dtype)
    got, wanted = np.empty(codes.size, np.float32), codes.view(dtype.to_numpy()).astype(np.float32)
    kernel.widen(unaligned(codes, 1), got, dtype.layout)
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(got)].all()
    assert ml_dtypes.finfo(dtype.to_numpy()).max == dtype.largest


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_rounds_as_ml_dtypes_does_around_every_tie(kernel, dtype):
    held = every_pattern(dtype).view(dtype.to_numpy()).astype(np.float32)
    held = np.unique(held[np.isfinite(held)]).astype(np.float64)
    ties = ((held[1:] + held[:-1]) / 2).astype(np.float32)
    values = np.concatenate([held.astype(np.float32), ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    got = np.empty(values.size, dtype.storage)
    assert kernel.narrow(values, got, dtype.layout, 0) == 0
    assert got.tobytes() == values.astype(dtype.to_numpy()).tobytes()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_equals_its_twin_on_any_bits(kernel, dtype):
    values = np.random.default_rng(0).integers(0, 2**32, 9001, np.uint32).view(np.float32)
    values[:4] = np.inf, -np.inf, np.nan, -0.0
    got, wanted = np.empty((2, values.size), dtype.storage)
    assert kernel.narrow(values, got, dtype.layout, 3) == twin.narrow(values, wanted, dtype.layout, 3)
    assert got.tobytes() == wanted.tobytes()


def test_scale_multiplies_in_float64(kernel):
    values = np.float32([3e30, -4e30, 1, 0])
    out = np.empty_like(values)
    kernel.multiply(values, out, 1e-60)
    assert out.tolist() == np.float32([float(value) * 1e-60 for value in values]).tolist()


@pytest.mark.parametrize("size", [1, 2, 4, 8, 12])
def test_unshuffle_transposes_the_byte_planes(kernel, size):
    wanted = np.random.default_rng(0).integers(0, 256, (1001, size), np.uint8)
    got = np.empty(wanted.size, np.uint8)
    kernel.unshuffle(wanted.T.flatten(), got, size)
    assert got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("per_byte", [1, 2, 4, 8])
@pytest.mark.parametrize(("width", "group"), [(8, 8), (40, 16), (264, 128), (24, 1)])
def test_dequantize_is_table_less_zero_times_scale(kernel, per_byte, width, group):
    random, cells = np.random.default_rng(0), -(-width // group)
    codes = unaligned(random.integers(0, 256, 3 * width // per_byte, np.uint8), 1)
    table, scales, zeros = (random.random(shape, np.float32) for shape in ((256, per_byte), (3, cells), (3, cells)))
    looked_up, cell, none = table[codes].reshape(3, width), np.arange(width) // group, np.empty(0, np.float32)
    for factors, wanted in (
        ((none, none), looked_up),
        ((scales, none), looked_up * scales[:, cell]),
        ((scales, zeros), (looked_up - zeros[:, cell]) * scales[:, cell]),
    ):
        out = np.empty((3, width), np.float32)
        kernel.dequantize(codes, out, table, *factors, width, group)
        np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("size", [0, 1, 63, 64, 1000])
def test_the_peak_is_the_largest_magnitude(kernel, dtype, size):
    for last in (0, -9, np.inf, -np.inf, np.nan):
        values = np.random.default_rng(size).normal(size=size).astype(dtype)
        values[-1:] = last
        expected = np.abs(values).max(initial=0)
        found = np.array(kernel.peak(values.ctypes.data, values.nbytes, values.itemsize), dtype.replace("f", "u"))
        assert np.array_equal(found.view(dtype), expected, equal_nan=True)
        assert kernel.peak_of(values, values.itemsize) == found


def test_call_then_shows_a_call_and_its_result(kernel):
    shown = kernel.call_then(lambda *given: given, "context", int, "ff", base=16)
    assert shown == (255, "context", int, ("ff",), {"base": 16})
    with pytest.raises(ZeroDivisionError):
        kernel.call_then(print, None, divmod, 1, 0)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_rescale_rounds_as_ml_dtypes_does(kernel, dtype, axis):
    random = np.random.default_rng(0)
    values = random.normal(size=(3, 4101)).astype(dtype.to_numpy())
    factors = random.random(values.shape[axis])
    wanted = (values.astype("f8") * np.expand_dims(factors, 1 - axis)).astype("f4").astype(values.dtype)
    out, squares = np.empty(values.shape, dtype.storage), np.zeros(factors.size)
    kernel.rescale(unaligned(values.view(dtype.storage).ravel(), 1), out, factors, squares, 4101, axis, dtype.layout)
    assert out.tobytes() == wanted.tobytes()
    np.testing.assert_allclose(squares, np.square(wanted.astype("f8")).sum(1 - axis), rtol=1e-13)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("scale", [1, 0.25])
def test_loss_is_that_of_ml_dtypes_rounding(kernel, dtype, scale):
    random = np.random.default_rng(0)
    values = (random.normal(size=5001) * 10 ** random.uniform(-9, 6, 5001)).astype("f4")
    back = np.clip(values / scale, -dtype.largest, dtype.largest).astype(dtype.to_numpy()).astype("f8")
    errors, limit = (
        np.abs(back * scale - values),
        dtype.largest + 2.0 ** np.floor(np.log2(dtype.largest)) * dtype.epsilon / 2,
    )
    wanted = (
        (np.abs(values.astype("f8")) / scale > limit).sum(),
        (back == 0).sum(),
        np.square(errors).sum(),
        errors.max(),
    )
    assert kernel.loss(unaligned(values, 1), dtype.layout, scale) == pytest.approx(wanted, rel=1e-12)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_moduli_count_what_they_may_get_wrong(kernel, dtype):
    values, out = np.array([3 + 4j, 0, -5e30 + 12e30j, np.nan, np.finfo(dtype).smallest_subnormal], dtype), np.empty(5)
    assert kernel.moduli(unaligned(values, 1), out) == 2
    np.testing.assert_allclose(out[:3], np.abs(values[:3].astype("c16")), rtol=1e-15)


@pytest.mark.parametrize("size", [18, 34, 144, 176, 210])
def test_ggml_equals_its_twin(kernel, size):
    stored = unaligned(np.random.default_rng(0).integers(0, 256, 501 * size, np.uint8), 1)
    got, wanted = np.empty((2, 501 * (32 if size < 100 else 256)), np.float32)
    kernel.ggml(stored, got, size)
    twin.ggml(stored, wanted, size)
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(2, 3), (33, 70), (600, 130), (5, 1, 40, 3)])
def test_fortran_order_is_turned(kernel, dtype, shape):
    values = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    assert flat(np.asfortranarray(values)).tobytes() == values.tobytes()


def test_gather_stops_at_the_end_of_the_file(kernel):
    with open("bytes", "w+b", buffering=0) as file:
        file.write(bytes(range(100)))
        out = np.zeros(9, np.uint8)
        assert kernel.gather(file.fileno(), np.array([50, 7, 98]), out) == 2
    assert out[:6].tolist() == [50, 51, 52, 7, 8, 9]


@pytest.mark.parametrize("shape", [(1, 1), (3, 16), (5, 37), (40, 3)])
def test_line_squares(kernel, shape):
    whole = np.random.default_rng(0).integers(-999, 999, shape)
    rows, columns = np.empty(shape[0]), np.empty(shape[1])
    kernel.line_squares((whole * 2.0**100).astype("f4").reshape(-1), rows, columns)
    assert (rows == (whole**2).sum(1) * 2.0**200).all() and (columns == (whole**2).sum(0) * 2.0**200).all()
