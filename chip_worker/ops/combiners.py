"""The reducers that NumPy has a ufunc for, mended where the ufunc's results are not XLA's.

Methods take widened arrays. The importer replaces a region that is just one of these with the
attribute `combiner`.
"""

import math
from typing import Any

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Shape
from chip_worker.native import Instruction, Loop, Recipe

# The error of a sum in sequence grows with its length. XLA's CPU backend stops at this many too.
MOST_IN_SEQUENCE = 32

# NumPy adds pairwise along the axis that is densest in memory, but only a buffer at a time.
_MOST_PAIRWISE = 8192


class Combiner:
    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, x: Array, y: Array, **options: Any) -> Any:
        """`options` are a ufunc's."""
        return self._ufunc(x, y, **options)

    def reduce(self, x: Array, axes: Shape) -> Any:
        """The axes are kept, with length 1."""
        return self._ufunc.reduce(x, axes, x.dtype, keepdims=True)

    def accumulate(self, x: Array, axis: int) -> Array:
        return self._ufunc.accumulate(x, axis, x.dtype)

    def at(self, totals: Array, positions: Array, updates: Array) -> None:
        self._ufunc.at(totals, positions, updates)

    def accumulator(self, dtype: dtypes.DType, count: int) -> dtypes.DType:
        """The type in which to combine `count` elements of `dtype` in sequence."""
        return dtype


class _Sum(Combiner):
    """In sequence, an f32 sum is off by 1% at a million elements, and ones stall at 2**24."""

    def reduce(self, x: Array, axes: Shape) -> Any:
        if x.dtype.kind not in "fc":
            return super().reduce(x, axes)
        is_along_rows = axes == (x.ndim - 1,) and x.flags.c_contiguous
        most = _MOST_PAIRWISE if is_along_rows else MOST_IN_SEQUENCE
        if math.prod([x.shape[axis] for axis in axes]) <= most:
            return _plain_sum(x, axes)
        for axis in sorted(axes, key=lambda axis: -abs(x.strides[axis])):
            while x.shape[axis] > (_MOST_PAIRWISE if _is_densest(x, axis) else MOST_IN_SEQUENCE):
                x = _shortened(x, axis)
            x = _plain_sum(x, (axis,))
        return x

    def accumulate(self, x: Array, axis: int) -> Array:
        wide = self.accumulator(x.dtype, x.shape[axis])
        return self._ufunc.accumulate(x, axis, wide).astype(x.dtype, copy=False)

    def accumulator(self, dtype: dtypes.DType, count: int) -> dtypes.DType:
        would_drift = dtype.kind in "fc" and count > MOST_IN_SEQUENCE
        return np.promote_types(dtype, np.float64) if would_drift else dtype


def _plain_sum(x: Array, axes: Shape) -> Any:
    # NumPy would start from +0, which turns a sum of negative zeros positive.
    return np.add.reduce(x, axes, keepdims=True, initial=-x.dtype.type(0))


def _is_densest(x: Array, axis: int) -> bool:
    others = (abs(x.strides[at]) for at in range(x.ndim) if at != axis and x.shape[at] > 1)
    return 0 < abs(x.strides[axis]) < min(others, default=math.inf)


def _shortened(x: Array, axis: int) -> Any:
    """Cuts the axis into `MOST_IN_SEQUENCE` parts, and adds those to each other."""
    length, spare = divmod(x.shape[axis], MOST_IN_SEQUENCE)
    before = (slice(None),) * axis
    rest, parts = x[(*before, slice(spare))], x[(*before, slice(spare, None))]
    parts = parts.reshape(*x.shape[:axis], MOST_IN_SEQUENCE, length, *x.shape[axis + 1 :])
    total = _plain_sum(parts, (axis,)).squeeze(axis)
    return np.concatenate([_plain_sum(rest, (axis,)), total], axis) if spare else total


class _Extremum(Combiner):
    """Orders -0 below +0, where NumPy returns either.

    A maximum is negative if all its operands are, and a minimum if any is. So `signs`, a bitwise
    ufunc, finds the sign from their bits. It runs only where zeros may have tied.
    """

    def __init__(self, ufunc: np.ufunc, signs: np.ufunc) -> None:
        super().__init__(ufunc)
        self._signs = signs
        self._loop = Loop(Recipe(2, (Instruction(ufunc.__name__, (0, 1), "f"),), (2,)))

    def __call__(self, x: Array, y: Array, **options: Any) -> Any:
        is_plain = not options and x.dtype == y.dtype == np.float32 and x.ndim and y.ndim
        if is_plain and x.shape == y.shape:
            # Either way it must lie alike, since that decides the order of a later sum.
            options = {"out": np.empty(x.shape, x.dtype)}
            if self._loop(x, y, options["out"]):
                return options["out"]
        if dtypes.kind(x.dtype) != "f" or not (ties := x == y).any():
            return self._ufunc(x, y, **options)
        # Equal numbers differ in their sign at most. This comes first because `out` may be `x`.
        tied = self._signs(_bits(x), _bits(y))
        result = np.asarray(self._ufunc(x, y, **options))
        bits = _bits(result)
        # Only the sign is taken, since subnormals tie with zeros. A masked copy would branch on
        # each element, which is far slower.
        bits ^= (bits ^ tied) & (ties * bits.dtype.type(1 << (8 * bits.itemsize - 1)))
        return result

    def reduce(self, x: Array, axes: Shape) -> Any:
        result = np.asarray(super().reduce(x, axes))
        if _has_zeros(result):
            _sign_zeros(result, self._signs.reduce(_bits(x), axes, keepdims=True))
        return result

    def accumulate(self, x: Array, axis: int) -> Array:
        result = super().accumulate(x, axis)
        if _has_zeros(result):
            _sign_zeros(result, self._signs.accumulate(_bits(x), axis))
        return result

    def at(self, totals: Array, positions: Array, updates: Array) -> None:
        if not _has_zeros(updates):
            super().at(totals, positions, updates)
            return
        signs = _bits(totals).copy()
        self._signs.at(signs, positions, _bits(updates))
        super().at(totals, positions, updates)
        _sign_zeros(totals, signs)


def _bits(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def _has_zeros(x: Array) -> bool:
    return x.dtype.kind == "f" and bool((x == 0).any())


def _sign_zeros(x: Array, signs: Any) -> None:
    np.copysign(x, np.asarray(signs).view(x.dtype), out=x, where=x == 0)


COMBINERS: dict[str, Combiner] = {
    "add": _Sum(np.add),
    "multiply": Combiner(np.multiply),
    "maximum": _Extremum(np.maximum, np.bitwise_and),
    "minimum": _Extremum(np.minimum, np.bitwise_or),
    "and": Combiner(np.bitwise_and),
    "or": Combiner(np.bitwise_or),
    "xor": Combiner(np.bitwise_xor),
}
