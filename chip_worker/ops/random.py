"""The bits of `rng_bit_generator`, each from its own position, so that any part can be drawn alone.

They are those of XLA's Philox generator (Salmon et al., SC 2011), which JAX's CPU backend uses.
"""

from collections.abc import Callable

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_ROUNDS = 10
_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


def _philox(key: Array, low: Array, high: Array) -> list[Array]:
    """Four words of 32 bits, from a key of 64 and a counter of 128."""
    keys = [key & _LOW, key >> _HALF]
    x = [low & _LOW, low >> _HALF, high & _LOW, high >> _HALF]
    for _ in range(_ROUNDS):
        first, second = x[0] * _MULTIPLIERS[0], x[2] * _MULTIPLIERS[1]
        x = [
            second >> _HALF ^ x[1] ^ keys[0],
            second & _LOW,
            first >> _HALF ^ x[3] ^ keys[1],
            first & _LOW,
        ]
        keys = [(each + step) & _LOW for each, step in zip(keys, _KEY_STEPS, strict=True)]
    return x


def draw(op: Op) -> Callable[..., Array]:
    """Its operands are the state's two halves, and then the position along each axis."""
    dtype = dtypes.compute_dtype(op.result.dtype)
    is_long = dtypes.bits(op.result.dtype) == 64

    def bits(key: Array, counter: Array, *positions: Array) -> Array:
        index = np.zeros((), np.uint64)
        for position, side in zip(positions, op["sides"], strict=True):
            index = index * np.uint64(side) + np.asarray(position).astype(np.uint64)
        block, word = np.divmod(index, np.uint64(2 if is_long else 4))
        low = np.add(counter, block)
        words = _philox(key, low, np.add(key, low < counter, dtype=np.uint64))
        if is_long:
            words = [words[0] | words[1] << _HALF, words[2] | words[3] << _HALF]
        return np.asarray(np.choose(word.astype(np.intp), words)).astype(dtype)

    return bits
