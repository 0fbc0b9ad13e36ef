"""Gather and scatter, in the vocabulary of the StableHLO specification."""

import math
from collections.abc import Sequence

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Shape
from chip_worker.ir.traits import Aliasing, Kind, Traits
from chip_worker.ops import regions
from chip_worker.ops.combiners import COMBINERS
from chip_worker.ops.elementwise import Function


def _starts(
    indices: Array, vector_axis: int, targets: Shape, batching: dict[int, int]
) -> tuple[Shape, dict[int, Array]]:
    """The shape of the batch of windows, and their flat starts along each axis that moves.

    `batching` maps an axis of the operand to the axis of `indices` that it runs along with.
    """
    if vector_axis == indices.ndim:
        indices = indices[..., None]
    vectors = np.moveaxis(dtypes.widen(indices), vector_axis, 0)
    if vectors.dtype == np.uint64:
        vectors = np.minimum(vectors, np.iinfo(np.int64).max)
    batch = vectors.shape[1:]
    starts = {axis: vectors[at].astype(np.int64).ravel() for at, axis in enumerate(targets)}
    for axis, along in batching.items():
        positions: Array = np.indices(batch, sparse=True)[along - (along > vector_axis)]
        starts[axis] = np.broadcast_to(positions, batch).ravel()
    return batch, starts


def _gather(op: Op) -> Function:
    sizes, window_axes = op["slice_sizes"], op["offset_dims"]
    batching = dict(
        zip(op["operand_batching_dims"], op["start_indices_batching_dims"], strict=True)
    )
    window = tuple(op.result.shape[axis] for axis in window_axes)

    def gather(x: Array, indices: Array) -> Array:
        if op.result.size == 0:
            return np.empty(op.result.shape, x.dtype)
        batch, starts = _starts(indices, op["index_vector_dim"], op["start_index_map"], batching)
        # NumPy's stride tricks pass the type on by name, and some narrow types have none there.
        words = x.view(f"u{x.itemsize}") if dtypes.is_narrow(x.dtype) else x
        windows = np.lib.stride_tricks.sliding_window_view(words, sizes)
        corner = tuple(
            np.clip(starts[axis], 0, x.shape[axis] - sizes[axis]) if axis in starts else 0
            for axis in range(x.ndim)
        )
        picked = np.broadcast_to(windows[corner], (math.prod(batch), *sizes))
        arranged = picked.reshape(batch + window).view(x.dtype)
        return np.moveaxis(arranged, range(len(batch), arranged.ndim), window_axes)

    return gather


def _window_sizes(op: Op) -> list[int]:
    """Of a scatter's window, along every axis of its operand."""
    sides = (op.operands[-1].shape[axis] for axis in op["update_window_dims"])
    single = {*op["inserted_window_dims"], *op["input_batching_dims"]}
    return [1 if axis in single else next(sides) for axis in range(len(op.operands[0].shape))]


def _scatter_targets(op: Op, indices: Array) -> tuple[Array, Array]:
    """Which windows lie wholly inside the operand, and the flat positions of their elements."""
    shape = op.operands[0].shape
    batching = dict(
        zip(op["input_batching_dims"], op["scatter_indices_batching_dims"], strict=True)
    )
    batch, starts = _starts(
        indices, op["index_vector_dim"], op["scattered_dims_to_operand_dims"], batching
    )
    inside = np.ones(math.prod(batch), bool)
    corners = np.zeros(math.prod(batch), np.int64)
    offsets = np.zeros((), np.int64)
    for axis, size in enumerate(_window_sizes(op)):
        stride = math.prod(shape[axis + 1 :])
        offsets = offsets[..., None] + np.arange(size) * stride
        if axis in starts:
            inside &= (starts[axis] >= 0) & (starts[axis] <= shape[axis] - size)
            corners += starts[axis] * stride
    return inside, (corners[inside, None] + offsets.ravel()).ravel()


def scatter_flat(
    op: Op, region: int, totals: Sequence[Array], positions: Array, updates: Sequence[Array]
) -> None:
    """Combines `updates` into the flat, widened `totals`, in order where positions repeat."""
    if "combiner" in op.attributes:
        COMBINERS[op["combiner"]].at(totals[0], positions, updates[0])
        return
    combine = regions.combiner(op, region)
    # The first update to every position goes in one round, the second in the next, and so on.
    order = np.argsort(positions, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(positions[order], positions[order])
    by_turn = order[np.argsort(turns, kind="stable")]
    for now in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        at = positions[now]
        combined = combine(*[total[at] for total in totals], *[update[now] for update in updates])
        for total, values in zip(totals, combined, strict=True):
            total[at] = values


def _sets_one_window(op: Op) -> bool:
    """As `x.at[:, step].set(y)` does, which is how most programs update a cache."""
    if len(op.results) > 1 or not op.regions or op["input_batching_dims"]:
        return False
    is_single = op.operands[-1].size == math.prod(_window_sizes(op)) > 0
    return is_single and op.body.results == op.body.parameters[1:]


def _set_window(op: Op) -> Function:
    sizes, axes = _window_sizes(op), op["scattered_dims_to_operand_dims"]

    def set_window(x: Array, indices: Array, update: Array) -> Array:
        window = [slice(size) for size in sizes]
        for axis, start in zip(axes, indices.ravel().tolist(), strict=True):
            if not 0 <= start <= x.shape[axis] - sizes[axis]:
                return x
            window[axis] = slice(start, start + sizes[axis])
        result = x.copy()
        result[tuple(window)] = update.reshape(sizes)
        return result

    return set_window


def _scatter(op: Op) -> Function:
    if _sets_one_window(op):
        return _set_window(op)
    count = len(op.results)
    window_axes = op["update_window_dims"]

    def scatter(*operands: Array) -> list[Array]:
        inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
        if updates[0].size == 0:
            return list(inputs)
        inside, positions = _scatter_targets(op, indices)
        trailing = range(-len(window_axes), 0)
        rows = [np.moveaxis(x, window_axes, trailing).reshape(len(inside), -1) for x in updates]
        totals = [x.astype(dtypes.compute_dtype(x.dtype), order="C").reshape(-1) for x in inputs]
        scatter_flat(op, 0, totals, positions, [dtypes.widen(x[inside]).ravel() for x in rows])
        return [
            dtypes.narrow(total, result.dtype).reshape(result.shape)
            for total, result in zip(totals, op.results, strict=True)
        ]

    return scatter


OPS = {
    "gather": Traits(_gather, Kind.ARRAY),
    "scatter": Traits(_scatter, Kind.ARRAY, Aliasing.UPDATES),
}
