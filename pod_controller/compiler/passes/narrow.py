"""Casts a loop's weights to bf16 before the loop, if it only ever reads them so.

XLA's BFloat16Propagation does this. The cast copy of a whole stack of layers then takes HBM for as
long as any loop needs it.
"""

import collections
import dataclasses

import numpy as np

from chip_worker.ir import dtypes
from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import kind
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis import buffers, graph
from pod_controller.compiler.cost.target import Target

# Their results are elements of the operand at the same place.
_PASSING = ("dynamic_slice", "optimization_barrier", "reshape", "slice", "transpose")


def cast_before_loops(block: Block, target: Target) -> Block:
    cast: dict[Value, Value] = {}
    ops, uses = [], graph.use_counts(block)
    for op in block.ops:
        if kind(op) is Kind.LOOP and (found := _narrowed_state(op, uses)):
            operands = list(op.operands)
            for at in found:
                if (wide := op.operands[at]) not in cast:
                    cast[wide] = _narrow(wide)
                    ops.append(Op("convert", (wide,), (cast[wide],), source=op.source))
                operands[at] = cast[wide]
            op = _with_narrow_state(dataclasses.replace(op, operands=tuple(operands)), found)
        ops.append(op)
    return block.with_ops(ops)


def _narrow(value: Value) -> Value:
    return Value(dtypes.BFLOAT16, value.shape)


def _narrowed_state(loop: Op, uses: collections.Counter[Value]) -> dict[int, set[Value]]:
    """The places that are only read as bf16, each with the body's values that hold its elements."""
    readers = collections.defaultdict(list)
    for op in loop.body.ops:
        for at, value in enumerate(op.operands):
            readers[value].append((op, at))
    returned, tested = collections.Counter(loop.body.results), graph.use_counts(loop.condition)

    def on_the_way(value: Value) -> set[Value] | None:
        found = {value}
        for op, at in readers[value]:
            if op.name in _PASSING and not returned[op.results[at]]:
                if (further := on_the_way(op.results[at])) is None:
                    return None
                found |= further
            elif op.name != "convert" or op.result.dtype != dtypes.BFLOAT16:
                return None
        return found

    return {
        at: values
        for at, value in enumerate(loop.body.parameters)
        if value.dtype == np.float32 and value.size > 1 and value.space is Space.HBM
        if buffers.is_invariant(loop, at) and returned[value] == 1 and readers[value]
        if not uses[loop.results[at]] and not tested[loop.condition.parameters[at]]
        if (values := on_the_way(value))
    }


def _with_narrow_state(loop: Op, found: dict[int, set[Value]]) -> Op:
    outside = (x[at] for at in found for x in (loop.results, loop.condition.parameters))
    narrow = {value: _narrow(value) for value in set(outside).union(*found.values())}
    casts = [op for op in loop.body.ops if op.name == "convert" and op.operands[0] in narrow]
    body = rewriting.substitute(
        loop.body.with_ops(op for op in loop.body.ops if op not in casts),
        narrow | {op.result: narrow[op.operands[0]] for op in casts},
    )
    return dataclasses.replace(
        loop,
        results=tuple(narrow.get(value, value) for value in loop.results),
        regions=(rewriting.substitute(loop.condition, narrow), body),
    )
