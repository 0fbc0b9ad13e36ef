"""The matrix unit: matmuls and convolutions as whole-array BLAS calls in a TPU's arithmetic.

The MXU multiplies bf16 and accumulates in f32. A product of two bf16 numbers is exact in f32, so
rounding the inputs and calling f32 BLAS does the same, up to the order of the additions.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Shape, Value
from chip_worker.ir.traits import Kind, Traits, Unit
from chip_worker.ops import arithmetic, elementwise
from chip_worker.ops.combiners import COMBINERS
from chip_worker.ops.reductions import Windows

# A convolution copies its input once for each element of the window, this much at a time.
_PATCH_BYTES = 4 << 20

# BLAS fuses each multiply with its add on some processors, which moves the last bits. A product so
# small that BLAS gains nothing is summed in order instead, as StableHLO's interpreter does it.
_FEW_PRODUCTS = 4096
_SHORT_SUM = 8

# BLAS adds up a product with a vector, or with a few, in one sequence however long, which drifts.
_FEW_VECTORS = 8
_PIECE_DEPTH = 256


def _terms(x: Array, precision: str) -> list[Array]:
    """What the MXU is fed for `x`, largest first: one bf16 array, two, or `x` itself."""
    if x.dtype == np.complex64 and precision != "HIGHEST":
        parts = zip(_terms(x.real, precision), _terms(x.imag, precision), strict=True)
        return [real + np.complex64(1j) * imaginary for real, imaginary in parts]
    wide = dtypes.widen(x)
    if precision == "HIGHEST" or x.dtype not in (np.float32, np.float16):
        return [wide]
    high = arithmetic.round_to_bfloat16(wide)
    if precision == "DEFAULT":
        return [high]
    return [high, dtypes.round_to(np.where(np.isfinite(high), wide - high, 0), dtypes.BFLOAT16)]


def _passes(
    lhs: Array, rhs: Array, precisions: tuple[str, str], accumulator: dtypes.DType
) -> list[list[Array]]:
    """The pairs of arrays whose products add up to the result: one, or three at `HIGH`."""
    lefts, rights = _terms(lhs, precisions[0]), _terms(rhs, precisions[1])
    pairs = [[lefts[0], right] for right in rights] + [[left, rights[0]] for left in lefts[1:]]
    if lefts[0].dtype == rights[0].dtype == accumulator:
        return pairs
    return [[elementwise.convert(x, accumulator) for x in pair] for pair in pairs]


def _accumulator(op: Op) -> dtypes.DType:
    types = [value.dtype for value in (*op.operands, op.result)]
    if all(dtypes.kind(dtype) in "biu" for dtype in types):
        # BLAS has no integers, but f64 holds sums of 8-bit products exactly.
        is_small = all(dtype.itemsize == 1 for dtype in types[:2])
        return np.dtype(np.float64 if is_small else np.int64)
    inexact = [dtypes.compute_dtype(dtype) for dtype in types if dtypes.kind(dtype) in "fc"]
    return np.result_type(*inexact)


def _total(products: list[Array], op: Op) -> Array:
    total = products[0]
    if len(products) > 1:
        # An infinite input times a zero remainder is NaN, which must not spoil the main product.
        total = np.where(np.isfinite(total), total + sum(products[1:]), total)
    if dtypes.kind(op.result.dtype) in "iu":
        total = total.astype(np.int64, copy=False)  # So that a narrower result wraps.
    return dtypes.narrow(total, op.result.dtype)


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
    accumulator = _accumulator(op)

    def multiply(lhs: Array, rhs: Array) -> Array:
        products = [
            _matmul(
                left.transpose(left_order).reshape(*batch, rows, depth),
                right.transpose(right_order).reshape(*batch, depth, columns),
            )
            for left, right in _passes(lhs, rhs, precisions, accumulator)
        ]
        return _total(products, op).reshape(op.result.shape)

    return multiply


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
    input_order, kernel_order, output_order = (
        (op[first], op[second], *op[spatial])
        for first, second, spatial in [
            ("input_batch_dimension", "input_feature_dimension", "input_spatial_dimensions"),
            (
                "kernel_output_feature_dimension",
                "kernel_input_feature_dimension",
                "kernel_spatial_dimensions",
            ),
            ("output_batch_dimension", "output_feature_dimension", "output_spatial_dimensions"),
        ]
    )
    outputs, features, *sizes = (op.operands[1].shape[axis] for axis in kernel_order)
    batch, _, *positions = (op.result.shape[axis] for axis in output_order)
    windows = Windows.of(op, tuple(sizes), "lhs_dilation", "rhs_dilation").over_all(features)
    reversed_axes = [2 + axis for axis, flag in enumerate(op.get("window_reversal", ())) if flag]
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
        kernel = np.moveaxis(np.flip(kernel.transpose(kernel_order), tuple(reversed_axes)), 1, -1)
        weights = kernel.reshape(groups, outputs // groups, depth).swapaxes(1, 2)
        step = max(1, _PATCH_BYTES * batch // patches.nbytes)
        products = [  # A patch is by group, batch, position, window and feature.
            _matmul(patches[:, at : at + step].reshape(groups, -1, depth), weights)
            for at in range(0, batch, step)
        ]
        joined = np.concatenate(products, 1) if len(products) > 1 else products[0]
        merged = joined.swapaxes(0, 1).reshape(batch, *positions, outputs)
        return np.moveaxis(merged, -1, 1).transpose(np.argsort(output_order))

    def convolution(lhs: Array, rhs: Array) -> Array:
        if op.result.size == 0 or depth == 0:
            return np.zeros(op.result.shape, op.result.dtype)
        pairs = _passes(lhs, rhs, _precisions(op), _accumulator(op))
        return _total([convolve(*pair) for pair in pairs], op)

    return convolution


OPS = {
    "convolution": Traits(_convolution, Kind.MATMUL, unit=Unit.MXU),
    "dot_general": Traits(dot_general, Kind.MATMUL, unit=Unit.MXU),
    "ragged_dot": Traits(_ragged_dot, Kind.MATMUL, unit=Unit.MXU),
}
