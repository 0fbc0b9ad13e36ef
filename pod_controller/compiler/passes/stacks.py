"""Makes the arrays that a loop will fill as soon as the loop before it has ended.

So a model's stacked gradients are there while its loss is computed, as the totals that a TPU's
compiler reports show. This goes only as far as the HBM allows.
"""

import dataclasses
import itertools

from chip_worker.ir.program import Block, Op
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from pod_controller.compiler import rewriting, thresholds
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.analysis.memory import Memory
from pod_controller.compiler.cost.target import Target


def make_stacks_early(main: Block, target: Target) -> Block:
    loops = [at for at, op in enumerate(main.ops) if kind(op) is Kind.LOOP]
    if len(loops) < 2:
        return main
    memory, producer = Memory(main), graph.producers(main.ops)
    levels, room = memory.usage(main).levels, memory.room(target.scheduler_hbm_bytes)
    least = thresholds.large_bytes(target.network.slice) // 8
    ops = [[op] for op in main.ops]
    for before, at in itertools.pairwise(loops):
        loop, spare = main.ops[at], room - max(levels[before + 1 : at], default=room)
        operands = list(loop.operands)
        for place in sorted(loop["updated_in_place"], key=lambda x: -memory.size(operands[x])):
            fill, size = producer.get(operands[place]), memory.size(loop.results[place])
            if fill and _is_fill(fill) and least <= size <= spare:
                early = dataclasses.replace(fill, results=(loop.results[place].like(),))
                operands[place], spare = early.result.like(), spare - size
                stored = Op("optimization_barrier", early.results, (operands[place],))
                ops[before] += [early, dataclasses.replace(stored, source=loop.source)]
        ops[at][0] = dataclasses.replace(loop, operands=tuple(operands))
    return main.with_ops(rewriting.in_dependency_order([op for each in ops for op in each]))


def _is_fill(op: Op) -> bool:
    return graph.repeats(op) and not op.operands[0].shape
