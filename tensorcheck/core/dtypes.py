"""The table of number types. It describes them by their bits, so that ml_dtypes is rarely imported."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorcheck.core import words
from tensorcheck.core.errors import UsageError

Array = np.ndarray[Any, np.dtype[Any]]


class Layout(NamedTuple):
    """A type's bit layout, for the kernels. `largest`, `inf` and `nan` are bit patterns, or 0 if the type has none."""

    kind: str
    bits: int
    mantissa: int = 0
    bias: int = 0
    largest: int = 0
    inf: int = 0
    nan: int = 0


@dataclass(frozen=True, eq=False)
class DType:
    """A type of number, which NumPy may or may not have."""

    name: str
    kind: Literal["float", "complex", "int", "uint", "bool"]
    layout: Layout  # For a complex type, the layout of its real part.
    storage: np.dtype[Any]  # The NumPy dtype of a block. It is an unsigned integer if NumPy lacks the type.

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_dtype, (self.name,)  # Unpickling must give the same object, as types are compared by `is`.

    def __str__(self) -> str:
        return self.name

    @cached_property
    def inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @cached_property
    def bits(self) -> int:
        return self.layout.bits * (2 if self.kind == "complex" else 1)

    @property
    def narrow(self) -> bool:
        """Whether it is a float type of fewer than 32 bits, or a complex type with such parts."""
        return self.inexact and self.layout.bits < 32

    @property
    def in_numpy(self) -> bool:
        """Whether NumPy has the type itself, without ml_dtypes."""
        return self.storage.name == self.name

    @cached_property
    def part(self) -> "DType":
        """For a complex type, the type of its real part. For any other, the type itself."""
        return DTYPES[f"float{self.layout.bits}"] if self.kind == "complex" else self

    @property
    def is_signed_narrow(self) -> bool:
        """Whether it is a signed real float of fewer than 32 bits.

        These are the types that the kernels can round to.
        """
        return self.narrow and self.kind == "float" and self is not E8M0

    @property
    def epsilon(self) -> float:
        return 2.0**-self.layout.mantissa

    @property
    def smallest_normal(self) -> float:
        lowest_exponent = 0 if self is E8M0 else 1
        return math.ldexp(1, lowest_exponent - self.layout.bias)

    @property
    def smallest(self) -> float:
        """The smallest positive value of a float type, which is a subnormal."""
        return self.smallest_normal * self.epsilon

    @cached_property
    def largest(self) -> int | float:
        """The largest finite value. For a long double it is Inf, since a Python float cannot hold the true one."""
        if self.kind == "bool":
            return 1
        if not self.inexact:
            value_bits = self.bits - 1 if self.kind == "int" else self.bits
            return (1 << value_bits) - 1
        if self.layout.bits > 64:
            return math.inf
        exponent, fraction = divmod(self.layout.largest, 1 << self.layout.mantissa)
        return math.ldexp(1 + fraction * self.epsilon, exponent - self.layout.bias)

    @property
    def lowest(self) -> int | float:
        """The lowest finite value."""
        if self is E8M0:
            return self.smallest
        if self.inexact:
            return -self.largest
        return -self.largest - 1 if self.kind == "int" else 0

    def bytes_for(self, count: int) -> int:
        return (count * self.bits + 7) // 8

    def to_numpy(self) -> np.dtype[Any]:
        if self.in_numpy:
            return self.storage
        import ml_dtypes

        if not hasattr(ml_dtypes, self.name):
            raise UsageError(f"neither NumPy nor the installed ml_dtypes has the type {self.name}")
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype


def _float(name: str, *, exponent: int, mantissa: int, specials: str, bias: int = 0, storage: str = "") -> DType:
    """A float type with a sign bit. `specials` names its encoding of Inf and NaN, by the suffixes of ml_dtypes."""
    bits = 1 + exponent + mantissa
    sign = 1 << bits - 1
    inf = sign - (1 << mantissa)
    largest, inf, nan = {
        "ieee": (inf - 1, inf, inf | 1 << mantissa - 1),
        "fn": (sign - 2, 0, sign - 1),
        "fnuz": (sign - 1, 0, sign),
        "finite": (sign - 1, 0, 0),
    }[specials]
    bias = bias or (1 << exponent - 1) - 1
    layout = Layout(kind="f", bits=bits, mantissa=mantissa, bias=bias, largest=largest, inf=inf, nan=nan)
    return DType(name, "float", layout, np.dtype(storage or f"u{(bits + 7) // 8}"))


def _integers(bits: int) -> list[DType]:
    size = (bits + 7) // 8
    return [
        DType(f"int{bits}", "int", Layout(kind="i", bits=bits), np.dtype(f"i{size}" if bits >= 8 else "u1")),
        DType(f"uint{bits}", "uint", Layout(kind="u", bits=bits), np.dtype(f"u{size}")),
    ]


def _complex(part: DType, storage: Any) -> DType:
    return replace(part, name=f"complex{2 * part.bits}", kind="complex", storage=np.dtype(storage))


def _long_doubles() -> list[DType]:
    """The real and complex long double types, on platforms where they are wider than float64."""
    storage = np.dtype(np.longdouble)
    if storage.itemsize == 8:
        return []
    mantissa = 63 if np.longdouble(1) + np.longdouble(2) ** -64 == 1 else 112
    layout = Layout(kind="f", bits=8 * storage.itemsize, mantissa=mantissa, bias=16383)
    real = DType(storage.name, "float", layout, storage)
    return [real, _complex(real, np.clongdouble)]


BOOL = DType("bool", "bool", Layout(kind="u", bits=8), np.dtype(bool))
FLOAT16 = _float("float16", exponent=5, mantissa=10, specials="ieee", storage="f2")
FLOAT32 = _float("float32", exponent=8, mantissa=23, specials="ieee", storage="f4")
FLOAT64 = _float("float64", exponent=11, mantissa=52, specials="ieee", storage="f8")
BFLOAT16 = _float("bfloat16", exponent=8, mantissa=7, specials="ieee")
# The scales of MX formats. The type is only an exponent: it has no sign, no zero and no subnormals.
E8M0 = DType("float8_e8m0fnu", "float", Layout(kind="e", bits=8, bias=127, largest=0xFE, nan=0xFF), np.dtype("u1"))

DTYPES = {
    dtype.name: dtype
    for dtype in [
        FLOAT64,
        FLOAT32,
        FLOAT16,
        BFLOAT16,
        _float("float8_e4m3fn", exponent=4, mantissa=3, specials="fn"),
        _float("float8_e5m2", exponent=5, mantissa=2, specials="ieee"),
        _float("float8_e4m3fnuz", exponent=4, mantissa=3, specials="fnuz", bias=8),
        _float("float8_e5m2fnuz", exponent=5, mantissa=2, specials="fnuz", bias=16),
        _float("float8_e4m3b11fnuz", exponent=4, mantissa=3, specials="fnuz", bias=11),
        _float("float8_e4m3", exponent=4, mantissa=3, specials="ieee"),
        _float("float8_e3m4", exponent=3, mantissa=4, specials="ieee"),
        E8M0,
        _float("float6_e2m3fn", exponent=2, mantissa=3, specials="finite"),
        _float("float6_e3m2fn", exponent=3, mantissa=2, specials="finite"),
        _float("float4_e2m1fn", exponent=2, mantissa=1, specials="finite"),
        _complex(FLOAT16, "u4"),
        _complex(FLOAT32, "c8"),
        _complex(FLOAT64, "c16"),
        *_long_doubles(),
        *(dtype for bits in (8, 16, 32, 64, 4, 2) for dtype in _integers(bits)),
        BOOL,
    ]
}

_SHORT_FORMS = {
    "float64": "fp64 f64 double",
    "float32": "fp32 f32 single",
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3 e4m3fn",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e5m2fnuz": "e5m2fnuz",
    "float8_e8m0fnu": "e8m0",
    "float4_e2m1fn": "e2m1",
    "complex64": "c64",
    "complex128": "c128",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    np.dtype(np.longdouble).name: "longdouble",
    np.dtype(np.clongdouble).name: "clongdouble",
}
_SPELLINGS = DTYPES | {short: DTYPES[name] for name, forms in _SHORT_FORMS.items() for short in forms.split()}
_AMBIGUOUS = {
    "f8": "float64, e4m3 or e5m2",
    "fp8": "e4m3 or e5m2",
    "float8": "e4m3 or e5m2",
    "i8": "int8 or int64",
    "u8": "uint8 or uint64",
    "float": "float16, float32 or float64",
    "int": "int8, int16, int32 or int64",
    "complex": "complex64 or complex128",
}


def parse_dtype(text: str) -> DType:
    """The type that a user names. NumPy's parser is not used, since it would read `f16` as a float of 16 bytes."""
    key = text.strip().lower()
    if key in _AMBIGUOUS:
        raise UsageError(f"the dtype '{text}' is ambiguous: say {_AMBIGUOUS[key]}")
    if key not in _SPELLINGS:
        raise UsageError(f"unknown dtype '{text}'{words.suggestion(key, _SPELLINGS)}")
    return _SPELLINGS[key]


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """Our DType for a NumPy or ml_dtypes dtype, or None for text, dates, records and raw bytes."""
    return DTYPES.get(dtype.name)
