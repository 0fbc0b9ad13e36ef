"""The order that the scheduler departs from: one in which arrays die early.

XLA hands ops over depth first from the first result. For a gradient, that walks the whole backward
pass before it computes any other layer's weight gradient, and keeps every layer's inputs to that
alive. So, like XLA's own memory scheduler, this tries other orders and keeps the best.
"""

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.analysis.memory import Memory
from pod_controller.compiler.cost.target import Target

_MUCH_SMALLER = 8


def order_for_memory(main: Block, target: Target) -> Block:
    memory = Memory(main)

    def better_order(block: Block) -> Block:
        for reorder in (_earliest_first, _reductions_first):
            other = reorder(block)
            if other.ops != block.ops:
                block = min(block, other, key=lambda each: memory.usage(each).peak.growth)
        return block

    return rewriting.everywhere(main, better_order)


def _earliest_first(block: Block) -> Block:
    """Each op as soon as it can run, except that what only prepares arguments waits to be needed.

    Otherwise every layer's weights would be gathered at the start.
    """
    if sum(map(graph.is_heavy, block.ops)) < 2:
        return block
    producer = graph.producers(block.ops)
    depth: dict[Op, int] = {}
    for op in block.ops:
        before = (producer[value] for value in op.operands if value in producer)
        deepest = max((depth[other] for other in before), default=0)
        depth[op] = deepest + 1 if deepest or graph.is_heavy(op) else 0
    ranked = sorted(block.ops, key=lambda op: (depth[op] == 0, depth[op]))
    return block.with_ops(rewriting.in_dependency_order(ranked))


def _reductions_first(block: Block) -> Block:
    """An op that keeps little of what it reads comes right after the last op that it needs."""
    rank: dict[Op, tuple[int, int]] = {}
    made_at: dict[Value, int] = {}
    for at, op in enumerate(block.ops):
        computed = [value for value in op.operands if value in made_at]
        read, written = (sum(x.packed_bytes for x in each) for each in (computed, op.results))
        is_early = kind(op) in (Kind.KERNEL, Kind.VIEW) and _MUCH_SMALLER * written < read
        rank[op] = max(map(made_at.__getitem__, computed)) if is_early else at, at
        if op.operands:
            made_at |= dict.fromkeys(op.results, rank[op][0])
    ranked = sorted(block.ops, key=rank.__getitem__)
    return block.with_ops(rewriting.in_dependency_order(ranked))
