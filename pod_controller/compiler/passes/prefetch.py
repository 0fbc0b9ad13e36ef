"""Copies weights to the chip's own memory before the matmuls that read them."""

import bisect
import collections

from chip_worker.ir.dtypes import Array
from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ops import is_control_flow
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis import graph
from pod_controller.compiler.cost import mxu, work
from pod_controller.compiler.cost.work import Work
from pod_controller.compiler.timing.timing import Timer

_LEAST_SAVING = 0.05  # Of a kernel's time.
_MOST_OPS_AHEAD = 256  # Which bounds the time to compile.


def _copy_to_chip(value: Value, source: str) -> tuple[Op, Op]:
    return rewriting.start_and_done(
        Op("copy", (value,), (value.in_space(Space.VMEM),), {}, (), source)
    )


def from_the_start(main: Block, weight: Value) -> Block:
    """It is loaded from the program's start, and its readers wait for it."""
    first = next(at for at, op in enumerate(main.ops) if weight in op.operands)
    start, done = _copy_to_chip(weight, main.ops[first].source)
    readers = rewriting.substitute(Block((), main.ops[first:], ()), {weight: done.result})
    ops = [start, *main.ops[:first], done, *readers.ops]
    return main.with_ops(rewriting.in_dependency_order(ops))


def before_the_loop(loop: Op, weight: Value) -> list[Op]:
    """Ops that load a constant or an unchanging array of the body, and a loop that reads it."""
    if weight in loop.body.parameters:
        outside, ops = loop.operands[loop.body.parameters.index(weight)], []
    else:
        (constant,) = (op for op in loop.body.ops if weight in op.results)
        outside, ops = weight, [constant]
    start, done = _copy_to_chip(outside, loop.source)
    inside, condition = done.result.like(), loop.condition
    others = tuple(op for op in loop.body.ops if op not in ops)
    readers = rewriting.substitute(Block((), others, ()), {weight: inside})
    regions = (
        Block((*condition.parameters, inside.like()), condition.ops, condition.results),
        Block((*loop.body.parameters, inside), readers.ops, (*loop.body.results, inside)),
    )
    operands, results = (*loop.operands, done.result), (*loop.results, inside.like())
    return [
        *ops,
        start,
        done,
        Op(loop.name, operands, results, loop.attributes, regions, loop.source),
    ]


def while_idle(block: Block, free: Array, weights: set[Value], timer: Timer) -> Block:
    """Fetches ahead those of the `weights` whose matmuls would wait for HBM, if HBM has the time.

    `free` has the bytes of the chip's memory that are left during each op.
    """
    readers = collections.defaultdict(list)
    for at, op in enumerate(block.ops):
        for value in op.operands:
            readers[value].append(at)
    wanted = {}
    for at, op in enumerate(block.ops):
        side = _largest_side(op)
        if side and side in weights and readers[side] == [at]:
            wanted[at] = side
    if not wanted:
        return block
    starts = _start_positions(block, wanted, free, timer)
    ahead = collections.defaultdict(list)
    ops = list(block.ops)
    for at, position in starts.items():
        start, done = _copy_to_chip(wanted[at], ops[at].source)
        ahead[position].append(start)
        ahead[at].insert(0, done)
        (ops[at],) = rewriting.substitute(Block((), (ops[at],), ()), {wanted[at]: done.result}).ops
    ordered = [each for at, op in enumerate(ops) for each in (*ahead[at], op)]
    return block.with_ops(rewriting.in_dependency_order(ordered)) if starts else block


def _largest_side(op: Op) -> Value | None:
    matmul = graph.matmul_of(op)
    if not matmul or mxu.visited_share(matmul) < 0.5:  # Most of it would not be needed.
        return None
    sides = [value for value, side in zip(op.operands, op["feeds"], strict=True) if side]
    return max(sides, key=lambda value: value.padded_bytes, default=None)


def _start_positions(
    block: Block, wanted: dict[int, Value], free: Array, timer: Timer
) -> dict[int, int]:
    """Before which op each fetch starts, by its reader's position. They use HBM in that order."""
    chip = timer.target.chip
    spans = {span.op: span for span in timer.timeline(block).spans}
    starts = {}
    idle = [0.0]  # For how long HBM has been idle before each op, without the fetches.
    booked = 0.0  # How much of that the fetches have taken.
    first, now = 0, 0.0
    for at, op in enumerate(block.ops):
        span = spans.get(op)
        gap, cost = (span.start - now, span.work) if span else (0.0, Work())
        now += gap + cost.seconds
        spare = 0 if is_control_flow(op) else cost.seconds - cost.dma_seconds
        if at in wanted and free[at] >= (size := wanted[at].padded_bytes):
            earliest = at
            while earliest > max(first, at - _MOST_OPS_AHEAD) and free[earliest - 1] >= size:
                earliest -= 1
            load = work.hbm_seconds(size, 0, chip)
            begins = max(booked, idle[earliest])
            stall = max(0, begins + load - idle[at] - gap)
            rest = max(0, cost.dma_seconds - load)
            saved = max(cost.compute_seconds, cost.dma_seconds) - max(cost.compute_seconds, rest)
            if earliest < at and saved - stall > _LEAST_SAVING * cost.seconds:
                starts[at] = first = min(at - 1, bisect.bisect_right(idle, begins, earliest) - 1)
                free[first : at + 1] -= size
                booked = begins + load
                spare = stall + cost.seconds - saved - rest
        idle.append(idle[-1] + gap + spare)
    return starts
