"""Element types under torch's names, with the bit patterns of their NaNs and infinities."""

from typing import NamedTuple


class FloatBits(NamedTuple):
    """A float type seen as unsigned integers. A complex element is two of these."""

    width_bytes: int
    infinity: int | None = None  # with the sign cleared; every larger magnitude is a NaN
    nans: tuple[int, ...] = ()  # for types with no infinity


class DType(NamedTuple):
    """An element's width, and how to tell NaN and Inf in it."""

    bits: int
    floats: FloatBits | None = None

    @property
    def size_bytes(self) -> int:
        return self.bits // 8 or 1

    @property
    def word_bytes(self) -> int:
        """The unit that byte order applies to, which is half of a complex element."""
        return self.floats.width_bytes if self.floats else self.size_bytes


_HALF = FloatBits(2, 0x7C00)
_SINGLE = FloatBits(4, 0x7F80_0000)
_DOUBLE = FloatBits(8, 0x7FF0_0000_0000_0000)

_BYTE_SIZED = (
    *("bool", "qint8", "quint8", "bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 9)),
)

DTYPES: dict[str, DType] = {
    "float16": DType(16, _HALF),
    "bfloat16": DType(16, FloatBits(2, 0x7F80)),
    "float32": DType(32, _SINGLE),
    "float64": DType(64, _DOUBLE),
    "complex32": DType(32, _HALF),
    "complex64": DType(64, _SINGLE),
    "complex128": DType(128, _DOUBLE),
    "float8_e5m2": DType(8, FloatBits(1, 0x7C)),
    "float8_e4m3fn": DType(8, FloatBits(1, nans=(0x7F, 0xFF))),
    "float8_e4m3fnuz": DType(8, FloatBits(1, nans=(0x80,))),
    "float8_e5m2fnuz": DType(8, FloatBits(1, nans=(0x80,))),
    "float8_e8m0fnu": DType(8, FloatBits(1, nans=(0xFF,))),
    "float6_e2m3fn": DType(6),
    "float6_e3m2fn": DType(6),
    "float4_e2m1fn": DType(4),
    "quint4x2": DType(4),
    "quint2x4": DType(2),
    "qint32": DType(32),
    "bits16": DType(16),
    **{f"{sign}int{bits}": DType(bits) for sign in ("", "u") for bits in (16, 32, 64)},
    **dict.fromkeys(_BYTE_SIZED, DType(8)),
}

_UNKNOWN = DType(8)

# What comes before "Storage" or "Tensor" in the names of torch's typed classes.
CLASS_PREFIXES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}


def lookup(name: str) -> DType:
    """Return a type by its name. One that is newer than this table is read as opaque bytes."""
    return DTYPES.get(name, _UNKNOWN)
