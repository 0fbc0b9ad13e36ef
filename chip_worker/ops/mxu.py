"""The matrix unit: matmuls and convolutions as whole-array BLAS calls in a TPU's arithmetic.

The MXU multiplies bf16 and accumulates in f32. A product of two bf16 numbers is exact in f32, so
rounding the inputs and calling f32 BLAS does the same, up to the order of the additions.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Shape, Value
from chip_worker.ir.traits import Kind, Traits, Unit
from chip_worker.ops import arithmetic, elementwise
from chip_worker.ops.combiners import COMBINERS
from chip_worker.ops.reductions import Windows

_Product = Callable[[Array, Array], Array]

# A convolution copies its input once for each element of the window, this much at a time.
_PATCH_BYTES = 4 << 20

# BLAS fuses each multiply with its add on some processors, which moves the last bits. A product so
# small that BLAS gains nothing is summed in order instead, as StableHLO's interpreter does it.
_FEW_PRODUCTS = 4096
_SHORT_SUM = 8

# BLAS adds up a product with a vector, or with a few, in one sequence however long, which drifts.
_FEW_VECTORS = 8
_PIECE_DEPTH = 256


def _splitter(dtype: dtypes.DType, precision: str) -> Callable[[Array], list[Array]]:
    """It gives what the MXU is fed for an operand, largest first: one bf16 array, two, or it."""
    if dtype == np.complex64 and precision != "HIGHEST":
        split = _splitter(np.dtype(np.float32), precision)
        return lambda x: [
            real + np.complex64(1j) * imaginary
            for real, imaginary in zip(split(x.real), split(x.imag), strict=True)
        ]
    if precision == "HIGHEST" or dtype not in (np.float32, np.float16):
        return lambda x: [dtypes.widen(x)]
    if precision == "DEFAULT":
        return lambda x: [arithmetic.round_to_bfloat16(dtypes.widen(x))]
    return _high_and_low


def _high_and_low(x: Array) -> list[Array]:
    wide = dtypes.widen(x)
    high = arithmetic.round_to_bfloat16(wide)
    return [high, dtypes.round_to(np.where(np.isfinite(high), wide - high, 0), dtypes.BFLOAT16)]


def _in_passes(op: Op, precisions: tuple[str, str], multiply: _Product) -> _Product:
    """`op` as a sum of products of its operands' terms: one, or three at `HIGH`."""
    types = [value.dtype for value in op.operands]
    split_left, split_right = map(_splitter, types, precisions)
    accumulator, result = _accumulator(op), op.result.dtype
    must_convert = any(dtypes.compute_dtype(dtype) != accumulator for dtype in types)
    is_integer = dtypes.kind(result) in "iu"

    def in_passes(lhs: Array, rhs: Array) -> Array:
        lefts, rights = split_left(lhs), split_right(rhs)
        if must_convert:
            lefts = [elementwise.convert(x, accumulator) for x in lefts]
            rights = [elementwise.convert(x, accumulator) for x in rights]
        total = multiply(lefts[0], rights[0])
        if len(lefts) + len(rights) > 2:
            rest = [multiply(lefts[0], x) for x in rights[1:]]
            rest += [multiply(x, rights[0]) for x in lefts[1:]]
            # An infinite input times a zero remainder is NaN, and must not spoil the main product.
            total = np.where(np.isfinite(total), total + sum(rest), total)
        if is_integer:
            total = total.astype(np.int64, copy=False)  # So that a narrower result wraps.
        return dtypes.narrow(total, result)

    return in_passes


def _accumulator(op: Op) -> dtypes.DType:
    types = [value.dtype for value in (*op.operands, op.result)]
    if all(dtypes.kind(dtype) in "biu" for dtype in types):
        # BLAS has no integers, but f64 holds sums of 8-bit products exactly.
        is_small = all(dtype.itemsize == 1 for dtype in types[:2])
        return np.dtype(np.float64 if is_small else np.int64)
    inexact = [dtypes.compute_dtype(dtype) for dtype in types if dtypes.kind(dtype) in "fc"]
    return np.result_type(*inexact)


def _precisions(op: Op) -> tuple[str, str]:
    left, right = op.get("precision_config") or ("DEFAULT", "DEFAULT")
    return left, right


def _for_blas(x: Array) -> Array:
    """BLAS reads rows or columns that are contiguous. NumPy's own loop is far slower."""
    if x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0:
        return x
    return np.ascontiguousarray(x)


def _matmul(left: Array, right: Array) -> Any:
    depth = left.shape[-1]
    if depth >= 2 * _PIECE_DEPTH and 0 < min(left.shape[-2], right.shape[-1]) <= _FEW_VECTORS:
        return _matmul_in_pieces(_for_blas(left), _for_blas(right))
    if not 0 < left.size * right.shape[-1] <= _FEW_PRODUCTS or depth > _SHORT_SUM:
        return np.matmul(_for_blas(left), _for_blas(right))
    terms = (_multiply(left[..., at, None], right[..., at, None, :]) for at in range(depth))
    return functools.reduce(np.add, terms)


def _matmul_in_pieces(left: Array, right: Array) -> Any:
    pieces, spare = divmod(left.shape[-1], _PIECE_DEPTH)
    lefts = left[..., spare:].reshape(*left.shape[:-1], pieces, _PIECE_DEPTH).swapaxes(-2, -3)
    rights = right[..., spare:, :].reshape(*right.shape[:-2], pieces, _PIECE_DEPTH, right.shape[-1])
    products = np.matmul(lefts, rights)
    total = COMBINERS["add"].reduce(products, (products.ndim - 3,)).squeeze(-3)
    return total + np.matmul(left[..., :spare], right[..., :spare, :]) if spare else total


def _multiply(x: Array, y: Array) -> Any:
    if x.dtype.kind != "c":
        return x * y
    return elementwise.complex_of(
        x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real
    )


def dot_axes(op: Op, side: str) -> tuple[Shape, Shape, Shape]:
    """The batch, free and contracted axes of the operand `lhs` or `rhs`."""
    batch, contracted = op[f"{side}_batching_dimensions"], op[f"{side}_contracting_dimensions"]
    rank = len(op.operands[side == "rhs"].shape)
    return batch, tuple(axis for axis in range(rank) if axis not in batch + contracted), contracted


def dot_sizes(op: Op) -> tuple[int, int, int, int]:
    """A dot as `batch` products of [M, K] and [K, N]: batch, M, K and N."""
    lhs, rhs = op.operands
    batch, rows, depth = (math.prod(lhs.shape[a] for a in axes) for axes in dot_axes(op, "lhs"))
    return batch, rows, depth, math.prod(rhs.shape[axis] for axis in dot_axes(op, "rhs")[1])


def dot_general(op: Op, *, on_mxu: bool = False) -> elementwise.Function:
    left_batch, left_free, left_contracted = dot_axes(op, "lhs")
    right_batch, right_free, right_contracted = dot_axes(op, "rhs")
    left_order = left_batch + left_free + left_contracted
    right_order = right_batch + right_contracted + right_free
    _, rows, depth, columns = dot_sizes(op)
    batch = op.result.shape[: len(left_batch)]
    # A product with a vector runs on the vector unit, in full f32 (jax-ml/jax issue 16349).
    precisions = ("HIGHEST", "HIGHEST") if 1 in (rows, columns) and not on_mxu else _precisions(op)
    left_shape, right_shape = (*batch, rows, depth), (*batch, depth, columns)
    shape = op.result.shape

    def multiply(lhs: Array, rhs: Array) -> Any:
        left = lhs.transpose(left_order).reshape(left_shape)
        return _matmul(left, rhs.transpose(right_order).reshape(right_shape)).reshape(shape)

    return _in_passes(op, precisions, multiply)


def ragged_group(op: Op, length: int) -> Op:
    """The plain dot that a `ragged_dot` makes for a group of `length` rows or columns."""
    (axis,), group_axes = op["lhs_ragged_dimensions"], op["rhs_group_dimensions"]
    lhs, rhs = (list(value.shape) for value in op.operands[:2])
    lhs[axis] = length
    for kind in ("batching", "contracting"):
        if axis in op[f"lhs_{kind}_dimensions"]:
            rhs[op[f"rhs_{kind}_dimensions"][op[f"lhs_{kind}_dimensions"].index(axis)]] = length
    for group_axis in group_axes:
        rhs[group_axis] = 1
    operands = Value(op.operands[0].dtype, tuple(lhs)), Value(op.operands[1].dtype, tuple(rhs))
    dot = Op("dot_general", operands, op.results, op.attributes)
    (batch, rows, _), (_, columns, _) = dot_axes(dot, "lhs"), dot_axes(dot, "rhs")
    shape = [lhs[at] for at in batch + rows] + [rhs[at] for at in columns if at not in group_axes]
    return dataclasses.replace(dot, results=(Value(op.result.dtype, tuple(shape)),))


def _ragged_dot(op: Op) -> elementwise.Function:
    """Groups cut the left side's rows, with a matrix for each, or else the contracted axis."""
    (axis,), group_axes = op["lhs_ragged_dimensions"], op["rhs_group_dimensions"]
    batch, rows, contracted = dot_axes(op, "lhs")
    if axis in batch:
        whole = dot_general(ragged_group(op, op.operands[0].shape[axis]))
        return lambda lhs, rhs, sizes: whole(lhs, rhs)
    # Sizes may differ along the batch, and along the axes of the same kind before the ragged one.
    alike = rows if axis in rows else contracted
    outer = batch + alike[: alike.index(axis)]

    def ragged_dot(lhs: Array, rhs: Array, sizes: Array) -> Array:
        result = np.zeros(op.result.shape, dtypes.compute_dtype(op.result.dtype))
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0), -1), lhs.shape[axis])
        starts = np.concatenate([np.zeros_like(ends[..., :1]), ends[..., :-1]], -1)
        for group in range(sizes.shape[-1] if lhs.size else 0):
            start, end = starts[..., group, None], ends[..., group, None]
            span = np.arange(start.min(), end.max())
            left = lhs.take(span, axis)
            if sizes.ndim > 1:
                left_out = (span < start) | (span >= end)
                np.moveaxis(left, (*outer, axis), range(len(outer) + 1))[left_out] = 0
            dot = dot_general(ragged_group(op, len(span)), on_mxu=True)
            if axis in rows:
                target: Any = (*[slice(None)] * len(outer), span)
                result[target] += dot(left, rhs.take([group], group_axes[0]))
            else:
                along = op["rhs_contracting_dimensions"][contracted.index(axis)]
                result[group] = dot(left, rhs.take(span, along))
        return dtypes.narrow(result, op.result.dtype)

    return ragged_dot


def _convolution(op: Op) -> elementwise.Function:
    input_order, output_order = (
        (op[f"{x}_batch_dimension"], op[f"{x}_feature_dimension"], *op[f"{x}_spatial_dimensions"])
        for x in ("input", "output")
    )
    kernel_order = (
        *op["kernel_spatial_dimensions"],
        op["kernel_input_feature_dimension"],
        op["kernel_output_feature_dimension"],
    )
    *sizes, features, outputs = (op.operands[1].shape[axis] for axis in kernel_order)
    batch, _, *positions = (op.result.shape[axis] for axis in output_order)
    windows = Windows.of(op, tuple(sizes), "lhs_dilation", "rhs_dilation").over_all(features)
    reversed_axes = tuple(axis for axis, flag in enumerate(op.get("window_reversal", ())) if flag)
    groups = op["feature_group_count"] * op["batch_group_count"]
    depth = features * math.prod(sizes)

    def convolve(x: Array, kernel: Array) -> Array:
        x = x.transpose(input_order)
        if op["batch_group_count"] > 1:
            x = x.reshape(groups, batch, features, *x.shape[2:])
        else:
            x = x.reshape(batch, groups, features, *x.shape[2:]).swapaxes(0, 1)
        # With the features last, a patch is copied in long runs.
        x = np.ascontiguousarray(np.moveaxis(x, 2, -1))
        patches = windows.view(x, np.zeros((), x.dtype), (*positions, 1))
        kernel = np.flip(kernel.transpose(kernel_order), reversed_axes)
        weights = kernel.reshape(depth, groups, outputs // groups).swapaxes(0, 1)
        step = max(1, _PATCH_BYTES * batch // patches.nbytes)
        products = [  # A patch is by group, batch, position, window and feature.
            _matmul(patches[:, at : at + step].reshape(groups, -1, depth), weights)
            for at in range(0, batch, step)
        ]
        joined = np.concatenate(products, 1) if len(products) > 1 else products[0]
        merged = joined.swapaxes(0, 1).reshape(batch, *positions, outputs)
        return np.moveaxis(merged, -1, 1).transpose(np.argsort(output_order))

    if op.result.size == 0 or depth == 0:
        return lambda lhs, rhs: np.zeros(op.result.shape, op.result.dtype)
    return _in_passes(op, _precisions(op), convolve)


OPS = {
    "convolution": Traits(_convolution, Kind.MATMUL, unit=Unit.MXU),
    "dot_general": Traits(dot_general, Kind.MATMUL, unit=Unit.MXU),
    "ragged_dot": Traits(_ragged_dot, Kind.MATMUL, unit=Unit.MXU),
}
