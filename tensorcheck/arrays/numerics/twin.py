"""NumPy versions of the C kernels. Tests compare the two, and these are used if the extension was not built.

Arrays are C-contiguous, and flat unless a docstring says otherwise.
"""

import ctypes
import math
import os
from functools import cache
from typing import Any

import numpy as np

from tensorcheck.core.dtypes import Array, Layout

# count, nan, posinf, neginf, zeros, subnormal, low, high, pivot, offset, deviation, squares
Scan = tuple[int, int, int, int, int, int, Any, Any, float, float, float, float]


def instruction_set() -> str:
    return ""


def scan(values: Array, layout: Layout) -> Scan:
    """The statistics of a block, as the first fields of Stats. Float64 beyond about 1e±120 must be scaled first."""
    values = values.reshape(-1)
    nan = posinf = neginf = subnormal = 0
    if layout.kind == "f":
        if layout.bits < 32:
            values = decoding_table(layout)[values.view(f"u{values.itemsize}")]
        finite = np.isfinite(values)
        if not finite.all():
            posinf, neginf = int((values == np.inf).sum()), int((values == -np.inf).sum())
            nan = values.size - int(np.count_nonzero(finite)) - posinf - neginf
            values = values[finite]
        subnormal = int(np.count_nonzero(np.abs(values) < 2.0 ** (1 - layout.bias)))
    zeros = values.size - np.count_nonzero(values)
    counts = values.size, nan, posinf, neginf, int(zeros), int(max(subnormal - zeros, 0))
    if not values.size:
        return *counts, math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0
    return *counts, values.min().item(), values.max().item(), *moments(values)


@np.errstate(all="ignore")
def moments(values: Array) -> tuple[float, float, float, float]:
    """The fields `pivot`, `offset`, `deviation` and `squares` of Stats, for finite values of any real type."""
    wide = values.astype(np.result_type(values, np.float64))
    squares, mean = float(np.square(wide).sum()), float(wide.mean())
    pivot = rest = 0.0
    # The mean is larger than the spread, so the lowest value is subtracted first.
    if mean * mean * values.size * 2 > squares:
        if values.dtype.kind == "f":
            pivot = float(wide.min())
            wide -= pivot
        else:
            low = int(values.min())
            pivot, rest = float(low & ~2047), float(low & 2047)
            wide = (values.astype(np.uint64) - np.uint64(low % 2**64)).astype(np.float64)
        mean = float(wide.mean())
    wide -= mean
    return pivot, rest + mean, float(np.square(wide, out=wide).sum()), squares


@np.errstate(all="ignore")
def slices(values: Array, table: Array, width: int, axis: int, layout: Layout) -> None:
    """Fills a column of `table` for each row (axis 0) or column (axis 1) of a float32 or float64 matrix.

    The column has the low, high, mean and std, and then the counts of finite, NaN, +Inf and -Inf values.
    """
    lines = np.moveaxis(values.reshape(-1, width), axis, 0).astype(np.float64)
    finite = np.isfinite(lines)
    count = np.maximum(finite.sum(1), 1)
    mean = lines.sum(1, where=finite) / count
    table[0], table[1] = lines.min(1, where=finite, initial=np.inf), lines.max(1, where=finite, initial=-np.inf)
    table[2], table[3] = mean, np.sqrt(np.square(lines - mean[:, None]).sum(1, where=finite) / count)
    table[4:] = [marked.sum(1) for marked in (finite, np.isnan(lines), lines == np.inf, lines == -np.inf)]


def tally(values: Array, counts: Array, width: int) -> None:
    """Adds to the uint32 `counts` of bit patterns. Values of 4 bytes are counted by their leading 16 bits."""
    patterns = values.reshape(-1).view(f"u{width}")
    counts += np.bincount(patterns >> 16 if width == 4 else patterns, minlength=counts.size).astype(np.uint32)


def peak(address: int, size: int, width: int) -> int:
    """The bit pattern of the largest magnitude among the floats of `width` bytes at an address, which may be null."""
    if not address or not size:
        return 0
    return peak_of(memoryview((ctypes.c_char * size).from_address(address)), width)


def peak_of(buffer: Any, width: int) -> int:
    """The same as `peak`, for an array in one piece."""
    return int((np.frombuffer(buffer, f"u{width}") & (1 << 8 * width - 1) - 1).max(initial=0))


def call_then(after: Any, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a function, and shows its result to `after`. Unlike the C one, this adds a frame to the stack."""
    return after(function(*arguments, **keywords), context, function, arguments, keywords or None)


@cache
def decoding_table(layout: Layout) -> Array:
    """The float32 value of each bit pattern of a narrow float."""
    codes = np.arange(256 if layout.bits <= 8 else 65536)
    sign = 1 << layout.bits - 1
    size = codes & sign - 1
    exponent, fraction = np.divmod(size, 1 << layout.mantissa)
    significand = np.where(exponent > 0, fraction + (1 << layout.mantissa), fraction)
    values = np.ldexp(significand.astype(np.float64), np.maximum(exponent, 1) - layout.bias - layout.mantissa)
    values[size > layout.largest] = np.nan
    if layout.inf:
        values[size == layout.inf] = np.inf
    if layout.nan == sign:
        values[sign] = np.nan
    return np.asarray(np.where(codes & sign, -values, values), np.float32)


def widen(codes: Array, out: Array, layout: Layout) -> None:
    """Converts narrow floats to float32."""
    np.take(decoding_table(layout), codes.view(f"u{codes.itemsize}"), out=out, mode="clip")


@np.errstate(all="ignore")
def narrow(values: Array, out: Array, layout: Layout, beyond: int) -> int:
    """Rounds float32 to nearest even. Values out of range get the magnitude code `beyond`. Returns how many did."""
    nan, inf = np.isnan(values), np.isinf(values)
    size = np.where(nan | inf, 2.0**200, np.abs(values).astype(np.float64))
    exponent = np.frexp(np.maximum(size, 2.0 ** (1 - layout.bias)))[1] - 1
    steps = np.rint(np.ldexp(size, layout.mantissa - exponent)).astype(np.int64)
    codes = (exponent + layout.bias - 1 << layout.mantissa) + steps
    too_large = codes > layout.largest
    codes[too_large] = beyond
    codes[nan] = layout.nan
    if layout.inf:
        codes[inf] = layout.inf
    sign = 1 << layout.bits - 1
    codes[np.signbit(values) & ((codes != 0) | (layout.nan != sign))] |= sign
    out.view(f"u{out.itemsize}")[...] = codes
    return int(np.count_nonzero(too_large & ~(nan & bool(layout.nan)) & ~(inf & bool(layout.inf))))


@np.errstate(all="ignore")
def multiply(values: Array, out: Array, factor: float) -> None:
    """Multiplies float32 values in float64."""
    np.multiply(values, factor, out=out, dtype=np.float64, casting="same_kind")


@np.errstate(all="ignore")
def dequantize(codes: Array, out: Array, table: Array, scales: Array, zeros: Array, width: int, group: int) -> None:
    """Replaces each byte by its row of the table, and then computes (value - zero) * scale in rows of `width`.

    Every `group` values of a row share a scale and a zero point. `zeros` may be empty. Values past the last group are
    not scaled.
    """
    rows = out.reshape(-1, width)
    rows[...] = table[codes.reshape(-1)].reshape(rows.shape)
    for factors, apply in ((zeros, np.subtract), (scales, np.multiply)):
        spread = np.repeat(factors.reshape(len(rows), -1), group, axis=1)[:, :width]
        apply(rows[:, : spread.shape[1]], spread, out=rows[:, : spread.shape[1]])


@np.errstate(all="ignore")
def rescale(codes: Array, out: Array, factors: Array, squares: Array, width: int, axis: int, layout: Layout) -> None:
    """Multiplies each row (axis 0) or column (axis 1) of a matrix of narrow floats by its factor.

    Unless `squares` is empty, each row's or column's sum of squared finite results is added to it. A row whose factor
    is negative is skipped.
    """
    bits, table = f"u{codes.itemsize}", decoding_table(layout)
    chosen = slice(None) if axis else factors >= 0
    scaled = table[codes.view(bits).reshape(-1, width)[chosen]] * np.expand_dims(factors[chosen], 1 - axis)
    stored = np.empty(scaled.shape, bits)
    narrow(scaled.astype(np.float32), stored, layout, layout.largest)
    out.view(bits).reshape(-1, width)[chosen] = stored
    if squares.size:
        squares[chosen] += np.square(np.nan_to_num(table[stored], posinf=0, neginf=0), dtype=float).sum(1 - axis)


@np.errstate(all="ignore")
def loss(values: Array, layout: Layout, scale: float) -> tuple[int, int, float, float]:
    """What is lost when float32 values are divided by `scale` and stored as narrow floats.

    Returns how many overflow, how many become zero, and the sum of squares and the maximum of the finite errors.
    """
    codes: Array = np.empty(values.size, np.uint8 if layout.bits <= 8 else np.uint16)
    overflows = narrow((values * np.float64(1 / scale)).astype(np.float32), codes, layout, layout.largest)
    back = decoding_table(layout)[codes]
    errors = np.nan_to_num(np.abs(back * np.float64(scale) - values), posinf=0)
    return (
        overflows,
        int(((back == 0) & (values != 0)).sum()),
        float(np.square(errors).sum()),
        float(errors.max(initial=0)),
    )


@np.errstate(all="ignore")
def moduli(values: Array, out: Array) -> int:
    """Writes the moduli of complex64 or complex128 values as float64, and returns how many parts are unsafe.

    A part is unsafe if it is not finite, is subnormal, or has a square that could leave float64's range.
    """
    parts = np.abs(values.reshape(-1).view(values.real.dtype)).astype(np.float64)
    np.sqrt(np.square(parts[::2]) + np.square(parts[1::2]), out=out)
    low = 2.0**-126 if values.itemsize == 8 else 2.0**-400
    return int((((parts < low) & (parts != 0)) | ~(parts < 2.0**399)).sum())


@np.errstate(all="ignore")
def ggml(stored: Array, out: Array, size: int) -> None:
    """Decodes Q4_0, Q8_0, Q4_K, Q5_K or Q6_K, which have blocks of 18, 34, 144, 176 and 210 bytes."""
    blocks = stored.reshape(-1).view(np.uint8).reshape(-1, size)

    def half(at: int) -> Array:
        return blocks[:, at : at + 2].copy().view("<f2").astype(np.float32)[..., None]

    def fields(start: int, stop: int, bits: int, run: int) -> Array:
        """Unpacks bit fields.

        Each run of bytes gives the lowest field of every byte, then the next field, and so on.
        """
        shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
        runs = blocks[:, start:stop].reshape(len(blocks), -1, 1, run)
        return np.asarray(runs >> shifts & (1 << bits) - 1).reshape(len(blocks), -1, 16).view(np.int8)

    if size == 18:
        values = half(0) * (fields(2, 18, 4, 16) - 8)
    elif size == 34:
        values = half(0) * blocks[:, None, 2:].view(np.int8)
    elif size == 210:
        codes = (fields(0, 128, 4, 64) | fields(128, 192, 2, 32) << 4) - 32
        values = half(208) * blocks[:, 192:208, None].view(np.int8) * codes
    else:
        low_scales, low_mins, rest = np.split(blocks[:, 4:16, None], 3, axis=1)
        scales = np.concatenate([low_scales & 63, rest & 15 | low_scales >> 6 << 4], axis=1)
        mins = np.concatenate([low_mins & 63, rest >> 4 | low_mins >> 6 << 4], axis=1)
        codes = fields(size - 128, size, 4, 32) | (fields(16, 48, 1, 32) << 4 if size == 176 else 0)
        values = half(0) * scales * codes.reshape(-1, 8, 32) - half(2) * mins
    out.reshape(values.shape)[...] = values


def transpose(values: Array, out: Array, width: int, size: int) -> None:
    """Transposes a matrix that has rows of `width` items, of `size` bytes each."""
    out.reshape(width, -1)[...] = values.reshape(-1, width).T


def gather(descriptor: int, offsets: Array, out: Array) -> int:
    """Reads an equal share of `out` from each int64 offset in a file. Returns how many reads were complete."""
    for done, run in enumerate(out.view(np.uint8).reshape(offsets.size, -1)):
        if os.preadv(descriptor, [run.data], int(offsets[done])) < run.size:
            return done
    return offsets.size


def unshuffle(planes: Array, out: Array, size: int) -> None:
    """Undoes HDF5's shuffle filter, on bytes."""
    for byte, plane in enumerate(planes.reshape(size, -1)):
        out[byte::size] = plane


def absolute_difference(a: Array, b: Array) -> Array:
    """|a - b| as floats. Integers do not wrap around, and a difference of 1 between large ones is not lost."""
    if (common := np.result_type(a, b)).kind in "iub":
        high = np.maximum(a, b).astype(common).astype(np.uint64)
        low = np.minimum(a, b).astype(common).astype(np.uint64)
        return np.asarray((high - low).astype(np.float64))
    has_long_integers = any(each.dtype.kind in "iu" and each.itemsize == 8 for each in (a, b))
    wide = np.result_type(common, np.longdouble if has_long_integers else float)
    return np.asarray(np.abs(np.subtract(a, b, dtype=wide)))


@np.errstate(all="ignore")
def compare(a: Array, b: Array, tolerance: tuple[float, float, float, float]) -> tuple[int, int, int, int, float]:
    """Compares finite values. Unlike the C kernel, it takes any type.

    Returns how many exceed the tolerance, the position of the first that does, the positions of the largest absolute
    and relative differences, and the sum of the squared differences.
    """
    rtol, atol, rounding, least_rounding = tolerance
    gaps = absolute_difference(a, b)
    sizes = np.abs(b.astype(np.result_type(b, gaps)))
    allowed = atol + rtol * sizes
    if rounding:
        getters = (np.real, np.imag) if np.iscomplexobj(a) or np.iscomplexobj(b) else (np.real,)
        parts = [np.minimum(np.abs(get(a)), np.abs(get(b))) for get in getters]
        binades = [np.where(part == 0, 0, np.ldexp(0.5, np.frexp(part)[1])) for part in parts]
        allowed = allowed + np.hypot.reduce([np.maximum(binade * rounding, least_rounding) for binade in binades])
    over, ratios = gaps > allowed, gaps / np.where(gaps == 0, 1, sizes)
    return int(over.sum()), int(over.argmax()), int(gaps.argmax()), int(ratios.argmax()), float(np.square(gaps).sum())


def line_squares(values: Array, of_rows: Array, of_columns: Array) -> None:
    """The sum of squares of each row and each column of a matrix. Unlike the C kernel, it takes any real type."""
    squares = np.square(values.reshape(len(of_rows), len(of_columns)), dtype=of_rows.dtype)
    of_rows[:], of_columns[:] = squares.sum(axis=1), squares.sum(axis=0)
