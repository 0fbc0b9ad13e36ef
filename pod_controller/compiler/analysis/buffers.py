"""Aliases and lifetimes: which memory holds each value of a block, and for how long."""

import collections
from collections.abc import Collection, Iterator

from chip_worker.ir.program import Block, Op, Value
from chip_worker.ir.traits import Aliasing, Kind
from chip_worker.ops import kind, traits
from pod_controller.compiler.analysis import graph

_NEEDING_BUFFERS = (Kind.BARRIER, Kind.BRANCH, Kind.COLLECTIVE, Kind.EXCHANGE, Kind.PALLAS)


def transfer_of(start: Op) -> Op:
    (transfer,) = start.body.ops
    return transfer


def _needs_buffers(op: Op) -> bool:
    """Whether it cannot read through a view."""
    if kind(op) is Kind.START:
        return kind(transfer_of(op)) is not Kind.COPY
    return kind(op) in _NEEDING_BUFFERS


def updated(steered: Op) -> tuple[Value, ...]:
    """The operands that become its results."""
    return tuple(steered.operands[at] for at in steered.get("aliases", [0]) if at >= 0)


def is_invariant(op: Op, at: int) -> bool:
    """Whether `op` is a loop that passes this place of its state on unchanged."""
    return kind(op) is Kind.LOOP and op.body.results[at] is op.body.parameters[at]


def is_stored_constant(op: Op) -> bool:
    """An array that is part of the program, and lies in HBM for as long as that runs.

    A scalar is part of an instruction instead.
    """
    return kind(op) is Kind.CONSTANT and op.result.size > 1


def constants(block: Block) -> tuple[Value, ...]:
    return tuple(op.result for op in block.ops if is_stored_constant(op))


def passed_through(op: Op) -> Iterator[tuple[Value, ...]]:
    """The values that are one array to a loop, a branch or an op that forwards its operands."""
    if kind(op) is Kind.LOOP:
        inside = op.condition.parameters, op.body.parameters, op.body.results
        yield from zip(op.operands, op.results, *inside, strict=True)
    elif kind(op) is Kind.BRANCH:
        yield from zip(op.operands[1:], *(branch.parameters for branch in op.regions), strict=True)
        yield from zip(op.results, *(branch.results for branch in op.regions), strict=True)
    elif traits(op).aliasing is Aliasing.FORWARDS:
        yield from zip(op.operands, op.results, strict=False)


def filled_in_place(loop: Op) -> dict[Op, int]:
    """The updates of arrays that a loop does nothing else with, and their places in its state."""
    producer, uses = graph.producers(loop.body.ops), graph.use_counts(loop.body)
    tested = graph.use_counts(loop.condition)
    found = {}
    for at, (before, after) in enumerate(zip(loop.body.parameters, loop.body.results, strict=True)):
        update = producer.get(after)
        if not update or update.name != "dynamic_update_slice" or update.operands[0] is not before:
            continue
        # What the condition reads could be sent, and still be on its way.
        if uses[before] == uses[after] == 1 and not tested[loop.condition.parameters[at]]:
            found[update] = at
    return found


class Buffers:
    """A buffer is named by the first value that it holds.

    Attributes:
        of: The buffer of each value, or None if its readers make it on the fly.
        last_use: For each buffer, the position of the last op that needs it. For one that outlives
            the block, that is past the end.
    """

    def __init__(self, block: Block, kept: Collection[Value] = ()) -> None:
        """The block must leave intact the parameters that are `kept`, and those it borrows."""
        self.of = _assign_buffers(block)
        self._position = {op: at for at, op in enumerate(block.ops)}
        self.last_use: dict[Value, int] = {}
        for at, op in enumerate(block.ops):
            for value in op.results + op.operands:
                if buffer := self.of[value]:
                    self.last_use[buffer] = at
        borrowed = [block.parameters[at] for at in block.borrowed]
        for value in (*block.results, *borrowed, *kept, *constants(block)):
            if buffer := self.of[value]:
                self.last_use[buffer] = len(block.ops)

    def created_by(self, op: Op) -> list[Value]:
        return [value for value in op.results if self.of[value] is value]

    def dying(self) -> dict[int, list[Value]]:
        """The buffers that are free after the op at each position."""
        found = collections.defaultdict(list)
        for buffer, at in self.last_use.items():
            found[at].append(buffer)
        return found

    def can_overwrite(self, op: Op, operand: Value) -> bool:
        """Whether `operand` is the whole of a buffer that nothing needs after `op`."""
        buffer = self.of[operand]
        if buffer is None or buffer.size != operand.size:
            return False
        return self.last_use[buffer] == self._position[op]

    def kept_by(self, op: Op, region: Block) -> tuple[Value, ...]:
        """The parameters of a loop's or a branch's region whose memory is needed after it."""
        if kind(op) is Kind.LOOP:
            return () if region is op.body else region.parameters
        given = [self.of[value] for value in op.operands[1:]]
        readers = collections.Counter(given)
        return tuple(
            parameter
            for parameter, buffer in zip(region.parameters, given, strict=True)
            if not buffer or readers[buffer] > 1 or self.last_use[buffer] != self._position[op]
        )

    def overwritable(self, op: Op) -> list[Value]:
        """The buffers whose memory the op's results may take."""
        aliasing = traits(transfer_of(op) if kind(op) is Kind.START else op).aliasing
        if kind(op) is Kind.PALLAS:
            operands = updated(op)
        elif aliasing is Aliasing.UPDATES:
            operands = op.operands[:1]
        elif aliasing is not Aliasing.OVERWRITES:
            return []
        else:  # A product reads its sides more than once.
            sides = [at for at, side in enumerate(op.get("feeds", ())) if side]
            needed = {*sides, *op.get("reordered", ())}
            operands = tuple(x for at, x in enumerate(op.operands) if at not in needed)
        found = (self.of[x] or x for x in operands if self.can_overwrite(op, x))
        return list(dict.fromkeys(found))


def _assign_buffers(block: Block) -> dict[Value, Value | None]:
    stored = _must_be_stored(block)
    buffer_of: dict[Value, Value | None] = {value: value for value in block.parameters}
    for op in block.ops:
        aliasing = traits(op).aliasing
        for at, result in enumerate(op.results):
            if aliasing is Aliasing.FORWARDS or is_invariant(op, at):
                buffer_of[result] = buffer_of[op.operands[at]]
            elif aliasing is Aliasing.VIEWS and result not in stored:
                buffer_of[result] = buffer_of[op.operands[0]] if op.operands else None
            else:
                buffer_of[result] = result
    return buffer_of


def _must_be_stored(block: Block) -> set[Value]:
    """Values that some op needs in memory as they are, and cannot read through a view."""
    stored = set(block.results)
    for op in reversed(block.ops):
        if _needs_buffers(op):
            stored.update(op.operands)
        elif kind(op) is Kind.LOOP:  # It fills buffers of its own from its other operands.
            stored.update(x for at, x in enumerate(op.operands) if is_invariant(op, at))
        elif graph.is_bitcast(op) and op.result in stored:
            stored.update(op.operands)
    return stored
