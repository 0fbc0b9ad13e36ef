"""Reductions over axes and windows. Those with a plain `combiner` over axes run in kernels."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Shape
from chip_worker.ir.traits import Kind, Traits
from chip_worker.ops import indexing, movement, regions, trees
from chip_worker.ops.combiners import COMBINERS, MOST_IN_SEQUENCE
from chip_worker.ops.elementwise import Function, select


@dataclasses.dataclass(frozen=True)
class Windows:
    """How windows slide over an array, with one entry for each of its axes."""

    sizes: Shape
    strides: Shape
    low: Shape
    high: Shape
    base_dilations: Shape
    window_dilations: Shape

    @classmethod
    def of(cls, op: Op, sizes: Shape, base_dilations: str, window_dilations: str) -> "Windows":
        ones = (1,) * len(sizes)
        padding = op.get("padding", np.zeros((len(sizes), 2), int)).reshape(-1, 2)
        low, high = (tuple(edge) for edge in padding.T.tolist())
        return cls(
            sizes,
            op.get("window_strides") or ones,
            low,
            high,
            op.get(base_dilations) or ones,
            op.get(window_dilations) or ones,
        )

    def over_all(self, side: int) -> "Windows":
        """With one more axis, all of which each window covers."""
        fields = zip(dataclasses.astuple(self), (side, 1, 0, 0, 1, 1), strict=True)
        return Windows(*((*earlier, last) for earlier, last in fields))

    def padded(self, x: Array, fill: Array) -> Array:
        none = (0,) * (x.ndim - len(self.sizes))
        gaps = tuple(dilation - 1 for dilation in self.base_dilations)
        return movement.pad(x, fill, none + self.low, none + self.high, none + gaps)

    def view(self, x: Array, fill: Array, counts: Shape) -> Array:
        """`x` as [other axes..., `counts` windows..., elements of a window...].

        The windows slide over the last axes of `x`.
        """
        x, others = self.padded(x, fill), x.ndim - len(self.sizes)
        steps = x.strides[others:]
        between = [step * stride for step, stride in zip(steps, self.strides, strict=True)]
        within = [step * gap for step, gap in zip(steps, self.window_dilations, strict=True)]
        return np.lib.stride_tricks.as_strided(
            x,
            (*x.shape[:others], *counts, *self.sizes),
            (*x.strides[:others], *between, *within),
            writeable=False,
        )


def _narrowed(op: Op, arrays: Sequence[Array]) -> list[Array]:
    pairs = zip(arrays, op.results, strict=True)
    return [dtypes.narrow(x, result.dtype).reshape(result.shape) for x, result in pairs]


def _reduce(op: Op) -> Function:
    count, axes, combine = len(op.results), op["dimensions"], regions.combiner(op)
    kept = op.results[0].size
    length = math.prod(op.operands[0].shape[axis] for axis in axes)

    def reduce(*operands: Array) -> list[Array]:
        wide = [dtypes.widen(x) for x in operands]
        rows = [np.moveaxis(x, axes, range(len(axes))).reshape(length, kept) for x in wide[:count]]
        totals = [np.broadcast_to(initial, (kept,)) for initial in wide[count:]]
        # Neighbours pair up, so the reducer sees elements in order, a whole level at a time.
        leftovers = []
        while len(rows[0]):
            if len(rows[0]) % 2:
                leftovers.append([x[-1] for x in rows])
            rows = combine(*[x[:-1:2] for x in rows], *[x[1::2] for x in rows])
        for row in reversed(leftovers):
            totals = combine(*totals, *row)
        return _narrowed(op, totals)

    return reduce


def _each_offset(views: Sequence[Array], sizes: Shape) -> Iterator[list[Array]]:
    for offset in np.ndindex(sizes):
        yield [view[(..., *offset)] for view in views]


def _running_axis(windows: Windows, shape: Shape) -> tuple[int, bool] | None:
    """The axis and direction, if the windows spell a running total. JAX writes cumsum so."""
    ones, zeros = (1,) * len(shape), (0,) * len(shape)
    for axis, side in enumerate(shape):
        sizes = (*ones[:axis], side, *ones[axis + 1 :])
        edge = tuple(size - 1 for size in sizes)
        for is_reversed, (low, high) in enumerate([(edge, zeros), (zeros, edge)]):
            if windows == Windows(sizes, ones, low, high, ones, ones):
                return axis, bool(is_reversed)
    return None


def _running_totals(op: Op, axis: int, is_reversed: bool) -> regions.ArraysFunction:
    combine, count = regions.combiner(op), len(op.results)
    order = slice(None, None, -1 if is_reversed else 1)

    def in_order(*arrays: Array) -> list[Array]:
        return combine(*arrays[count:], *arrays[:count]) if is_reversed else combine(*arrays)

    def running_totals(*arrays: Array) -> list[Array]:
        rows = [x.swapaxes(0, axis)[order] for x in arrays[:count]]
        if "combiner" in op.attributes:
            rows = [COMBINERS[op["combiner"]].accumulate(rows[0], 0)]
        else:
            rows = trees.running(in_order, rows)
        return [x[order].swapaxes(0, axis) for x in rows]

    return running_totals


def _long_windows(op: Op, windows: Windows) -> regions.ArraysFunction:
    """One axis at a time, and the last first, so that the reducer sees elements in order."""
    combine, count, shape = regions.combiner(op), len(op.results), op.results[0].shape
    slides = list(zip(windows.sizes, windows.strides, windows.window_dilations, shape, strict=True))

    def long_windows(*operands: Array) -> list[Array]:
        arrays = list(map(windows.padded, operands[:count], operands[count:]))
        for axis in reversed(range(len(shape))):
            rows = trees.sliding(combine, [x.swapaxes(0, axis) for x in arrays], *slides[axis])
            arrays = [x.swapaxes(0, axis) for x in rows]
        return arrays

    return long_windows


def _reduce_window(op: Op) -> Function:
    count, shape, combine = len(op.results), op.results[0].shape, regions.combiner(op)
    windows = Windows.of(op, op["window_dimensions"], "base_dilations", "window_dilations")
    if 0 in shape:
        return lambda *operands: [np.empty(shape, result.dtype) for result in op.results]
    is_long, at_once = math.prod(windows.sizes) > MOST_IN_SEQUENCE, None
    running = _running_axis(windows, op.operands[0].shape)
    if running and (is_long or "combiner" in op.attributes):
        at_once = _running_totals(op, *running)
    elif is_long:
        at_once = _long_windows(op, windows)

    def reduce_window(*operands: Array) -> list[Array]:
        wide = [dtypes.widen(x) for x in operands]
        results = [np.broadcast_to(initial, shape) for initial in wide[count:]]
        if at_once:
            return _narrowed(op, combine(*results, *at_once(*wide)))
        views = [windows.view(x, fill, shape) for x, fill in zip(wide, wide[count:], strict=False)]
        for elements in _each_offset(views, windows.sizes):
            results = combine(*results, *elements)
        return _narrowed(op, results)

    return reduce_window


def _select_and_scatter(op: Op) -> Function:
    keeps_first = regions.vectorize(op.regions[0])
    windows = Windows.of(op, op["window_dimensions"], "base_dilations", "window_dilations")
    has_padding = any(windows.low + windows.high)

    def select_and_scatter(x: Array, source: Array, initial: Array) -> list[Array]:
        x, source, initial = map(dtypes.widen, (x, source, initial))
        # Position -1 marks padding, which is never selected.
        numbered = np.arange(x.size, dtype=np.int32 if x.size < 1 << 31 else np.int64)
        views = [
            windows.view(x, initial, source.shape),
            windows.view(numbered.reshape(x.shape), np.array(-1), source.shape),
        ]
        offsets = _each_offset(views, windows.sizes)
        best, chosen = next(offsets)
        for values, positions in offsets:
            stays = keeps_first(best, values)[0]
            if has_padding:
                stays = (positions < 0) | (stays & (chosen >= 0))
            best, chosen = select(stays, best, values), select(stays, chosen, positions)
        if has_padding:
            chosen, source = chosen[chosen >= 0], source[chosen >= 0]
        total = np.full(x.size, initial)
        indexing.scatter_flat(op, 1, [total], chosen.ravel(), [source.ravel()])
        return _narrowed(op, [total])

    return select_and_scatter


OPS = {
    "reduce": Traits(_reduce, Kind.REDUCTION),
    "reduce_window": Traits(_reduce_window, Kind.ARRAY),
    "select_and_scatter": Traits(_select_and_scatter, Kind.ARRAY),
}
