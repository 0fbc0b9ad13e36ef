"""Fills what kernels leave of VMEM, or CMEM, as XLA's memory-space assignment does.

First comes one array that an MXU reads and that lasts: it is loaded as the program or its loop
starts. Then come the shortest-lived arrays, which never go to HBM. What room is left is for weights
that can be fetched while HBM would be idle.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import is_control_flow, is_steered, kind, traits
from pod_controller.compiler import rewriting
from pod_controller.compiler.analysis import buffers, graph
from pod_controller.compiler.analysis.buffers import Buffers
from pod_controller.compiler.cost import mxu
from pod_controller.compiler.cost.target import Target
from pod_controller.compiler.passes import prefetch
from pod_controller.compiler.timing.timing import Timer


def keep_on_chip(main: Block, target: Target) -> Block:
    if not target.chip.on_chip_bytes:
        return main
    room = _Room(main, target.chip.on_chip_bytes)
    weight = room.claim_weight({*main.parameters, *buffers.constants(main)}, is_held=False)
    block = _place(main, room, Timer(target), weight)
    return prefetch.from_the_start(block, weight) if weight else block


def _place(block: Block, room: "_Room", timer: Timer, loaded: Value | None) -> Block:
    on_chip = {value: value.in_space(Space.VMEM) for value in room.claim_temporaries()}
    ops = [
        _place_regions(op, room.capacity, timer) if is_control_flow(op) else [op]
        for op in block.ops
    ]
    free = np.repeat(room.free, list(map(len, ops))) if ops else room.free
    block = rewriting.substitute(block.with_ops(op for each in ops for op in each), on_chip)
    return prefetch.while_idle(block, free, room.only_read - {loaded}, timer)


def _place_regions(op: Op, capacity: int, timer: Timer) -> list[Op]:
    """A loop or branch has the whole of the memory to itself."""
    if kind(op) is Kind.BRANCH:
        regions = tuple(_place(x, _Room(x, capacity), timer, None) for x in op.regions)
        return [dataclasses.replace(op, regions=regions)]
    room = _Room(op.body, capacity)
    state = enumerate(op.body.parameters)
    unchanging = [value for at, value in state if buffers.is_invariant(op, at)]
    constants = set(buffers.constants(op.body)).difference(op.body.results)
    weight = room.claim_weight({*unchanging, *constants}, is_held=True)
    op = op.with_body(_place(op.body, room, timer, weight))
    return prefetch.before_the_loop(op, weight) if weight else [op]


class _Room:
    """What is free of the chip's memory during each op of a block."""

    def __init__(self, block: Block, capacity: int) -> None:
        self.capacity = capacity
        self.free = np.array([0 if is_control_flow(op) else capacity for op in block.ops], np.int64)
        self._block = block
        self._buffer_of = Buffers(block).of
        self._spans: dict[Value | None, list[int]] = {}
        in_hbm: set[Value | None] = {None}
        for at, op in enumerate(block.ops):
            touched = [self._buffer_of[value] for value in op.operands + op.results]
            for buffer in touched:
                self._spans.setdefault(buffer, [at, at])[1] = at
            if _works_in_hbm(op):
                in_hbm.update(touched)
        given = (*block.parameters, *buffers.constants(block))
        # The parameters and constants that only kernels read.
        self.only_read = {x for x in given if x not in in_hbm and x.space is Space.HBM}
        self._in_hbm = in_hbm.union(given, map(self._buffer_of.get, block.results))

    def _claim(self, value: Value, first: int, last: int) -> bool:
        if value.space is not Space.HBM or self.free[first : last + 1].min() < value.padded_bytes:
            return False
        self.free[first : last + 1] -= value.padded_bytes
        return True

    def claim_weight(self, lasting: set[Value], *, is_held: bool) -> Value | None:
        """The largest that fits until its last reader, or if it `is_held`, to the block's end."""
        lasting = lasting & self.only_read
        readers = [op for op in self._block.ops if not lasting.isdisjoint(op.operands)]
        fed = [value for op in readers for value in _fed_to_mxu(op) if value in lasting]
        for value in sorted(fed, key=lambda value: value.padded_bytes)[::-1]:
            if self._claim(value, 0, len(self.free) if is_held else self._spans[value][1]):
                return value
        return None

    def claim_temporaries(self) -> Iterator[Value]:
        made = [x for op in self._block.ops for x in op.results if self._buffer_of[x] is x]
        made = [value for value in made if value not in self._in_hbm]
        for value in sorted(made, key=lambda x: self._spans[x][1] - self._spans[x][0]):
            if self._claim(value, *self._spans[value]):
                yield value


def _fed_to_mxu(op: Op) -> list[Value]:
    """A kernel's operands that go to an MXU whole, and as they are."""
    matmul = graph.matmul_of(op)
    if not matmul or not mxu.uses_mxu(matmul):
        return []
    buffer_of = Buffers(op.body).of
    sides = {(buffer_of[value], value.size) for value in matmul.operands}
    pairs = zip(op.operands, op.body.parameters, strict=True)
    return [operand for operand, inside in pairs if (inside, inside.size) in sides]


def _works_in_hbm(op: Op) -> bool:
    if kind(op) in (Kind.START, Kind.DONE, Kind.OPAQUE) or is_steered(op) or is_control_flow(op):
        return True
    return kind(op) is Kind.MOVE and traits(op).aliasing is Aliasing.UPDATES
