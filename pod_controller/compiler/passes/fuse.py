"""Fuses elementwise ops, and reductions of their results, into kernels (`chip_worker.kernel`).

An op joins the first of its consumers to run, when it can. What only its own kernel reads never
goes to HBM.
"""

import collections
import dataclasses
from collections.abc import Sequence

from chip_worker.ops import elementwise
from chip_worker.program import Block, Op, Value
from pod_controller.compiler.passes import graph


def fuse_kernels(block: Block) -> Block:
    height = graph.heights(block, lambda before, after: not _can_fuse(before, after))
    producer, uses = graph.producers(block.ops), graph.use_counts(block)

    leader = {op: op for op in block.ops if _runs_in_kernel(op)}

    def find(op: Op) -> Op:
        while leader[op] is not op:
            leader[op] = leader[leader[op]]
            op = leader[op]
        return op

    for op in leader:
        for before in (producer[value] for value in op.operands if value in producer):
            if _can_fuse(before, op) and height[before] == height[op]:
                leader[find(op)] = find(before)
    kernels = collections.defaultdict(list)
    for op in leader:
        kernels[find(op)].append(op)
    return graph.merge(block, kernels.values(), lambda ops: _kernel(ops, uses))


def _runs_in_kernel(op: Op) -> bool:
    return op.name in elementwise.RULES or (op.name == "reduce" and "combiner" in op.attributes)


def _can_fuse(before: Op, after: Op) -> bool:
    if before.name not in elementwise.RULES or not _runs_in_kernel(after):
        return False
    return after.name != "reduce" or before.result is not after.operands[1]


def _kernel(ops: Sequence[Op], uses: collections.Counter[Value]) -> Op:
    made = {op.result: op for op in ops}
    inner_uses = collections.Counter(value for op in ops for value in op.operands)
    inputs = tuple(value for value in inner_uses if value not in made)
    outputs = tuple(value for value in made if uses[value] > inner_uses[value])

    inside = {value: value.like() for value in (*inputs, *made)}
    body = []
    for op in ops:
        operands = tuple(inside[value] for value in op.operands)
        inner = dataclasses.replace(op, operands=operands, results=(inside[op.result],))
        if op.name == "convert" and op.operands[0] not in made:
            inner = inner.with_attributes(exact_operand=1)
        body.append(inner)
    region = Block(
        tuple(map(inside.__getitem__, inputs)), tuple(body), tuple(map(inside.__getitem__, outputs))
    )
    source = next((op.source for op in reversed(ops) if op.source), "")
    return Op("fusion", inputs, outputs, {"shape": ops[0].operands[0].shape}, (region,), source)
