"""A TPU packs narrow elements into 32-bit words from neighbouring rows, and not columns.

So an array that is viewed as another type has a last axis of `parts` here: the narrow elements that
make up one of its own, with the lowest bits first.
"""

import ml_dtypes
import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array, DType

_BELOW_A_BYTE = {2: np.dtype(ml_dtypes.uint2), 4: np.dtype(ml_dtypes.uint4)}


def unsigned(bits: int) -> DType:
    return _BELOW_A_BYTE.get(bits) or np.dtype(f"u{bits // 8}")


def join(parts: Array, dtype: DType) -> Array:
    if parts.shape[-1] == 1:
        return parts[..., 0].view(dtype)
    bits, word = dtypes.bits(parts.dtype), np.dtype(f"u{dtype.itemsize}")
    pieces = parts.view(unsigned(bits)).astype(word)
    pieces <<= np.arange(parts.shape[-1], dtype=word) * word.type(bits)
    joined: Array = np.bitwise_or.reduce(pieces, -1)
    return joined.view(dtype)


def split(x: Array, part: DType) -> Array:
    bits = dtypes.bits(part)
    count = dtypes.bits(x.dtype) // bits
    if count == 1:
        return x.view(part)[..., None]
    words = x.view(f"u{x.itemsize}")[..., None]
    pieces: Array = (words >> np.arange(0, count * bits, bits, dtype=words.dtype)) & (2**bits - 1)
    return pieces.astype(unsigned(bits)).view(part)


def regroup(parts: Array, count: int, *, copy: bool | None = None) -> Array:
    """The same narrow rows, `count` to an element."""
    *leading, rows, columns, before = parts.shape
    shape = (*leading, rows * before // count, count, columns)
    return parts.swapaxes(-1, -2).reshape(shape, copy=copy).swapaxes(-1, -2)


def bitcast(x: Array, dtype: DType) -> Array:
    part = min(x.dtype, dtype, key=dtypes.bits)
    parts = regroup(split(x, part), dtypes.bits(dtype) // dtypes.bits(part))
    return join(parts, dtype)
