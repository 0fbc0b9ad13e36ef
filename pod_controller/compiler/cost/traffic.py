"""How many bytes of HBM an op reads and writes."""

import collections

from chip_worker.ir import layouts
from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import kind, traits
from pod_controller.compiler.analysis import buffers, graph
from pod_controller.compiler.analysis.buffers import Buffers
from pod_controller.compiler.cost import mxu


def stored(value: Value) -> int:
    return value.padded_bytes if value.space is Space.HBM else 0


class Traffic:
    """Of one block's ops."""

    def __init__(self, block: Block) -> None:
        self.buffers = Buffers(block)
        self._given = {*block.parameters, *buffers.constants(block)}
        # What reading each value takes. Through a view, no more than the view covers.
        self._fetched: dict[Value, float] = {value: stored(value) for value in block.parameters}
        for op in block.ops:
            for at, value in enumerate(op.results):
                if self.buffers.of[value] is value:
                    self._fetched[value] = stored(value)
                elif op.operands:
                    self._fetched[value] = self._fetched[op.operands[at]] * _covered(op)
                else:
                    self._fetched[value] = 0

    def of(self, op: Op) -> tuple[int, int] | None:
        """None if whatever computes its operand does its work too."""
        reads = [self._fetched[value] for value in op.operands]
        written = sum(map(stored, op.results))
        if kind(op) is Kind.LOOP:
            return self._loop_start(op)
        if kind(op) is Kind.KERNEL:
            reads = [size * times for size, times in zip(reads, _passes(op), strict=True)]
        elif traits(op).aliasing is Aliasing.UPDATES and self.buffers.can_overwrite(
            op, op.operands[0]
        ):
            if kind(op) is not Kind.MOVE:  # A scatter reads what it adds to.
                reads[0] = written = min(written, op.operands[-1].padded_bytes)
            elif not self._is_computed(op.operands[1]):
                reads[0], written = 0, min(written, op.operands[1].padded_bytes)
            else:
                return None
        elif op.name == "gather":
            reads[0] = min(reads[0], op.result.padded_bytes)
        elif kind(op) is Kind.VIEW and reads:
            reads[0] *= _covered(op)
        return round(sum(reads)), written

    def _is_computed(self, value: Value) -> bool:
        """Whether some op writes all of it, and so could write it anywhere."""
        buffer = self.buffers.of[value]
        return buffer is not None and buffer not in self._given and buffer.size == value.size

    def _loop_start(self, loop: Op) -> tuple[int, int]:
        starting = _starting_values(loop)
        filled = [at for at in starting if not self.buffers.can_overwrite(loop, loop.operands[at])]
        read = sum(self._fetched[loop.operands[at]] for at in filled)
        return round(read), sum(stored(loop.results[at]) for at in filled)


def _covered(op: Op) -> float:
    """The share of its first operand that a view reads. Memory is read in whole tiles."""
    if op.name not in ("dynamic_slice", "slice") or not op.operands[0].size:
        return 1
    whole, sides = op.operands[0], list(op.result.shape)
    if "strides" in op.attributes:
        for axis in whole.layout[:2]:
            sides[axis] = op["limit_indices"][axis] - op["start_indices"][axis]
    return min(
        1, layouts.padded_bytes(whole.dtype, tuple(sides), whole.layout) / whole.padded_bytes
    )


def _passes(kernel: Op) -> list[float]:
    """How many times over a kernel reads each operand."""
    wanted: dict[Value, list[float]] = collections.defaultdict(list)
    merged: set[Value] = set()

    def times(value: Value) -> float:
        """Several ops of a kernel share what they read of one value."""
        each = wanted[value] or [1]
        return min(sum(each), max(1, *each))

    for op in reversed(kernel.body.ops):
        share = 1.0
        if kind(op) is Kind.VIEW and op.operands:
            share = times(op.result) * _covered(op)
            # Where a repeated axis is merged into another, as by jnp.repeat, the kernel's tiles no
            # longer know that they are copies, and each is read.
            if op.name == "reshape" and _rank(op.result) < _rank(op.operands[0]):
                merged.add(op.operands[0])
            if graph.repeats(op) and op.result in merged and op.operands[0].size > 1:
                share *= op.result.size / op.operands[0].size
        for at, value in enumerate(op.operands):
            wanted[value].append(share if at == 0 else 1)
    parameters = kernel.body.parameters
    rereads = kernel.get("reads", [1] * len(parameters))
    if (matmul := graph.matmul_of(kernel)) and (share := mxu.visited_share(matmul)) < 1:
        sides = kernel.get("feeds", [0] * len(parameters))
        rereads = [x * share if side == 2 else x for x, side in zip(rereads, sides, strict=True)]
    return [times(value) * again for value, again in zip(parameters, rereads, strict=True)]


def _rank(value: Value) -> int:
    return sum(side != 1 for side in value.shape)


def _starting_values(loop: Op) -> list[int]:
    """The arrays of a loop's state that it needs in buffers of its own before it starts."""
    producer = graph.producers(loop.body.ops)
    stacks = {  # Those that it overwrites completely need no start.
        at
        for at in loop["updated_in_place"]
        if producer[loop.body.results[at]].operands[1].size * loop.get("trip_count", 0)
        >= loop.results[at].size
    }
    changing = (at for at in range(len(loop.results)) if not buffers.is_invariant(loop, at))
    return [at for at in changing if at not in stacks and loop.results[at].size > 1]
