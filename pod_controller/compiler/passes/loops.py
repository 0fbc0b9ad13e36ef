"""What can be known of loops before they run."""

import dataclasses

from chip_worker.program import Block, Op, Value
from pod_controller.compiler.passes import graph


def count_trips(block: Block) -> Block:
    """Gives `trip_count` to loops that count from one constant to another, as `scan` does."""
    producer = graph.producers(block.ops)
    counts = {op: _trip_count(op, producer) for op in block.ops if op.name == "while"}
    return graph.with_ops(
        block,
        (
            op if counts.get(op) is None else op.with_attributes(trip_count=counts[op])
            for op in block.ops
        ),
    )


def _trip_count(loop: Op, outside: dict[Value, Op]) -> int | None:
    condition, body = loop.regions
    producer = graph.producers(condition.ops + body.ops)
    test = producer.get(condition.results[0])
    if not test or test.get("comparison_direction") != "LT":
        return None
    counter, bound = test.operands
    if counter not in condition.parameters:
        return None
    at = condition.parameters.index(counter)
    advance = producer.get(body.results[at])
    if not advance or advance.name != "add" or advance.operands[0] is not body.parameters[at]:
        return None
    start, stop = _integer(outside.get(loop.operands[at])), _integer(producer.get(bound))
    if start is None or stop is None or _integer(producer.get(advance.operands[1])) != 1:
        return None
    return max(0, stop - start)


def _integer(op: Op | None) -> int | None:
    if op and op.name == "constant" and op.result.dtype.kind in "iu":
        return int(op["value"].item())
    return None


def update_in_place(block: Block) -> Block:
    """Lets a loop write into the arrays that it only fills, such as `scan`'s stacked outputs.

    Copying them at each turn would make a scan quadratic. The loop copies them once, on entry.
    """
    return graph.with_ops(block, (_in_place(op) if op.name == "while" else op for op in block.ops))


def _in_place(loop: Op) -> Op:
    condition, body = loop.regions
    producer, uses = graph.producers(body.ops), graph.use_counts(body)
    updates = {
        producer[after]: at
        for at, (before, after) in enumerate(zip(body.parameters, body.results, strict=True))
        if uses[before] == uses[after] == 1
        and after in producer
        and producer[after].name == "dynamic_update_slice"
        and producer[after].operands[0] is before
    }
    ops = (op.with_attributes(in_place=1) if op in updates else op for op in body.ops)
    loop = dataclasses.replace(loop, regions=(condition, graph.with_ops(body, ops)))
    return loop.with_attributes(updated_in_place=tuple(updates.values()))
