"""Element types: their names elsewhere, and the type that each is computed in.

Arrays rest in their own type. NumPy's arithmetic on the narrow ones is slow and rounds at every
step, where a TPU's vector registers hold 32 bits, so they are widened for computing.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from chip_worker.native import Instruction, Loop, Recipe

Array = NDArray[Any]
DType = np.dtype[Any]


class ElementType(NamedTuple):
    dtype: DType
    mlir_name: str
    xla_number: int  # DTypeProto.Kind in XLA's ifrt/dtype.proto.
    bits: int
    compute_dtype: DType


def _type(
    scalar: Any, mlir_name: str, xla_number: int, bits: int, compute: Any = None
) -> ElementType:
    return ElementType(np.dtype(scalar), mlir_name, xla_number, bits, np.dtype(compute or scalar))


ELEMENT_TYPES = (
    _type(np.bool_, "i1", 1, 8),
    _type(ml_dtypes.int2, "i2", 26, 2, np.int8),
    _type(ml_dtypes.int4, "i4", 21, 4, np.int8),
    _type(np.int8, "i8", 2, 8),
    _type(np.int16, "i16", 3, 16),
    _type(np.int32, "i32", 4, 32),
    _type(np.int64, "i64", 5, 64),
    _type(ml_dtypes.uint2, "ui2", 27, 2, np.uint8),
    _type(ml_dtypes.uint4, "ui4", 22, 4, np.uint8),
    _type(np.uint8, "ui8", 6, 8),
    _type(np.uint16, "ui16", 7, 16),
    _type(np.uint32, "ui32", 8, 32),
    _type(np.uint64, "ui64", 9, 64),
    _type(ml_dtypes.float4_e2m1fn, "f4E2M1FN", 30, 4, np.float32),
    _type(ml_dtypes.float8_e3m4, "f8E3M4", 29, 8, np.float32),
    _type(ml_dtypes.float8_e4m3, "f8E4M3", 28, 8, np.float32),
    _type(ml_dtypes.float8_e4m3b11fnuz, "f8E4M3B11FNUZ", 23, 8, np.float32),
    _type(ml_dtypes.float8_e4m3fn, "f8E4M3FN", 20, 8, np.float32),
    _type(ml_dtypes.float8_e4m3fnuz, "f8E4M3FNUZ", 25, 8, np.float32),
    _type(ml_dtypes.float8_e5m2, "f8E5M2", 19, 8, np.float32),
    _type(ml_dtypes.float8_e5m2fnuz, "f8E5M2FNUZ", 24, 8, np.float32),
    _type(ml_dtypes.float8_e8m0fnu, "f8E8M0FNU", 31, 8, np.float32),
    _type(ml_dtypes.bfloat16, "bf16", 16, 16, np.float32),
    _type(np.float16, "f16", 10, 16, np.float32),
    _type(np.float32, "f32", 11, 32),
    _type(np.float64, "f64", 12, 64),
    _type(np.complex64, "complex<f32>", 15, 64),
    _type(np.complex128, "complex<f64>", 18, 128),
)

BY_DTYPE = {entry.dtype: entry for entry in ELEMENT_TYPES}
BY_NAME = {entry.dtype.name: entry for entry in ELEMENT_TYPES}
BY_MLIR_NAME = {entry.mlir_name: entry for entry in ELEMENT_TYPES}
BY_XLA_NUMBER = {entry.xla_number: entry for entry in ELEMENT_TYPES}

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
BYTE = np.dtype(np.uint8)
_FLOAT32: DType = np.dtype(np.float32)

# ml_dtypes casts one element at a time.
_ROUNDING = Loop(Recipe(1, (Instruction("round", (0,), "f"),), (1,)))
_CASTS = {(BFLOAT16, _FLOAT32): Loop(Recipe(1, (), (0,))), (_FLOAT32, BFLOAT16): _ROUNDING}
_MANY = 1 << 12  # Elements. Fewer are not worth the extra calls.


def bits(dtype: DType) -> int:
    return BY_DTYPE[dtype].bits


def compute_dtype(dtype: DType) -> DType:
    return BY_DTYPE[dtype].compute_dtype


def is_narrow(dtype: DType) -> bool:
    return compute_dtype(dtype) != dtype


def kind(dtype: DType) -> str:
    """NumPy's letter, which narrow types lack: b, i, u, f or c."""
    return compute_dtype(dtype).kind


def is_narrow_float(dtype: DType) -> bool:
    return is_narrow(dtype) and kind(dtype) == "f"


def widen(array: Array) -> Array:
    wide = compute_dtype(array.dtype)
    return array if wide == array.dtype else narrow(array, wide)


def narrow(array: Any, dtype: DType) -> Array:
    """Floats round to nearest, ties to even. Integers wrap."""
    values = np.asarray(array)
    if values.size < _MANY or values.dtype == dtype:
        return values.astype(dtype, copy=False)
    return assign(np.empty_like(values, dtype), values)


def assign(out: Array, array: Array) -> Array:
    cast = _CASTS.get((array.dtype, out.dtype)) if array.size >= _MANY else None
    if not (cast and cast(array, out)):
        out[...] = array
    return out


def round_to(array: Any, dtype: DType) -> Array:
    """The nearest values that `dtype` has, still widened."""
    values = np.asarray(array)
    has_loop = (values.dtype, dtype) == (_FLOAT32, BFLOAT16) and values.size >= _MANY
    if has_loop and _ROUNDING(values, out := np.empty_like(values)):
        return out
    return widen(narrow(values, dtype))


def as_bytes(array: Array) -> memoryview:
    """The elements in row-major order, copied only if they are not in that order already."""
    return array.ravel().view(BYTE).data


def from_bytes(data: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(data, dtype).reshape(shape)
