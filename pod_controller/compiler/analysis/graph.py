"""Who makes each value of a block, and who reads it."""

import collections
from collections.abc import Callable, Iterable, Mapping

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import is_control_flow, kind, traits

_PROMINENCE = {Kind.MATMUL: 5, Kind.ARRAY: 4, Kind.REDUCTION: 3, Kind.MOVE: 2, Kind.ELEMENTWISE: 1}

# Nearly every kernel has these, so any other op says more about it.
_PLAINNESS = {
    **dict.fromkeys(("add", "compare", "multiply", "negate", "select", "subtract"), 1),
    "convert": 2,
}


def producers(ops: Iterable[Op]) -> dict[Value, Op]:
    return {value: op for op in ops for value in op.results}


def use_counts(block: Block) -> collections.Counter[Value]:
    """Being a result of the block counts as a use."""
    return collections.Counter([*(x for op in block.ops for x in op.operands), *block.results])


def integer_constant(value: Value, producer: Mapping[Value, Op]) -> int | None:
    op = producer.get(value)
    if op and op.name == "constant" and value.dtype.kind in "iu":
        return int(op["value"].item())
    return None


def matmul_of(op: Op) -> Op | None:
    """The one that a kernel holds."""
    if "feeds" not in op.attributes:
        return None
    return next(inner for inner in op.body.ops if kind(inner) is Kind.MATMUL)


def is_heavy(op: Op) -> bool:
    return is_control_flow(op) or kind(op) is Kind.PALLAS or matmul_of(op) is not None


def combines(collective: Op) -> bool:
    """Whether it adds its members' arrays up, or the like, and does not only move them."""
    return "combiner" in collective.attributes or bool(collective.regions)


def is_bitcast(op: Op) -> bool:
    """Whether it only gives the same memory another shape, once layouts are assigned."""
    return kind(op) is Kind.VIEW and traits(op).aliasing is Aliasing.FORWARDS


def repeats(op: Op) -> bool:
    """Whether it is a broadcast that makes several elements of each."""
    return op.name == "broadcast_in_dim" and op.result.size != op.operands[0].size


def heights(block: Block, gap: Callable[[Op, Op], int]) -> dict[Op, int]:
    """The longest path from each op to the block's end, where an edge is as long as its `gap`.

    Ops of equal height have no gap on any path between them, so merging them makes no cycle.
    """
    producer, height = producers(block.ops), dict.fromkeys(block.ops, 0)
    for op in reversed(block.ops):
        for before in (producer[value] for value in op.operands if value in producer):
            height[before] = max(height[before], height[op] + gap(before, op))
    return height


def main_op(op: Op) -> Op:
    """What a kernel or a start is known by: its matmul, its reduction, or the like."""
    if kind(op) not in (Kind.KERNEL, Kind.START) or not op.body.ops:
        return op
    # Of equals it is the last, whose result the kernel is there for.
    return max(map(main_op, reversed(op.body.ops)), key=_prominence)


def _prominence(op: Op) -> tuple[int, int, int]:
    size = max((value.size for value in op.operands + op.results), default=0)
    return _PROMINENCE.get(kind(op), 0), size, -_PLAINNESS.get(op.name, 0)
