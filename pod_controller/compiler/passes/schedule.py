"""The scheduler: it hides transfers behind compute, as far as the HBM allows.

It splits each transfer into a `start` and a `done`, and departs from the given order to start one
just early enough and to fill its wait with later work, as XLA's latency-hiding scheduler does.
"""

import collections
import dataclasses
from collections.abc import Collection

import numpy as np

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import is_control_flow, kind, traits
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis import buffers, graph
from pod_controller.compiler.analysis.memory import Memory, Usage
from pod_controller.compiler.cost import transfers
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.cost.work import Work
from pod_controller.compiler.passes import pipelining
from pod_controller.compiler.timing.clock import Clock, Flight
from pod_controller.compiler.timing.timing import Timer, core_work

# How many kernels and transfers ahead to look: fewer in a long block, to bound the time to compile.
_WIDEST, _NARROWEST, _MOST_LOOKS = 256, 32, 1 << 17


def schedule(main: Block, target: Target) -> Block:
    scheduler = _Scheduler(Memory(main), target)
    memory = scheduler.memory
    room = memory.room(target.scheduler_hbm_bytes)
    # A program that is over that may still overlap what it can below its peak.
    return scheduler.block(main, (), max(room, memory.usage(main).peak.growth), ())


class _Scheduler:
    def __init__(self, memory: Memory, target: Target) -> None:
        self.memory = memory
        self.target = target
        self.timer = Timer(target)

    def block(
        self, block: Block, kept: tuple[Value, ...], room: int, pipelined: Collection[Op]
    ) -> Block:
        """The block may grow by `room`. See `Memory.usage` for `kept`."""
        usage = self.memory.usage(block, kept)
        if any(map(is_control_flow, block.ops)):
            block = block.with_ops(
                self._control_flow(op, usage, room - level) if is_control_flow(op) else op
                for op, level in zip(block.ops, usage.levels, strict=True)
            )
        ends = {op: rewriting.start_and_done(op) for op in block.ops if transfers.is_transfer(op)}
        if not ends:
            return block
        for op in pipelined:
            ends[op] = ends[op][0].with_attributes(pipelined=1), ends[op][1]
        in_order = block.with_ops(end for op in block.ops for end in ends.get(op, [op]))
        if len(pipelined) == len(ends):
            return in_order
        overlapped = _ListScheduler(self, in_order, self.memory.usage(in_order, kept), room).run()
        # It counts bytes as if moving an op changed nothing about which buffers are shared.
        return overlapped if self.memory.usage(overlapped, kept).peak.growth <= room else in_order

    def _control_flow(self, op: Op, outside: Usage, spare: int) -> Op:
        """Its regions may take `spare` more than the largest of them does now."""
        kept = [outside.buffers.kept_by(op, region) for region in op.regions]
        growth = max(usage.peak.growth for usage in map(self.memory.usage, op.regions, kept))
        pipelined = []
        if kind(op) is Kind.LOOP:
            for transfer in pipelining.movable_transfers(op, self.target):
                if self.memory.second_buffers(transfer) <= spare:
                    spare -= self.memory.second_buffers(transfer)
                    pipelined.append(transfer)
        regions = tuple(
            self.block(region, its_kept, growth + spare, pipelined if region is op.body else ())
            for region, its_kept in zip(op.regions, kept, strict=True)
        )
        return dataclasses.replace(op, regions=regions)


def _updates_in_place(op: Op) -> bool:
    if kind(op) is Kind.START:
        return bool(buffers.transfer_of(op).get("updates"))
    return traits(op).aliasing is Aliasing.UPDATES or kind(op) in (Kind.LOOP, Kind.PALLAS)


class _ListScheduler:
    """Picks from a window of the given order. Ops that take no time or memory are seen through."""

    def __init__(self, scheduler: _Scheduler, block: Block, usage: Usage, room: int) -> None:
        self._block = block
        self._clock = Clock()
        self._work = core_work(block, scheduler.target)
        for op in filter(is_control_flow, block.ops):
            self._work[op] = Work(self._work[op].seconds + scheduler.timer.region_seconds(op))
        starts = [op for op in block.ops if kind(op) is Kind.START]
        self._transfers = {
            op: transfers.cost_of(buffers.transfer_of(op), scheduler.target) for op in starts
        }
        done_of = {op.operands[0]: op for op in block.ops if kind(op) is Kind.DONE}
        self._done = {op: done_of[op.results[0]] for op in starts}

        size, held = scheduler.memory.size, usage.buffers
        self._position = {op: at for at, op in enumerate(block.ops)}
        self._spare = room - np.array(usage.levels)  # At each position of the given order.
        self._created = {op: sum(map(size, held.created_by(op))) for op in block.ops}
        dying = held.dying()
        self._freed = {op: sum(map(size, dying[self._position[op]])) for op in done_of.values()}
        self._needs = self._dependencies(usage)
        self._light: set[Op] = set()  # No matmul, Pallas kernel or loop comes before these.
        for op, needs in self._needs.items():
            if not graph.is_heavy(op) and self._light.issuperset(needs):
                self._light.add(op)
        self._flights: dict[Op, Flight] = {}  # By their starts, the oldest first.
        self._placed: dict[Op, None] = {}

    def _dependencies(self, usage: Usage) -> dict[Op, frozenset[Op]]:
        """For each op that is to be picked, those of them that must come before it."""
        needs: dict[Op, frozenset[Op]] = {}
        origins: dict[Value, frozenset[Op]] = dict.fromkeys(self._block.parameters, frozenset())
        readers: dict[Value | None, list[Op]] = collections.defaultdict(list)
        for op in self._block.ops:
            before = frozenset().union(*(origins[value] for value in op.operands))
            if op in self._transfers or self._work[op].seconds or self._created[op]:
                if _updates_in_place(op):
                    # If it came before another reader, it would have to copy the whole array.
                    before = before.union(*map(readers.__getitem__, usage.buffers.overwritable(op)))
                for value in op.operands:
                    readers[usage.buffers.of[value]].append(op)
                needs[op], before = before, frozenset([op])
            origins |= dict.fromkeys(op.results, before)
        return needs

    def run(self) -> Block:
        pending = collections.deque(self._needs)
        window: list[Op] = []
        width = max(_NARROWEST, min(_WIDEST, _MOST_LOOKS // len(pending)))
        while window or pending:
            while pending and len(window) < width:
                window.append(pending.popleft())
            op = self._urgent_transfer(window) or self._soonest(window)
            self._place(op, self._position[window[0]])
            window.remove(op)
        for start in list(self._flights):
            self._finish(start)
        rest = [op for op in self._block.ops if op not in self._placed]
        return self._block.with_ops(rewriting.in_dependency_order([*self._placed, *rest]))

    def _can_place(self, op: Op, window: list[Op]) -> bool:
        if not all(need in self._placed for need in self._needs[op]):
            return False
        if op is window[0]:
            return True
        spare = self._spare[self._position[window[0]] : self._position[op] + 1].min()
        return bool(self._created[op] + self._held_by_flights() <= spare)

    def _held_by_flights(self) -> int:
        return sum(self._freed[self._done[start]] for start in self._flights)

    def _wait_for(self, op: Op) -> float:
        flights = (self._flights[need] for need in self._needs[op] if need in self._flights)
        return max(map(self._clock.remaining, flights), default=0)

    def _soonest(self, window: list[Op]) -> Op:
        if not self._wait_for(window[0]):
            return window[0]
        return min((op for op in window if self._can_place(op, window)), key=self._wait_for)

    def _urgent_transfer(self, window: list[Op]) -> Op | None:
        """A transfer that would be late after one more kernel, or what leads up to it."""
        backlog = self._clock.backlog()
        cover = -next((self._work[op].seconds for op in window if op not in self._transfers), 0)
        seen: list[Op] = []
        urgent = 0  # So many of those.
        for op in window:
            if op not in self._transfers:
                cover += self._work[op].seconds
            elif not op.get("pipelined"):
                backlog += self._transfers[op].seconds
                seen.append(op)
                urgent = len(seen) if cover <= backlog else urgent
        for start in seen[:urgent]:
            first = self._first_step(start)
            if first and not self._wait_for(first) and self._can_place(first, window):
                return first
        return None

    def _first_step(self, start: Op) -> Op | None:
        """Toward a transfer, if all that it lacks is light, as quantising weights is."""
        op = start
        while missing := [need for need in self._needs[op] if need not in self._placed]:
            if not self._light.issuperset(missing):
                return None
            op = min(missing, key=self._position.__getitem__)
        return op

    def _place(self, op: Op, head: int) -> None:
        """`head` is the position of the first op that has not been placed."""
        for start, flight in list(self._flights.items()):
            is_short_of_room = self._held_by_flights() > self._spare[head]
            if start in self._needs[op] or is_short_of_room or not self._clock.remaining(flight):
                self._finish(start)
        self._spare[head : self._position[op]] -= self._created[op]
        self._placed[op] = None
        if op not in self._transfers:
            self._clock.work(self._work[op])
        elif op.get("pipelined"):
            self._clock.start_for_another_iteration(self._transfers[op])
            self._placed[self._done[op]] = None
        else:
            self._flights[op] = self._clock.start(self._transfers[op])

    def _finish(self, start: Op) -> None:
        self._clock.wait(self._flights.pop(start))
        self._placed[self._done[start]] = None
