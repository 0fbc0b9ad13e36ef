"""Ops that move elements without computing on them."""

import operator
from collections.abc import Sequence

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Shape
from chip_worker.ir.traits import Aliasing, Kind, Traits, Unit
from chip_worker.ops.elementwise import Function


def _broadcast_in_dim(op: Op) -> Function:
    dimensions, shape = op["broadcast_dimensions"], op.result.shape
    order = tuple(np.argsort(dimensions).tolist())
    index = (*(slice(None) if axis in dimensions else None for axis in range(len(shape))), ...)
    if op.operands[0].size == op.result.size != 0:
        return lambda x: x.transpose(order)[index]
    return lambda x: _repeated(x.transpose(order)[index], shape)


def _repeated(x: Array, shape: Shape) -> Array:
    """As `np.broadcast_to`, which takes as long as several small ops."""
    if not (x.flags.c_contiguous and x.size):
        return np.broadcast_to(x, shape)
    strides = [0 if side == 1 else step for side, step in zip(x.shape, x.strides, strict=True)]
    view = np.ndarray(shape, x.dtype, x, 0, strides)
    view.flags.writeable = False
    return view


def _iota(op: Op) -> Function:
    axis, shape = op["iota_dimension"], op.result.shape
    upright = (-1,) + (1,) * (len(shape) - axis - 1)
    return lambda: np.broadcast_to(
        np.arange(shape[axis]).astype(op.result.dtype).reshape(upright), shape
    )


def _constant(op: Op) -> Function:
    return lambda: op["value"]


def _reshape(op: Op) -> Function:
    return operator.methodcaller("reshape", op.result.shape)


def _transpose(op: Op) -> Function:
    return operator.methodcaller("transpose", op["permutation"])


def _concatenate(op: Op) -> Function:
    return lambda *pieces: np.concatenate(pieces, op["dimension"])


def _slice(op: Op) -> Function:
    index = (*map(slice, op["start_indices"], op["limit_indices"], op["strides"]), ...)
    return lambda x: x[index]


def _reverse(op: Op) -> Function:
    axes = range(len(op.result.shape))
    index = (*(slice(None, None, -1 if axis in op["dimensions"] else 1) for axis in axes), ...)
    return lambda x: x[index]


def _window(starts: Sequence[Array], sizes: Shape, shape: Shape) -> tuple[slice, ...]:
    """A dynamic window, pushed back inside the array where it would stick out."""
    spans = []
    for start, size, side in zip(starts, sizes, shape, strict=True):
        begin = min(max(int(start), 0), side - size)
        spans.append(slice(begin, begin + size))
    return tuple(spans)


def _dynamic_slice(op: Op) -> Function:
    sizes = op.result.shape
    return lambda x, *starts: x[(*_window(starts, sizes, x.shape), ...)]


def _dynamic_update_slice(op: Op) -> Function:
    in_place = op.get("in_place")

    def update(x: Array, piece: Array, *starts: Array) -> Array:
        result = x if in_place else x.copy()
        result[_window(starts, piece.shape, x.shape)] = piece
        return result

    return update


def _reinterpret(op: Op) -> Function:
    """A bitcast that the vector unit's widened types cannot express."""
    source, target = op.operands[0].dtype, op.result.dtype
    source_bits, target_bits = dtypes.bits(source), dtypes.bits(target)

    def reinterpret(x: Array) -> Array:
        if source_bits == target_bits:
            return x.view(target)
        data = np.frombuffer(dtypes.as_bytes(x), np.uint8)
        if min(source_bits, target_bits) < 8:
            # NumPy gives each of these a byte, where the hardware packs them.
            stream = np.unpackbits(data[:, None], 1, min(source_bits, 8), "little")
            data = np.packbits(stream.reshape(-1, min(target_bits, 8)), 1, "little")
        return dtypes.from_bytes(data, target, op.result.shape)

    return reinterpret


def pad(x: Array, fill: Array, low: Shape, high: Shape, interior: Shape) -> Array:
    """StableHLO's `pad`: negative edge padding removes elements."""
    if not (any(low) or any(high) or any(interior)):
        return x
    shape, targets, sources = [], [], []
    for side, before, after, between in zip(x.shape, low, high, interior, strict=True):
        step = between + 1
        length = before + after + side + max(side - 1, 0) * between
        first = max(0, -(before // step))
        count = max(0, min(side, (length - 1 - before) // step + 1) - first)
        start = before + first * step
        shape.append(length)
        sources.append(slice(first, first + count))
        targets.append(slice(start, start + count * step, step))
    result = np.full(shape, fill, x.dtype)
    result[tuple(targets)] = x[tuple(sources)]
    return result


def _pad(op: Op) -> Function:
    amounts = op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"]
    return lambda x, fill: pad(x, fill, *amounts)


OPS = {
    "broadcast_in_dim": Traits(_broadcast_in_dim, Kind.VIEW, Aliasing.VIEWS),
    "concatenate": Traits(_concatenate, Kind.MOVE),
    "constant": Traits(_constant, Kind.CONSTANT, unit=Unit.NONE),
    "copy": Traits(None, Kind.COPY),
    "dynamic_slice": Traits(_dynamic_slice, Kind.VIEW, Aliasing.VIEWS),
    "dynamic_update_slice": Traits(_dynamic_update_slice, Kind.MOVE, Aliasing.UPDATES),
    "iota": Traits(_iota, Kind.VIEW, Aliasing.VIEWS),
    "optimization_barrier": Traits(None, Kind.BARRIER, Aliasing.FORWARDS, unit=Unit.NONE),
    "pad": Traits(_pad, Kind.MOVE),
    "reinterpret": Traits(_reinterpret, Kind.VIEW, Aliasing.VIEWS),
    "reshape": Traits(_reshape, Kind.VIEW, Aliasing.FORWARDS, unit=Unit.NONE),
    "reverse": Traits(_reverse, Kind.VIEW, Aliasing.VIEWS),
    "slice": Traits(_slice, Kind.VIEW, Aliasing.VIEWS),
    "transpose": Traits(_transpose, Kind.VIEW, Aliasing.FORWARDS, unit=Unit.NONE),
    # An array that a script closes over, whose values an estimate does not have.
    "unknown": Traits(None, Kind.CONSTANT, unit=Unit.NONE),
}
