"""How much HBM a program uses during each op, and which arrays are alive at its peak."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from chip_worker.ir.program import Block, Op, Space, Value
from chip_worker.ir.traits import Kind
from chip_worker.ops import is_control_flow, kind
from pod_controller.compiler.analysis import buffers
from pod_controller.compiler.analysis.buffers import Buffers


class Held(NamedTuple):
    """An array in HBM. With a negative size, it takes back one that was counted elsewhere."""

    size: int
    value: Value
    source: str = ""


@dataclasses.dataclass(frozen=True)
class Peak:
    growth: int  # Beyond what its block started with.
    arrays: Callable[[], Iterable[Held]] = tuple  # They add up to that.


@dataclasses.dataclass(frozen=True)
class Usage:
    """Of one block."""

    buffers: Buffers
    levels: list[int]  # The most in use during each op, beyond what the block started with.
    peak: Peak


class Memory:
    """The analysis of one program. It remembers each region's usage, so passes can ask again."""

    def __init__(self, main: Block, space: Space = Space.HBM) -> None:
        self._space = space
        stored = filter(buffers.is_stored_constant, main.walk())
        constants = [op for op in stored if op.result.space is space]
        self._constants = {op.result for op in constants}
        self._usages: dict[tuple[Block, tuple[Value, ...]], Usage] = {}
        # Several loops and branches may each have their own op for one constant.
        distinct = {(str(op.result), _content(op)): op for op in reversed(constants)}.values()
        self.constants = [Held(op.result.padded_bytes, op.result, op.source) for op in distinct]
        self.constant_bytes = sum(held.size for held in self.constants)
        self.argument_bytes = sum(map(self.size, main.parameters))

    def size(self, value: Value) -> int:
        """Constants neither come nor go, so they are counted apart."""
        if value.space is not self._space or value in self._constants:
            return 0
        return value.padded_bytes

    def room(self, capacity: int) -> int:
        """What the whole program may grow by in so much HBM."""
        return capacity - self.argument_bytes - self.constant_bytes

    def usage(self, block: Block, kept: tuple[Value, ...] = ()) -> Usage:
        """The block must leave intact the parameters that are `kept`."""
        if (block, kept) not in self._usages:
            self._usages[block, kept] = self._analyse(block, Buffers(block, kept))
        return self._usages[block, kept]

    def replaced(self, old: Collection[Value], new: Collection[Value]) -> list[Value]:
        """Those of `old` whose memory something in `new` can take."""
        if not old:  # As for most ops.
            return []
        wanted = collections.Counter(map(self.size, new))
        found = []
        for value in old:
            if wanted[self.size(value)] > 0:
                wanted[self.size(value)] -= 1
                found.append(value)
        return found

    def second_buffers(self, transfer: Op) -> int:
        """A pipelined transfer has these, for the iteration that it is ahead or behind."""
        return sum(map(self.size, transfer.operands + transfer.results))

    def _analyse(self, block: Block, held: Buffers) -> Usage:
        dying = held.dying()
        live, levels = 0, []
        for at, op in enumerate(block.ops):
            created = held.created_by(op)
            live += sum(map(self.size, created))
            level = live - sum(map(self.size, self.replaced(held.overwritable(op), created)))
            levels.append(level + self.within(op, held).growth)
            live -= sum(map(self.size, dying[at]))
        if max(levels, default=0) <= 0:
            return Usage(held, levels, Peak(0))
        at = levels.index(max(levels))
        return Usage(held, levels, Peak(levels[at], lambda: self._arrays(block, held, at)))

    def _arrays(self, block: Block, held: Buffers, at: int) -> Iterator[Held]:
        for op in block.ops[: at + 1]:
            for value in held.created_by(op):
                if held.last_use[value] >= at:
                    yield Held(self.size(value), value, op.source or op.name)
        op = block.ops[at]
        yield from self._taken_back(x for x in block.parameters if held.last_use.get(x, at) < at)
        yield from self._taken_back(self.replaced(held.overwritable(op), held.created_by(op)))
        yield from self.within(op, held).arrays()

    def _taken_back(self, values: Iterable[Value]) -> list[Held]:
        return [Held(-self.size(value), value) for value in values]

    def within(self, op: Op, held: Buffers) -> Peak:
        """What an op's regions take, beyond its operands and results."""
        if not is_control_flow(op):
            return Peak(0)
        peaks = [self.usage(region, held.kept_by(op, region)).peak for region in op.regions]
        peak = max(peaks, key=lambda each: each.growth)
        if kind(op) is Kind.LOOP:
            pipelined = [each for each in op.body.ops if each.get("pipelined")]
            extra = [
                Held(self.size(value), value, each.source)
                for each in pipelined
                for value in each.operands + each.results
            ]
            return _with(peak, extra)
        # A branch's results are the op's own, which are counted already, and may replace operands.
        first = op.regions[0]
        owned = [x for x in first.parameters if x not in held.kept_by(op, first)]
        at_the_peak = _with(peak, self._taken_back(op.results))
        at_the_end = _with(Peak(0), self._taken_back(self.replaced(owned, op.results)))
        return max(at_the_peak, at_the_end, key=lambda each: each.growth)

    def program_levels(self, main: Block) -> dict[Op, int]:
        """Those of its own ops have the constants too."""
        levels = self.levels(main)
        return levels | {op: levels[op] + self.constant_bytes for op in main.ops}

    def levels(self, block: Block, kept: tuple[Value, ...] = ()) -> dict[Op, int]:
        """For the ops of its loops and branches too, each from the start of its own region."""
        usage = self.usage(block, kept)
        found = dict(zip(block.ops, usage.levels, strict=True))
        for op in filter(is_control_flow, block.ops):
            for region in op.regions:
                found |= self.levels(region, usage.buffers.kept_by(op, region))
        return found


def _with(peak: Peak, arrays: list[Held]) -> Peak:
    growth = peak.growth + sum(held.size for held in arrays)
    return Peak(growth, lambda: [*peak.arrays(), *arrays])


def _content(constant: Op) -> object:
    if "value" in constant.attributes:
        return hash(constant["value"].tobytes())
    return constant["array"]  # An estimate has only its name.
