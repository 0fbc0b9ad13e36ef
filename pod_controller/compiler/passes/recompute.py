"""Computes arrays again in place of keeping them, when a program would not fit otherwise.

As in XLA's rematerialization, an array that waits through the peak is dropped, and its op runs
again just before its next reader. Whole kernels are repeated, so no bit of a result changes.
"""

import dataclasses
from typing import NamedTuple

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import is_control_flow, kind
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis.memory import Memory, Usage
from pod_controller.compiler.cost import kernels
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.passes import schedule, spaces

# Each round deals with one peak, and takes time in proportion to the block.
_MOST_ROUNDS = 48
_LONGEST_CHAIN = 8  # Of ops that run again for one array.


def recompute_to_fit(main: Block, target: Target) -> Block:
    memory = Memory(main)
    room = memory.room(target.chip.hbm_bytes)
    excess = memory.usage(main).peak.growth - room
    if excess <= 0 or room < 0:
        return main
    if excess <= target.chip.on_chip_bytes:  # What stays on the chip may be enough.
        plan = spaces.keep_on_chip(schedule.schedule(main, target), target)
        if Memory(plan).usage(plan).peak.growth <= room:
            return main
    return _fit(main, (), memory.room(target.usable_hbm_bytes), memory, target)


def _fit(block: Block, kept: tuple[Value, ...], room: int, memory: Memory, target: Target) -> Block:
    """The first version that grows by no more than `room`, or else the smallest."""
    best, seconds = block, _seconds_to_repeat(block, target)
    for _ in range(_MOST_ROUNDS):
        usage = memory.usage(block, kept)
        if usage.peak.growth < memory.usage(best, kept).peak.growth:
            best = block
        excess = usage.peak.growth - room
        if excess <= 0 or not block.ops:
            break
        peak = usage.levels.index(max(usage.levels))
        if chosen := _choose(_candidates(block, usage, peak, memory, seconds), excess):
            block = _repeat(block, chosen, peak, usage)
        elif smaller := _fit_regions(block.ops[peak], usage, excess, memory, target):
            block = block.with_ops([*block.ops[:peak], smaller, *block.ops[peak + 1 :]])
        else:
            break
    return best


def _fit_regions(op: Op, usage: Usage, excess: int, memory: Memory, target: Target) -> Op | None:
    if not is_control_flow(op):
        return None
    kept = [usage.buffers.kept_by(op, region) for region in op.regions]
    room = max(each.peak.growth for each in map(memory.usage, op.regions, kept)) - excess
    regions = tuple(_fit(x, y, room, memory, target) for x, y in zip(op.regions, kept, strict=True))
    return None if regions == op.regions else dataclasses.replace(op, regions=regions)


class _Candidate(NamedTuple):
    dropped: frozenset[Value]  # An op's results that wait through the peak.
    remade: frozenset[Value]  # Those, and what is dead by then and has to be made again first.
    read: frozenset[Value]  # The buffers that it needs to run again.
    saved: int
    seconds: float


def _candidates(
    block: Block, usage: Usage, peak: int, memory: Memory, seconds: dict[object, float]
) -> list[_Candidate]:
    held = usage.buffers
    # Only a view can be taken again of a new array, and the op at the peak needs its operands.
    fixed = {held.of[value] for value in (*block.ops[peak].operands, *block.results)}
    for op in block.ops[: peak + 1]:
        if kind(op) is not Kind.VIEW:
            fixed.update(held.of[value] for value in op.results if held.of[value] is not value)
    repeatable = [op for op in block.ops[:peak] if _identity(op) in seconds]
    maker = {value: op for op in repeatable for value in held.created_by(op) if value not in fixed}
    found = []
    for op in repeatable:
        waiting = frozenset(x for x in op.results if x in maker and held.last_use[x] > peak)
        chain, remade = [op], set(waiting)
        while waiting and len(chain) <= _LONGEST_CHAIN:
            read = {x for each in chain for x in map(held.of.get, each.operands) if x} - remade
            prolonged = [value for value in read if held.last_use[value] < peak]
            saved = sum(map(memory.size, waiting)) - sum(map(memory.size, prolonged))
            if saved > 0:
                took = sum(seconds[_identity(each)] for each in chain)
                found.append(_Candidate(waiting, frozenset(remade), frozenset(read), saved, took))
            # It would keep as much alive as it saves, so try making the largest of that again too.
            earlier = [
                x for each in chain for x in map(held.of.get, each.operands) if x in prolonged
            ]
            largest = max((x for x in earlier if x and x in maker), key=memory.size, default=None)
            if saved > 0 or not largest:
                break
            chain.append(maker[largest])
            remade.add(largest)
    return found


def _seconds_to_repeat(block: Block, target: Target) -> dict[object, float]:
    costs = kernels.kernel_costs(block, target.chip)
    return {
        _identity(op): costs[op].seconds if op in costs else target.network.transfer(op).seconds
        for op in filter(_can_repeat, block.ops)
    }


def _identity(op: Op) -> object:
    """What stays of an op when it gets other operands. A kernel's repeats share it too."""
    return op.regions or op.results


def _can_repeat(op: Op) -> bool:
    """Every device runs the same plan, so they all repeat a gather together."""
    if kind(op) is Kind.COPY:
        return "moves" in op.attributes
    return kind(op) in (Kind.ARRAY, Kind.KERNEL, Kind.VIEW) or op.name == "all_gather"


def _choose(candidates: list[_Candidate], excess: int) -> list[_Candidate]:
    """Those that save the most in the least time. None may need what another drops."""
    chosen = []
    dropped: set[Value] = set()
    read: set[Value] = set()
    for each in sorted(candidates, key=lambda each: each.seconds / min(each.saved, excess)):
        if excess > 0 and dropped.isdisjoint(each.read) and read.isdisjoint(each.dropped):
            chosen.append(each)
            dropped |= each.dropped
            read |= each.read
            excess -= each.saved
    return chosen


def _repeat(block: Block, chosen: list[_Candidate], peak: int, usage: Usage) -> Block:
    """Runs a dropped array's op again, and its views, before its first reader after the peak."""
    remade = {value for each in chosen for value in each.remade}
    maker = {
        value: op
        for op in block.ops[: peak + 1]
        for value in op.results
        if usage.buffers.of[value] in remade
    }
    ops = list(block.ops[: peak + 1])
    again: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        if value in maker and value not in again:
            op = maker[value].with_attributes(recomputed=1)
            operands, results = (
                tuple(map(current, op.operands)),
                tuple(x.like() for x in op.results),
            )
            ops.append(dataclasses.replace(op, operands=operands, results=results))
            again.update(
                (old, new) for old, new in zip(op.results, results, strict=True) if old in maker
            )
        return again.get(value, value)

    for op in block.ops[peak + 1 :]:
        if any(value in maker for value in op.operands):
            op = dataclasses.replace(op, operands=tuple(map(current, op.operands)))
        ops.append(op)
    return rewriting.remove_dead_ops(block.with_ops(ops))
