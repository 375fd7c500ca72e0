"""Element types: their sizes, and what torch, its profiler, oneDNN, MKL and NCCL call them."""

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    """torch's, where torch has the type."""
    bytes: float
    short: str | None
    """oneDNN's, which also stands for MKL's in a profile."""
    spellings: tuple[str, ...] = ()
    """The `ScalarType` (as in NCCL's events), C++ as GCC, Clang and MSVC print it, MKL's letter."""


ORDINARY = (
    DType("float64", 8, "f64", ("Double", "double", "D")),
    DType("float32", 4, "f32", ("Float", "float", "S")),
    DType("bfloat16", 2, "bf16", ("BFloat16",)),
    DType("float16", 2, "f16", ("Half", "H")),
    DType("complex128", 16, "c128", ("ComplexDouble", "complex<double>", "Z")),
    DType("complex64", 8, "c64", ("ComplexFloat", "complex<float>", "C")),
    DType("int64", 8, "s64", ("Long", "long int", "long", "long long int", "long long", "__int64")),
    DType("int32", 4, "s32", ("Int", "int")),
    DType("int16", 2, "s16", ("Short", "short int", "short")),
    DType("int8", 1, "s8", ("Char", "signed char")),
    DType("uint8", 1, "u8", ("Byte", "unsigned char")),
    DType("bool", 1, None, ("Bool",)),
)
"""Those that nearly all of torch's operators take."""

_UNSIGNED_LONG = ("long unsigned int", "unsigned long", "unsigned long long", "unsigned __int64")
DTYPES = (
    *ORDINARY,
    DType("uint64", 8, None, ("UInt64", *_UNSIGNED_LONG)),
    DType("uint32", 4, None, ("UInt32", "unsigned int")),
    DType("uint16", 2, None, ("UInt16", "short unsigned int", "unsigned short")),
    DType("complex32", 4, None, ("ComplexHalf", "complex<Half>")),
    DType("qint32", 4, None, ("QInt32",)),
    DType("qint8", 1, None, ("QInt8",)),
    DType("quint8", 1, None, ("QUInt8",)),
    DType("quint4x2", 0.5, None, ("QUInt4x2",)),
    DType("quint2x4", 0.25, None, ("QUInt2x4",)),
    DType("float8_e4m3fn", 1, "f8_e4m3", ("Float8_e4m3fn",)),
    DType("float8_e4m3fnuz", 1, None, ("Float8_e4m3fnuz",)),
    DType("float8_e5m2", 1, "f8_e5m2", ("Float8_e5m2",)),
    DType("float8_e5m2fnuz", 1, None, ("Float8_e5m2fnuz",)),
    DType("float8_e8m0fnu", 1, "e8m0", ("Float8_e8m0fnu",)),
    DType("float4_e2m1fn_x2", 1, None, ("Float4_e2m1fn_x2",)),
    DType("tfloat32", 4, "tf32"),
    DType("float4_e2m1", 0.5, "f4_e2m1"),
    DType("float4_e3m0", 0.5, "f4_e3m0"),
    DType("packed_int4", 0.5, "s4"),
    DType("packed_uint4", 0.5, "u4"),
)
_BY_SPELLING = {
    spelling: dtype
    for dtype in DTYPES
    for spelling in (dtype.name, dtype.short, *dtype.spellings)
    if spelling
}


def find_dtype(spelling: str | None) -> DType | None:
    """None for what is no element type, such as the profiler's `Scalar` or `TensorList`."""
    text = spelling or ""
    return _BY_SPELLING.get(text) or _BY_SPELLING.get(
        text.replace("struct ", "").replace("class ", "").replace("c10::", "")
    )


def item_bytes(spelling: str | None) -> float:
    """Raises KeyError for an unknown type."""
    if (dtype := find_dtype(spelling)) is None:
        raise KeyError(spelling)
    return dtype.bytes
