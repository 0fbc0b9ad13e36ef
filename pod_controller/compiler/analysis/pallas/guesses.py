"""What an estimate assumes of the tables and scalars that steer a kernel, where it lacks them.

A kernel's own indexing says how large they can be: no index may leave its array. So a table of
indices is taken to sweep its range once, evenly, and a length or a count to be the largest that
its tables have room for. That is every page of a cache, or rows spread evenly over groups.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Op, Space, Value
from chip_worker.mosaic.signature import DYNAMIC
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.analysis.pallas.outline import Outline

_UNCHANGED = ("convert", "maximum", "minimum", "reinterpret", "select")


class Limit(NamedTuple):
    most: int
    is_index: bool  # Or else it only bounds one.


class Guesses:
    """Attributes:
    operands: A value for each of the outline's deciding operands.
    scalars: One for each op that makes a scalar of other data.
    arbitrary: The values that derive from such a scalar, of which nothing at all is known.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._producer = outline.producer
        self._limits: dict[Value, Limit] = {}
        self._readers: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in outline.all_ops:
            for value in op.operands:
                self._readers[value].append(op)
        self._counted = {op.body.parameters[0]: op for op in outline.all_ops if op.name == "for"}
        self._axes = {
            value: axis
            for region in outline.call.regions
            for axis, value in enumerate(region.parameters[: len(outline.signature.grid)])
        }
        self._spread(sorted(self._indices(), key=lambda pair: pair[1]))
        self._spread([found for x in list(self._limits) for found in self._compared_with(x)])
        dynamic = [axis for axis, side in enumerate(outline.signature.grid) if side == DYNAMIC]
        self.operands = {at: np.array(self._side(axis)) for at, axis in enumerate(dynamic)}
        self.operands |= {at: self._table(root) for at, root in outline.tables.items()}
        from_data = outline.flow.from_data
        self.scalars = {op: self._limits.get(op.result, Limit(1, False)).most for op in from_data}
        self.arbitrary = self._derived({op.result for op in from_data} - self._limits.keys())

    def _indices(self) -> Iterator[tuple[Value, Limit]]:
        for op in self._outline.all_ops:
            if op.name in ("load", "ref_slice", "store"):
                ref, *starts = op.operands[op.name == "store" :]
                moved = op.operands[0] if op.name == "store" else op.result
                sizes = moved.shape or (1,) * len(ref.shape)
                for start, side, size in zip(starts, ref.shape, sizes, strict=False):
                    if side and ref.space is not Space.SEMAPHORE:
                        yield start, Limit(side - max(size, 1), True)
        for window in self._outline.signature.windows:
            sides = zip(window.index_map.results, window.array.shape, strict=False)
            yield from ((start, Limit(side - 1, True)) for start, side in sides)

    def _spread(self, found: list[tuple[Value, Limit]]) -> None:
        """From values to what they are made of. The limit that is fewest ops away holds."""
        waiting = collections.deque(found)
        while waiting:
            value, limit = waiting.popleft()
            if value not in self._limits and self._most(value) is None:
                self._limits[value] = limit
                waiting += self._before(value, limit)

    def _before(self, value: Value, limit: Limit) -> Iterator[tuple[Value, Limit]]:
        yield from ((given, limit) for given in self._outline.passed.get(value, ()))
        if loop := self._counted.get(value):
            yield loop.operands[0], Limit(0, False)
            yield loop.operands[1], Limit(limit.most + 1, False)
        if op := self._producer.get(value):
            for operand, most in self._operand_limits(op, limit.most):
                yield operand, Limit(max(most, 0), limit.is_index)

    def _operand_limits(self, op: Op, most: int) -> Iterator[tuple[Value, int]]:
        if op.name in _UNCHANGED:
            yield from ((x, most) for x in op.operands[op.name == "select" :])
        if len(op.operands) != 2:
            return
        x, y = op.operands
        factor = self._factor(op)
        if op.name == "add":
            yield from ((x, most - (self._most(y) or 0)), (y, most - (self._most(x) or 0)))
        elif op.name == "subtract":
            yield from ((x, most + (graph.integer_constant(y, self._producer) or 0)), (y, 0))
        elif factor and op.name in ("multiply", "shift_left"):
            yield x, most // factor
        elif factor:
            yield x, (most + 1) * factor - 1

    def _factor(self, op: Op) -> int | None:
        """What it multiplies or divides by, if that is a positive constant."""
        amount = graph.integer_constant(op.operands[-1], self._producer) if op.operands else None
        if amount is None or amount <= 0:
            return None
        if op.name.startswith("shift_"):
            return 1 << amount
        return amount if op.name in ("divide", "multiply") else None

    def _most(self, value: Value) -> int | None:
        """The largest that it gets, if constants, the grid and fixed loops make it."""
        if value in self._axes:
            side = self._outline.signature.grid[self._axes[value]]
            return None if side == DYNAMIC else side - 1
        if loop := self._counted.get(value):
            stop = self._most(loop.operands[1])
            return None if stop is None else stop - 1
        op = self._producer.get(value)
        if not op or op.name not in ("add", "multiply"):
            return graph.integer_constant(value, self._producer)
        if (x := self._most(op.operands[0])) is None or (y := self._most(op.operands[1])) is None:
            return None
        return x + y if op.name == "add" else x * y

    def _compared_with(self, value: Value) -> Iterator[tuple[Value, Limit]]:
        """What an index is compared with bounds it, also once it is scaled, as blocks to tokens."""
        scaled = {value: self._limits[value].most + 1}
        for op in self._readers[value]:
            if op.name in ("multiply", "shift_left") and (factor := self._factor(op)):
                scaled[op.result] = scaled[value] * factor
        for each, end in scaled.items():
            for op in (op for op in self._readers[each] if op.name == "compare"):
                yield from ((other, Limit(end, False)) for other in op.operands)

    def _side(self, axis: int) -> int:
        ids = (x for x, at in self._axes.items() if at == axis and x in self._limits)
        return min((self._limits[value].most + 1 for value in ids), default=1)

    def _table(self, root: Value) -> Array:
        roots = self._outline.flow.roots
        loads = [
            x for x in self._outline.all_ops if x.name == "load" and root in roots[x.operands[0]]
        ]
        entries = {load.result for load in loads}
        limits = [limit for value, limit in self._limits.items() if value in entries]
        count = root.shape[-1] if root.shape else 1
        places = np.arange(count)
        # Entries that are subtracted from each other say where pieces start.
        subtractions = (op for x in entries for op in self._readers[x] if op.name == "subtract")
        if not limits:
            row = places + 1
        elif count > 1 and any(entries.issuperset(op.operands) for op in subtractions):
            row = places * limits[0].most // (count - 1)
        elif count > 1 and limits[0].is_index:
            row = places * (limits[0].most + 1) // count
        else:
            row = np.full(count, limits[0].most)
        if root.dtype.kind in "iu":
            row = np.minimum(row, np.iinfo(root.dtype).max)
        return np.broadcast_to(row.astype(root.dtype), root.shape or (1,))

    def _derived(self, values: set[Value]) -> set[Value]:
        following = collections.defaultdict(list)
        for taken, given in self._outline.passed.items():
            for value in given:
                following[value].append(taken)
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            made = [x for op in self._readers[value] if not op.regions for x in op.results]
            new = {*made, *following[value]} - values
            values |= new
            waiting += new
        return values
